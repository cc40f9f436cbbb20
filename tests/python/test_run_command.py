"""kiln.load and `kiln run` on NumPy's arrays and on files, with PyTorch and without."""

import os
import subprocess
import sys
from pathlib import Path

import kiln
import numpy as np
import pytest
import safetensors.numpy
import safetensors.torch
import torch
from harness import randn
from kiln.__main__ import main
from packages import FIXTURES
from torch import nn

IDS = np.array([[3, 0, 7], [1, 2, 2]])
READERS = {
    ".npy": np.load,
    ".npz": lambda path: np.load(path)["output"],
    ".safetensors": lambda path: safetensors.numpy.load_file(path)["output"],
    ".pt": lambda path: torch.load(path)["output"].numpy(),
}


@pytest.fixture
def expected(tmp_path, monkeypatch):
    """Exports a table to model.kiln in the working folder, and gives its result for IDS."""
    monkeypatch.chdir(tmp_path)
    model, ids = nn.Embedding(9, 4), torch.tensor(IDS, dtype=torch.int32)
    kiln.export(model, ids, path="model.kiln", target="native")
    return model(ids).detach().numpy()


def test_every_format_goes_in_and_out(expected, capsys):
    np.save("big.npy", np.asfortranarray(IDS.astype(">i8")))
    np.savez("in.npz", input=IDS.astype(np.uint64))
    safetensors.numpy.save_file({"input": IDS}, "in.safetensors")
    torch.save(torch.tensor(IDS), "in.pt")
    inputs = ["input=big.npy", "in.npz", "in.safetensors", "in.pt"]
    for given, (ending, read) in zip(inputs, READERS.items(), strict=True):
        assert main(["run", "model.kiln", given, "-o", f"out{ending}"]) == 0
        np.testing.assert_array_equal(read(f"out{ending}"), expected)
    assert main(["inspect", "model.kiln"]) == main(["bench", "model.kiln"]) == 0
    said = capsys.readouterr().out
    assert "runs on libkiln_runtime alone" in said and "median" in said


def test_bad_files_are_named(expected, capsys):
    np.save("good.npy", IDS), np.save("floats.npy", IDS * 1.0), np.save("huge.npy", IDS << 40)
    np.save("words.npy", IDS.astype(str)), torch.save(nn.ReLU(), "code.pt")
    torch.save(torch.tensor(-IDS << 40), "huge.pt")
    Path("cut.npy").write_bytes(Path("good.npy").read_bytes()[:-3])
    Path("cut.safetensors").write_bytes(b"\xff" * 20)
    for words, said in [
        (["cut.npy"], "cannot read cut.npy"),
        (["cut.safetensors"], "cannot read cut.safetensors"),
        (["code.pt"], "cannot read code.pt"),
        (["floats.npy"], 'input "input" must be int32[2, 3] on cpu, but is float64[2, 3]'),
        (["huge.npy"], f"holds {7 << 40}, which does not fit"),
        (["huge.pt"], f"holds {-7 << 40}, which does not fit"),
        (["words.npy"], '"input" must hold numbers'),
        (["model.kiln"], "model.kiln must end in one of"),
        (["good.npy", "-o", "out.txt"], "out.txt must end in one of"),
        ([], "the model takes ['input']"),
    ]:
        assert main(["run", "model.kiln", *words]) == 1 and said in capsys.readouterr().err
    assert not os.path.exists("out.txt")


def test_bfloat16_needs_a_format_that_has_it(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    kiln.export(nn.ReLU(), x := randn(5).bfloat16(), path="model.kiln", target="native")
    safetensors.torch.save_file({"input": x}, "in.safetensors")
    assert main(["run", "model.kiln", "in.safetensors", "-o", "out.safetensors"]) == 0
    assert safetensors.torch.load_file("out.safetensors")["output"].equal(x.relu())
    assert main(["run", "model.kiln", "in.safetensors", "-o", "out.npz"]) == 1
    assert "NumPy" in capsys.readouterr().err and not os.path.exists("out.npz")


def test_arrays_give_arrays(expected):
    result = kiln.load("model.kiln")(IDS[::-1])
    assert type(result) is np.ndarray and (result == expected[::-1]).all()


def test_a_package_runs_without_pytorch(expected):
    np.save("in.npy", IDS), np.save("expected.npy", expected)
    source = f"""if True:
        import sys, kiln, numpy as np
        from kiln.__main__ import main
        assert main(["run", "model.kiln", "in.npy", "-o", "out.safetensors"]) == 0
        loaded, ids = kiln.load("model.kiln"), np.load("in.npy")
        assert (loaded(ids[::-1]) == np.load("expected.npy")[::-1]).all()
        loaded.load_weights({{"weight": np.ones((9, 4), np.float32)}})
        assert loaded(ids).sum() == 24 and kiln.stats()["compiled_runs"] == 3
        if {os.uname().machine == "x86_64"}:
            counter, rows = kiln.load("{FIXTURES}/counter-v2.kiln"), np.ones((3, 4), np.float32)
            assert [counter(rows)[0, 0], counter(rows[:1])[0, 0]] == [11, 12]
            counter.reset()
            assert counter(rows)[0, 0] == 11
        assert "torch" not in sys.modules
        import torch
        assert loaded(torch.tensor(ids)).equal(torch.ones(2, 3, 4))
        assert kiln.compile(torch.neg)(torch.ones(())) == -1
    """
    done = subprocess.run([sys.executable, "-c", source], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    np.testing.assert_array_equal(READERS[".safetensors"]("out.safetensors"), expected)
