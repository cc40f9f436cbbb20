"""kiln.export and kiln.load."""

import os
import struct
import subprocess

import founding
import kiln
import pytest
import torch
import transformers as hf
from architectures import TEXT
from harness import Counts, randn, run_python
from packages import FIXTURES, Counter, Tally, export_spectral
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

FIXTURE = FIXTURES / "counter-v2.kiln"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.kiln"


@torch.no_grad()
def test_spectral_from_a_batch_of_one(real_machine, path):
    model, summary = export_spectral(path, real_machine.device)
    assert "aten._linalg_eigh.default" in summary.libtorch_ops
    loaded, device, before = kiln.load(path), real_machine.device, kiln.stats()
    for x in (randn(1, 6), randn(8, 6), randn(1024, 6), randn(6, 9).T, randn(55)[1:].view(9, 6)):
        [x] = real_machine.place([x])
        torch.testing.assert_close(loaded(x), model(x), rtol=1e-3, atol=1e-3)
    assert Counts.since(before).compiled_runs == 5
    for x, came in [
        (randn(1025, 6), r"float32\[1025, 6\]"),
        (randn(2, 6).double(), "float64"),
        (randn(6), r"\[6\]"),
    ]:
        with pytest.raises(
            kiln.KilnError, match=rf'"points" must be float32.* from 1 to 1024, but is .*{came}'
        ):
            loaded(x.to(device))


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(256, 256, bias=False), nn.Linear(256, 256, bias=False)
        self.second.weight = self.first.weight

    def forward(self, pair, scale, *, unused):
        y = self.second(self.first(pair[0]) * scale) + torch.cat([pair[1], pair[1]])
        return {"y": y, "more": [y[0], None, pair[1]], "weight": self.first.weight[0]}


@pytest.mark.parametrize("is_dynamic", [False, True])
@torch.no_grad()
def test_structure_names_and_tied_weights(real_machine, path, is_dynamic):
    def arguments(rows):
        return real_machine.place([(randn(2 * rows, 256), randn(rows, 256)), 0.5])

    model, unused, rows = Nested().to(real_machine.device), randn(3), Dim("rows", max=50)
    shapes = (({0: 2 * rows}, {0: rows}), None, None) if is_dynamic else None
    summary = kiln.export(
        model, arguments(3), kwargs={"unused": unused}, path=path, dynamic_shapes=shapes
    )
    assert list(summary.inputs) == ["pair.0", "pair.1", "unused"]
    assert list(summary.outputs) == ["y", "more.0", "more.2", "weight"]
    assert summary.file_bytes < 1.9 * model.first.weight.nbytes
    loaded, given = kiln.load(path), arguments(5 if is_dynamic else 3)
    for _ in range(2):
        result = loaded(*given, unused=unused)
        torch.testing.assert_close(result, model(*given, unused=unused), rtol=1e-4, atol=1e-4)
        result["weight"].zero_()
    with pytest.raises(kiln.KilnError, match=r'"scale" was fixed at 0\.5, but is 2'):
        loaded(given[0], 2, unused=unused)
    with pytest.raises(kiln.KilnError, match=r'"pair\.[01]" must be'):
        loaded((given[0][1], given[0][1]), unused=unused)


def test_a_size_that_only_a_multiple_shows(path):
    class Fold(nn.Module):
        def forward(self, x):
            return x.view(-1, 2).sum(1)

    kiln.export(Fold(), randn(8), path=path, dynamic_shapes=[{0: 2 * Dim("pairs", max=9)}])
    assert kiln.load(path)(torch.arange(6.0)).tolist() == [1, 5, 9]
    with pytest.raises(kiln.KilnError, match=r"but is float32\[7\]"):
        kiln.load(path)(randn(7))


