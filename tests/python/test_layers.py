"""Includes and imports point one way, and no folder knows what is another's business."""

import ast
import graphlib
import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
RUNTIME = ["kiln", "base", "sym", "runtime", "package", "standalone", "libtorch"]
COMPILER = [
    "ir",
    "aten",
    "capture",
    "passes",
    "select",
    "loop",
    "targets",
    "plan",
    "compile",
    "python",
]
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
    "_backend",
    "_compile",
    "_loading",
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


def lines_matching(pattern: str, folder: str) -> list[str]:
    """Searches the C++ in a folder of src, and leaves out comments."""
    paths = [path for path in (ROOT / "src" / folder).rglob("*") if path.suffix in (".h", ".cpp")]
    assert paths
    return [
        f"{path.relative_to(ROOT)}: {line.strip()}"
        for path in paths
        for line in path.read_text().splitlines()
        if re.search(pattern, line.partition("//")[0], re.IGNORECASE)
    ]


@pytest.mark.parametrize("folder", ["ir", "aten", "capture", "passes", "select", "loop"])
def test_a_shared_stage_knows_no_target(folder: str) -> None:
    """One of PyTorch's ops has a device in its name."""
    names_a_target = r"cuda|gpu|(?<!_for_)cpu|cublas|nvrtc|emulat"
    assert lines_matching(names_a_target, "targets")
    assert not lines_matching(names_a_target, folder)


def test_lowerings_choose_no_library() -> None:
    runs_a_heavy_op = r"::kProduct\b|ir::product\(|\bwrites_out\b|is_for_package"
    assert lines_matching(runs_a_heavy_op, "select")
    assert not lines_matching(runs_a_heavy_op, "aten")


def test_tensor_ir_names_no_op_by_a_string() -> None:
    names_an_op = r'"(aten|prims|kiln)\.'
    assert lines_matching(names_an_op, "aten")
    assert not lines_matching(names_an_op, "ir")


@pytest.mark.parametrize("folder", COMPILER)
def test_no_decision_depends_on_a_debugging_label(folder: str) -> None:
    assert not lines_matching(r"origin\.op\s*(==|!=|\.(starts_with|ends_with|find)\()", folder)


def test_only_the_list_of_targets_knows_more_than_one() -> None:
    """The bindings also reach the GPU's target, to test it under an emulator."""
    targets = [path.name for path in (ROOT / "src/targets").iterdir() if path.is_dir()]
    assert len(targets) >= 2
    for name in targets:
        users = {line.partition(":")[0] for line in lines_matching(f'"targets/{name}/', "")}
        outsiders = {
            path for path in users if not path.startswith((f"src/targets/{name}/", "src/python/"))
        }
        assert outsiders == {"src/targets/targets.cpp"}


def test_the_bindings_run_no_stage() -> None:
    runs_a_stage = r"\b(passes|select)::[a-z_]+\(|loop::fuse"
    assert lines_matching(runs_a_stage, "compile")
    assert not lines_matching(runs_a_stage, "python")


def test_private_names_of_pytorch_stay_in_one_folder():
    files = [p for p in (ROOT / "python").rglob("*.py") if p.parent.name != "_private"]
    private = re.compile(r"""(?<!["'])\btorch(\.\w+)*\._[a-zA-Z]""")
    lines = (line for path in files for line in path.read_text().splitlines())
    assert files and not [
        line for line in lines if private.search(line) and "torch.ops." not in line
    ]
