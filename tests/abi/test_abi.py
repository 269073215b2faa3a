"""The check refuses each kind of break in a small library, and accepts each kind of addition."""

import subprocess
import sys
import tempfile
import unittest
from pathlib import Path

SOURCES = {
    "curail.h": """
        #define CURAIL_LIMIT (1 << 4)
        #define CURAIL_VERSION_MINOR 0
        #define CURAIL_TWICE(x) (2 * (x))
        enum curail_mode { CURAIL_FAST, CURAIL_SAFE };
        typedef void (*curail_hook)(void *data);
        struct curail_point { int x; int y; };
        typedef struct { unsigned struct_size; int depth; } curail_options;
        int curail_run(int count);
    """,
    "curail_sim.h": "",
    "library.c": "int curail_run(void) { return 0; }",
    "soname": "libcurail.so.1",
}
BREAKS = [
    ("(1 << 4)", "(1 << 5)"),
    ("TWICE(x)", "TWICE(x, y)"),
    ("CURAIL_FAST,", "CURAIL_FAST, CURAIL_BETWEEN,"),
    ("void *data", "void *data, int status"),
    ("int x; int y;", "int y; int x;"),
    ("int y;", "int y; int z;"),
    ("int depth;", "float depth;"),
    ("int depth;", "int width; int depth;"),
    ("int count", "long count"),
    ("curail_run(void)", "curail_walk(void)"),
    ("so.1", "so.2"),
]
COMPATIBLE = [
    ("MINOR 0", "MINOR 1"),
    ("CURAIL_SAFE", "CURAIL_SAFE, CURAIL_LAST"),
    ("int depth;", "int depth; int width;"),
    ("int count", "int renamed"),
    ("int count);", "int count); void curail_rest(void);"),
    ("return 0; }", "return 0; } void curail_rest(void) {}"),
]


class Check(unittest.TestCase):
    def setUp(self) -> None:
        scratch = tempfile.TemporaryDirectory()
        self.addCleanup(scratch.cleanup)
        self.folder = Path(scratch.name)
        self.assertEqual(self.tool("refresh", "", "").returncode, 0)

    def tool(self, action: str, old: str, new: str) -> subprocess.CompletedProcess[str]:
        self.assertTrue(any(old in text for text in SOURCES.values()))
        sources = {name: text.replace(old, new) for name, text in SOURCES.items()}
        for name, text in sources.items():
            (self.folder / name).write_text(text)
        link = ["cc", "-shared", "-fPIC", f"-Wl,-soname,{sources['soname']}", "library.c"]
        subprocess.run([*link, "-o", "library.so"], cwd=self.folder, check=True)
        tool = [sys.executable, str(Path(__file__).resolve().with_name("abi.py")), action]
        arguments = ["library.so", "--include=.", "--baseline=baseline.txt"]
        return subprocess.run([*tool, *arguments], cwd=self.folder, capture_output=True, text=True)

    def test_breaks_fail(self) -> None:
        for old, new in BREAKS:
            with self.subTest(new):
                result = self.tool("check", old, new)
                self.assertEqual(result.returncode, 1)
                self.assertIn("gone:", result.stdout, result.stderr)

    def test_additions_pass(self) -> None:
        for old, new in COMPATIBLE:
            with self.subTest(new):
                result = self.tool("check", old, new)
                self.assertEqual(result.returncode, 0, result.stdout + result.stderr)


if __name__ == "__main__":
    unittest.main()