@pytest.mark.parametrize("shapes", [None, [{0: Dim("rows")}]])
def test_mutable_buffers(real_machine, path, shapes):
    model, x = Tally().to(real_machine.device), torch.ones(2, 4, device=real_machine.device)
    summary = kiln.export(model, x, path=path, dynamic_shapes=shapes)
    assert summary.mutable_buffers == ("total",) and not summary.needs_libtorch
    first, second = kiln.load(path), kiln.load(path)
    results = [first(x), first(x), second(x)]
    first.reset()
    once, twice = model(x), model(x)
    torch.testing.assert_close([*results, first(x)], [once, twice, once, once])


def test_a_saved_program_whose_library_is_not_imported(path):
    model, saved = hf.BertModel(hf.BertConfig(**TEXT)).eval(), path.with_suffix(".pt2")
    ids = torch.randint(99, (2, 7))
    torch.export.save(torch.export.export(model, (ids,)), saved)
    done = run_python(f"""
        import sys
        from kiln.__main__ import main
        assert main(["export", "{saved}", "-o", "{path}"]) == 0
        assert "transformers" not in sys.modules
    """)
    assert "output last_hidden_state: float32[2, 7, 32] on cpu" in done.stdout, done.stderr
    ours, eagers = kiln.load(path)(ids), model(ids)
    assert type(ours) is type(eagers)
    torch.testing.assert_close(dict(ours), dict(eagers))


@pytest.mark.skipif(os.uname().machine != "x86_64", reason="its kernels are for x86-64")
@pytest.mark.parametrize(("name", "cls"), [("tally-v1", Tally), ("counter-v2", Counter)])
def test_a_package_of_each_version_still_loads(name, cls):
    loaded, model = kiln.load(FIXTURES / f"{name}.kiln"), cls()
    for x in (randn(5, 4), randn(1, 4), randn(5, 4)):
        torch.testing.assert_close(loaded(x), model(x))


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: b"", "not a Kiln package"),
        (lambda data: b"PK" + data, "not a Kiln package"),
        (lambda data: data[:20], "truncated"),
        (lambda data: data[:-64], "truncated"),
        (lambda data: data + b"\0", "damaged"),
        (lambda data: data[:-70] + bytes([data[-70] ^ 1]) + data[-69:], "damaged"),
        (lambda data: data[:8] + struct.pack("<Q", 3) + data[16:], "format version 3"),
        (lambda data: data[:24] + struct.pack("<Q", 2**60) + data[32:], "declares a text of more"),
    ],
)
def test_a_spoilt_package_is_refused(path, spoil, cause):
    path.write_bytes(spoil(FIXTURE.read_bytes()))
    with pytest.raises(kiln.KilnError, match=f"model.kiln: .*{cause}"):
        kiln.load(path)


def test_a_package_for_another_machine_is_refused(real_machine, path):
    levels, own = kiln._native.cpu_levels()
    if real_machine.name == "cpu" and own == len(levels):
        pytest.skip("this processor has every level")
    if real_machine.name == "cuda" and torch.cuda.get_device_capability()[0] >= 12:
        pytest.skip("no architecture that NVRTC must know is newer than this GPU")
    target = levels[-1] if real_machine.name == "cpu" else "sm_120"
    kiln.export(
        Tally().to(real_machine.device),
        randn(2, 4).to(real_machine.device),
        path=path,
        target=target,
    )
    with pytest.raises(kiln.KilnError, match=f"compiled for {target}"):
        kiln.load(path)


@torch.no_grad()
def test_a_package_runs_on_a_newer_gpu_and_at_any_index(gpu, path):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.Softmax(1)).cuda(), randn(3, 8).cuda()
    kiln.export(model, x, path=path, target="sm_75")
    last = torch.cuda.device_count() - 1
    torch.testing.assert_close(kiln.load(path, gpu=last)(x.cuda(last)), model(x).cuda(last))
    with pytest.raises(kiln.KilnError, match=f"no device cuda:{last + 1}"):
        kiln.load(path, gpu=last + 1)


