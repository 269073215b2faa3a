#!/usr/bin/env python3
"""Describes the C ABI, one fact a line, and holds it to the baseline: only additions may differ."""

from __future__ import annotations

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

Node = dict[str, Any]

CLANG = os.environ.get("CLANG", "clang-14")
HEADERS = '#include "curail.h"\n#include "curail_sim.h"\n'
INTEGER = re.compile(r"(?:[\d()<|~+*\- ]|0x[\da-fA-F]+|[uUlL]|U?INT\d+_(?:MAX|C)|SIZE_MAX)+")


def output_of(*command: str | Path, source: str = "") -> str:
    return subprocess.run(
        command, input=source, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def is_public(name: str) -> bool:
    return name.startswith(("curail_", "CURAIL_")) and not name.endswith("_")


def children(node: Node, kind: str) -> list[Node]:
    return [child for child in node.get("inner", []) if child["kind"] == kind]


def type_of(node: Node) -> str:
    return re.sub(r"\((?:unnamed|anonymous)[^)]*\)", "(unnamed)", node["type"]["qualType"])


def fact(text: str, number: str | None = None) -> str:
    """A C statement that prints a line, which ends in a number that the compiler works out."""
    if number is None:
        return f"puts({json.dumps(text)});"
    return f'printf("%s%lld\\n", {json.dumps(text)}, (long long)({number}));'


def field_facts(record: str, node: Node, path: str = "") -> Iterator[str]:
    nested: Node = {}
    for child in node.get("inner", []):
        if child["kind"] == "RecordDecl":
            nested = child
        elif child["kind"] == "FieldDecl":
            name = path + child["name"]
            yield fact(
                f"field {record}.{name}: {type_of(child)} at ", f"offsetof({record}, {name})"
            )
            if "(unnamed)" in type_of(child):
                yield from field_facts(record, nested, f"{name}.")


def record_facts(record: str, node: Node) -> Iterator[str]:
    yield from field_facts(record, node)
    # One that begins with its own size may grow at its end.
    if children(node, "FieldDecl")[0]["name"] != "struct_size":
        yield fact(f"layout {record}: size ", f"sizeof({record})")
        yield fact(f"layout {record}: alignment ", f"_Alignof({record})")


def declaration_facts(declarations: list[Node]) -> Iterator[str]:
    records = {node["id"]: node for node in declarations if node.get("completeDefinition")}
    for node in declarations:
        kind, name = node["kind"], node.get("name", "")
        for constant in (child["name"] for child in children(node, "EnumConstantDecl")):
            if is_public(constant):
                yield fact(f"constant {constant} = ", constant)
        if not is_public(name):
            continue
        if kind == "FunctionDecl":
            yield fact(f"{'inline' if node.get('inline') else 'function'} {name}: {type_of(node)}")
        elif kind == "VarDecl":
            yield fact(f"variable {name}: {type_of(node)}")
        elif kind == "TypedefDecl":
            record = records.get(node["inner"][0].get("ownedTagDecl", {}).get("id"))
            if record and "name" not in record:
                yield from record_facts(name, record)
            else:
                yield fact(f"typedef {name}: {type_of(node)}")
        elif node["id"] in records:
            yield from record_facts(f"{node['tagUsed']} {name}", node)


def macro_facts(definitions: str) -> Iterator[str]:
    for name, parameters, body in re.findall(r"#define (\w+)(\(.*?\))? (.*)", definitions):
        if not is_public(name):
            continue
        # The version's values change with every release.
        if not parameters and INTEGER.fullmatch(body) and not name.startswith("CURAIL_VERSION"):
            yield fact(f"constant {name} = ", name)
        elif parameters:
            yield fact(f"macro {name}({re.sub(r'[A-Za-z_][A-Za-z_0-9]*', '_', parameters[1:-1])})")
        elif body:
            yield fact(f"macro {name}")


def header_facts(include: Path) -> set[str]:
    clang = [CLANG, "-x", "c", "-std=c11", f"-I{include}", "-"]
    tree = output_of(*clang, "-fsyntax-only", "-Xclang", "-ast-dump=json", source=HEADERS)
    statements = list(declaration_facts(json.loads(tree)["inner"]))
    statements += macro_facts(output_of(*clang, "-E", "-dM", source=HEADERS))
    probe = f"#include <stddef.h>\n#include <stdio.h>\n{HEADERS}int main(void) {{\n"
    with tempfile.TemporaryDirectory() as folder:
        program = Path(folder, "probe")
        output_of(*clang, "-o", program, source=probe + "\n".join(statements) + "}")
        return set(output_of(program).splitlines())


def library_facts(library: Path) -> set[str]:
    symbols = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", library)
    sonames = re.findall(r"soname: \[(.*)\]", output_of("readelf", "--dynamic", library))
    return {f"symbol {name}" for name in symbols.split()} | {f"soname {name}" for name in sonames}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("action", choices=["check", "refresh"])
    parser.add_argument("library", type=Path, help="libcurail.so")
    parser.add_argument("--include", type=Path, default=Path(__file__).parents[2] / "include")
    parser.add_argument("--baseline", type=Path, default=Path(__file__).with_name("baseline.txt"))
    options = parser.parse_args()

    facts = header_facts(options.include) | library_facts(options.library)
    refreshing = options.action == "refresh"
    is_new = refreshing and not options.baseline.exists()
    baseline = set() if is_new else set(options.baseline.read_text().splitlines())
    for line in sorted(baseline ^ facts):
        print("gone: " if line in baseline else "added:", line)

    if refreshing:
        options.baseline.write_text("".join(f"{line}\n" for line in sorted(facts)))
    elif baseline - facts:
        print("Programs built with an earlier release rely on what is gone.", file=sys.stderr)
        return 1
    elif facts - baseline:
        print("The ABI has only grown. Protect the additions too: make abi-baseline")
    return 0


if __name__ == "__main__":
    sys.exit(main())
