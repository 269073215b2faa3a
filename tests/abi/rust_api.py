#!/usr/bin/env python3
"""Lists the Rust API from rustdoc's JSON, and holds it to the baseline: lines may only be added.

The usual tools stop at a crate's edge, and so take an item that curail re-exports from one of its
own crates for a removed one. This follows those re-exports, and sees through type aliases.
"""

from __future__ import annotations

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

BASELINE = Path(__file__).with_name("rust-baseline.txt")
# No program can depend on these.
PRIVATE_TRAITS = {"Drop", "Freeze", "StructuralPartialEq", "UnsafeUnpin"}
Json = Any


class Crate:
    def __init__(self, path: Path, others: dict[str, Crate]) -> None:
        self.json = json.loads(path.read_text())
        self.others = others
        self.by_path = {
            tuple(summary["path"]): self.json["index"][number]
            for number, summary in self.json["paths"].items()
            if summary["crate_id"] == 0 and number in self.json["index"]
        }

    def find(self, number: int) -> tuple[Crate, Json]:
        """An item and the crate that defines it. The item is None if that crate is not ours."""
        if item := self.json["index"].get(str(number)):
            return self, item
        path = tuple(self.json["paths"].get(str(number), {"path": [""]})["path"])
        home = self.others.get(path[0])
        return (home, home.by_path.get(path)) if home else (self, None)

    def items(self, numbers: list[int | None]) -> list[Json]:
        return [self.json["index"][str(number)] for number in numbers if number is not None]

    def text(self, node: Json) -> str:
        """A type or a signature, without what may change harmlessly, such as parameters' names."""
        if isinstance(node, list):
            return ", ".join(filter(None, map(self.text, node)))
        if not isinstance(node, dict):
            return "" if node in (None, "none") else str(node)
        if "path" in node and "id" in node:
            home, item = self.find(node["id"])
            alias = item and item["inner"].get("type_alias")
            if alias and not alias["generics"]["params"]:
                return home.text(alias["type"])
            arguments = self.text(node["args"])
            return str(node["path"].split("::")[-1]) + (f"<{arguments}>" if arguments else "")
        if "is_c_variadic" in node:
            inputs = [kind for _, kind in node["inputs"]]
            return f"({self.text(inputs)}) -> {self.text(node['output']) or '()'}"
        parts = []
        for key, value in node.items():
            if key in ("is_synthetic", "has_body") or (key, value) == ("abi", "Rust"):
                continue
            if isinstance(value, bool):
                parts += [key.removeprefix("is_")] * value
            elif inner := self.text(value):
                is_telling = key in ("borrowed_ref", "raw_pointer", "slice", "array", "tuple")
                parts.append(f"{key}({inner})" if is_telling else inner)
        return " ".join(parts)

    def lines(self, path: str, item: Json) -> Iterator[str]:
        ((kind, inner),) = item["inner"].items()
        is_open = "non_exhaustive" in str(item["attrs"])
        if kind == "module":
            for child in self.items(inner["items"]):
                yield from self.lines(f"{path}::{child['name']}" if child["name"] else path, child)
        elif kind == "use":
            home, target = self.find(inner["id"])
            name = path if inner["is_glob"] else f"{path}::{inner['name']}"
            yield from home.lines(name, target) if target else [f"use {name}"]
        elif kind in ("struct", "union", "enum", "variant"):
            yield from self.members(path, kind, inner, is_open)
        elif kind == "trait":
            yield f"trait {path} {self.text([inner['generics'], inner['bounds']])}"
            for member in self.items(inner["items"]):
                yield from self.lines(f"{path}::{member['name']}", member)
        elif kind in ("constant", "assoc_const"):
            yield f"const {path}: {self.text(inner['type'])}"
        else:
            yield f"{kind} {path} {'' if kind == 'macro' else self.text(inner)}"

    def members(self, path: str, kind: str, inner: Json, is_open: bool) -> Iterator[str]:
        shape = inner.get("kind", inner)
        shape = next(iter(shape.values())) if kind != "union" and isinstance(shape, dict) else shape
        if kind == "enum":
            numbers, is_hidden = inner["variants"], inner["has_stripped_variants"]
        elif isinstance(shape, dict):
            numbers, is_hidden = shape["fields"], shape["has_stripped_fields"]
        else:
            numbers = shape if isinstance(shape, list) else []
            is_hidden = None in numbers
        members = self.items(numbers)
        yield f"{kind} {path} {self.text(inner.get('generics'))}"
        # A program may build or match such a type whole, so one more member would break it.
        if members and not is_open and not is_hidden:
            yield f"members {path} {', '.join(member['name'] for member in members)}"
        for member in members:
            yield from self.lines(f"{path}::{member['name']}", member)
        for block in (item["inner"]["impl"] for item in self.items(inner.get("impls", []))):
            if not block["trait"]:
                bounds = self.text(block["generics"])
                for member in self.items(block["items"]):
                    lines = self.lines(f"{path}::{member['name']}", member)
                    yield from (f"{line} [{bounds}]" if bounds else line for line in lines)
            elif not block["blanket_impl"] and not block["is_negative"]:
                trait = self.text(block["trait"])
                if trait not in PRIVATE_TRAITS:
                    yield f"impl {path} {trait} {self.text(block['generics'])}"


def api(folder: Path) -> list[str]:
    crates: dict[str, Crate] = {}
    crates.update({path.stem: Crate(path, crates) for path in folder.glob("curail*.json")})
    root = crates["curail"]
    return sorted({line.strip() for line in root.lines("curail", root.find(root.json["root"])[1])})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "refresh"])
    parser.add_argument("folder", type=Path, help="where rustdoc wrote its JSON")
    options = parser.parse_args()
    lines = api(options.folder)
    lost = sorted(set(BASELINE.read_text().splitlines()) - set(lines))
    for line in lost:
        print(f"released, but changed or gone: {line}", file=sys.stderr)
    if options.action == "refresh" and not lost:
        BASELINE.write_text("\n".join(lines) + "\n")
    return 1 if lost else 0


if __name__ == "__main__":
    sys.exit(main())