@torch.no_grad()
def test_a_loaded_package_outlives_its_file(real_machine, path):
    model, x = nn.Linear(512, 512).to(real_machine.device), randn(1, 512).to(real_machine.device)
    size = kiln.export(model, x, path=path).file_bytes
    before, loaded = kiln.stats(), kiln.load(path)
    for content in (bytes(size), b""):
        path.write_bytes(content)
        torch.testing.assert_close(loaded(x), model(x), rtol=1e-4, atol=1e-4)
    assert Counts.since(before).compiled_runs == 2


@pytest.mark.parametrize("call", ["fsync", "close"])
def test_a_write_that_fails_late_leaves_the_file_alone(path, call):
    source, library = path.with_name("failing.c"), path.with_name("failing.so")
    source.write_text(f"""
        #define _GNU_SOURCE
        #include <errno.h>
        #include <stdio.h>
        #include <string.h>
        #include <sys/syscall.h>
        #include <unistd.h>
        int {call}(int file) {{
          char link[64], name[4096] = "";
          sprintf(link, "/proc/self/fd/%d", file);
          readlink(link, name, sizeof name - 1);
          const int status = syscall(SYS_{call}, file);
          return strstr(name, ".partial") ? (errno = EDQUOT, -1) : status;
        }}
    """)
    subprocess.run(["cc", "-shared", "-fPIC", "-w", source, "-o", library], check=True)
    path.write_text("old")
    export = f"import kiln, torch; kiln.export(torch.nn.ReLU(), torch.ones(3), path='{path}')"
    assert "Disk quota exceeded" in run_python(export, LD_PRELOAD=str(library)).stderr
    assert path.read_text() == "old" and not list(path.parent.glob("*.partial"))


def test_a_failed_export_leaves_the_file_alone(path):
    class Branching(nn.Module):
        def forward(self, x):
            return x.sin() if x.sum() > 0 else x.cos()

    path.write_text("old")
    with pytest.raises(kiln.KilnError, match="decides by the values of a tensor"):
        kiln.export(Branching(), randn(3), path=path)
    with pytest.raises(ValueError, match="no target 'avx'"):
        kiln.export(founding.Spectral(), randn(3, 6), path=path, target="avx")
    with pytest.raises(kiln.KilnError, match="cannot write"):
        kiln.export(Tally(), randn(2, 4), path=path.parent)
    assert path.read_text() == "old" and not list(path.parent.parent.glob("**/*.partial"))


class Ranks(nn.Module):
    def forward(self, x):
        return (
            x.sort(dim=0, descending=True, stable=True),
            x.sort(dim=-1, stable=True),
            x[0, 0, 0].sort(),
            x.sort(1).values,
            x.topk(3, 1).values,
            x.topk(2, 2, largest=False).values,
            x.topk(0, 1),
            x.nan_to_num().argmax(1),
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.bfloat16, torch.int32])
def test_sorting_needs_no_libtorch(real_machine, path, dtype):
    def with_ties(*shape):
        x = torch.randint(-6, 7, shape).float()
        if dtype.is_floating_point:
            x = torch.where(x.abs() == 6, x * torch.inf, torch.where(x == 5, torch.nan, x))
        return x.to(real_machine.device, dtype)

    shapes = [{0: Dim("rows"), 2: Dim("length", min=2)}]
    summary = kiln.export(Ranks(), with_ties(4, 9, 5), path=path, dynamic_shapes=shapes)
    assert not summary.needs_libtorch
    for x in (with_ties(1, 9, 2), with_ties(30, 9, 77)):
        # On a GPU, eager takes a bfloat16 NaN whose sign is set for the least number.
        ours, eagers = pytree.tree_leaves(kiln.load(path)(x)), pytree.tree_leaves(Ranks()(x.cpu()))
        torch.testing.assert_close(ours, eagers, rtol=0, atol=0, equal_nan=True, check_device=False)
