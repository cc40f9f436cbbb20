"""Includes and imports point one way, and PyTorch's private Python API stays in one folder."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[2]
RUNTIME = ["kiln", "base", "sym", "runtime", "package", "standalone", "libtorch"]
COMPILER = ["ir", "aten", "capture", "passes", "loop", "targets", "plan", "compile", "python"]
PACKAGES = [
    "_native",
    "_private",
    "_base",
    "_programs",
    "_guards",
    "_symbolic",
    "_recording",
    "_replay",
    "_autograd",
    "_dispatch",
    "_fx",
    "_backend",
    "_compile",
    "_export",
    "_inspection",
]


def python_imports():
    """By module, those of Kiln's that it imports anywhere, inside functions too."""
    root = ROOT / "python"
    names = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for path in root.rglob("*.py")
    }
    found = {}
    for name, path in names.items():
        nodes = ast.walk(ast.parse(path.read_text()))
        found[name] = {
            whole
            if (whole := f"{node.module}.{alias.name}") in {*names, "kiln._native"}
            else node.module
            for node in nodes
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "kiln"
            for alias in node.names
        }
    return found


def test_a_package_imports_only_earlier_ones():
    uses = {
        (own.split(".")[1], used.split(".")[1])
        for own, imported in python_imports().items()
        if own not in ("kiln", "kiln.__main__")
        for used in imported
    }
    assert ("_dispatch", "_autograd") in uses
    assert not [(own, used) for own, used in uses if PACKAGES.index(used) > PACKAGES.index(own)]


def test_no_python_modules_import_each_other():
    assert len(list(graphlib.TopologicalSorter(python_imports()).static_order())) > 50


def test_only_public_names_lie_at_the_top():
    files = {path.name for path in (ROOT / "python" / "kiln").glob("*.py")}
    assert files == {"__init__.py", "__main__.py"}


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
