"""Includes point one way, and PyTorch's private Python API stays in one folder."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUNTIME = ["kiln", "base", "sym", "runtime", "package", "standalone", "libtorch"]
COMPILER = ["ir", "aten", "capture", "passes", "kernel", "cpu", "cuda", "plan", "compile", "python"]


def test_a_folder_includes_only_earlier_ones():
    order = RUNTIME + COMPILER
    files = [path for path in (ROOT / "src").rglob("*") if path.is_file()]
    uses = {
        (path.relative_to(ROOT / "src").parts[0], used)
        for path in files
        for used in re.findall(r'^#include "(\w+)/', path.read_text(), re.MULTILINE)
    }
    assert ("compile", "plan") in uses
    assert not [(own, used) for own, used in uses if order.index(used) > order.index(own)]


def test_private_names_of_pytorch_stay_in_one_folder():
    files = [p for p in (ROOT / "python").rglob("*.py") if p.parent.name != "_private"]
    private = re.compile(r"""(?<!["'])\btorch(\.\w+)*\._[a-zA-Z]""")
    lines = (line for path in files for line in path.read_text().splitlines())
    assert files and not [
        line for line in lines if private.search(line) and "torch.ops." not in line
    ]
