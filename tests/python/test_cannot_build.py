"""Where kernels cannot be built, Kiln gives the true cause, and PyTorch runs the call."""

import contextlib
import functools
import re
import resource

import kiln
import pytest
import torch
from harness import Counts, Machine, randn
from kiln import _native
from kiln._base import environment
from kiln._base.errors import CannotBuild
from kiln._programs.compiler import ProgramCompiler
from torch import nn

INSTALL = "Install gcc 11 or clang 12 or newer"
DISGUISED = 'exec cc "$@" -U__GNUC__ -U__clang_major__'


@pytest.fixture
def use_compiler(monkeypatch, tmp_path):
    def use(script):
        (tmp_path / "cc").write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / "cc").chmod(0o700)
        monkeypatch.setenv("CC", str(tmp_path / "cc"))

    environment.warn_once.cache_clear()
    return use


@contextlib.contextmanager
def files_of_at_most(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def cause_of_export(tmp_path):
    with pytest.raises(CannotBuild) as caught:
        kiln.export(nn.Softplus(threshold=17), randn(9), path=tmp_path / "model.kiln")
    return str(caught.value)


@pytest.mark.parametrize(
    ("script", "cause", "advises_installing"),
    [
        ("printf 'no linker \\377'; exit 3", "failed with status 3.*no linker", False),
        ("kill -9 $$", "ended by a signal", False),
        ("true", "wrote no output", False),
        (f"{DISGUISED} -D__GNUC__=10", "is gcc 10", True),
        (f"{DISGUISED} -D__GNUC__=4 -D__clang_major__=11", "is clang 11", True),
    ],
)
def test_a_bad_compiler_is_described(use_compiler, tmp_path, script, cause, advises_installing):
    use_compiler(script)
    said = cause_of_export(tmp_path)
    assert re.search(cause, said, re.DOTALL) and (INSTALL in said) == advises_installing


def test_a_missing_compiler_says_what_to_install(monkeypatch, tmp_path):
    monkeypatch.setenv("CC", "/no/cc")
    assert re.match(f"cannot run '/no/cc'.*{INSTALL}.*set CC", cause_of_export(tmp_path))


@pytest.mark.parametrize("room", [100, 20_000])
def test_a_full_disk_is_not_blamed_on_the_compiler(monkeypatch, tmp_path, room):
    monkeypatch.setenv("CC", f"cc -DROOM={room}")
    with files_of_at_most(room):
        said = cause_of_export(tmp_path)
    assert re.fullmatch(r"cannot write in .*: File too large\. Set TMPDIR .* free space\.", said)


def test_pytorch_runs_the_graphs_after_one_warning(use_compiler):
    def function(x):
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x * 3,)).tanh()

    use_compiler('echo "$1: error"; exit 1')
    before, x = kiln.stats(), randn(5, 3, grad=True)
    with pytest.warns(UserWarning, match="cannot build kernels") as warned:
        for own in (torch.softmax, lambda x, _: function(x)):
            compiled = torch.compile(own, backend="kiln", dynamic=True)
            for _ in range(3):
                ours, eagers = compiled(x, 0), own(x, 0)
                gradients = [torch.autograd.grad(y.square().sum(), x) for y in (ours, eagers)]
                torch.testing.assert_close((ours, gradients[0]), (eagers, gradients[1]))
    assert sum("cannot build" in str(one.message) for one in warned) == 1
    counts = Counts.since(before)
    assert counts.compiled_runs == 0 and counts.eager_runs >= 4


def test_a_backward_that_cannot_be_built_follows_a_compiled_forward(use_compiler):
    def function(x):
        return layer(layer(x).sin()).tanh().flatten(1).softmax(1)

    layer, x = nn.Conv2d(8, 8, 3), randn(2, 8, 7, 7, grad=True)
    compiled = Machine("cpu").compile(function, fullgraph=False)
    compiled(x)  # No backward follows it, so only the forward is compiled.
    before, result = kiln.stats(), compiled(x)
    use_compiler("exit 1")
    with pytest.warns(UserWarning, match="cannot build kernels"):
        results = (result, function(x))
        gradients = [torch.autograd.grad(y.square().sum(), x) for y in results]
        gradients.append(torch.autograd.grad(compiled(x).square().sum(), x))
    torch.testing.assert_close(gradients[:2], gradients[1:])
    assert (Counts.since(before).compiled_runs, Counts.since(before).eager_runs) == (1, 2)


def test_fullgraph_raises_the_cause_until_it_is_mended(use_compiler, monkeypatch):
    def function(x):
        return x * 1.2345

    use_compiler("exit 1")
    with pytest.raises(RuntimeError, match="failed with status 1"):
        kiln.compile(function, fullgraph=True, dynamic=True)(randn(8))
    monkeypatch.delenv("CC")
    torch.compiler.reset()
    Machine("cpu").check(function, randn(8), kernels=1)


def test_an_architecture_newer_than_nvrtc_gets_ptx():
    source = 'extern "C" __global__ void one(int* x) { *x = 1; }'
    both = _native.compile_cuda(source, 90)
    assert both.startswith(b"\x7fELF") and b"\n.target sm_90\n" in both
    [newest] = re.findall(rb"\.target sm_(\d+)", _native.compile_cuda(source, 990))
    assert int(newest) >= 90 and _native.compile_cuda(source, int(newest)).startswith(b"\x7fELF")


def test_ptx_runs(gpu, monkeypatch):
    """No NVRTC knows the architecture after this GPU's, so that gets this one's PTX."""
    major, minor = torch.cuda.get_device_capability()
    unknown = 10 * major + minor + 1
    if not _native.compile_cuda("", unknown).startswith(b"//"):
        pytest.skip("NVRTC knows the next architecture")
    build = functools.partialmethod(ProgramCompiler.build, gpu_architecture=unknown)
    monkeypatch.setattr(ProgramCompiler, "build", build)
    gpu.check(lambda x: (x.softmax(1) * 3).sum(0), randn(70, 300))
