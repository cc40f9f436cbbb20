import pytest
from distributed_training import CASES
from harness import finish, start_python

DATA_PARALLEL = ["data_parallel", "reductions_start_early", "routed_loss"]


def run_ranks(folder, size, backend, device, names):
    given = size, str(folder / "meet"), backend, device, names
    source = "import distributed_training; distributed_training.main({}, *{!r})"
    ranks = [start_python(source.format(k, given), GLOO_SOCKET_IFNAME="lo") for k in range(size)]
    for done in [finish(process) for process in ranks]:
        assert done.returncode == 0, done.stderr
        assert [word for word in done.stdout.split() if word in CASES] == names


def test_two_processes_follow_eagers_loss(tmp_path):
    run_ranks(tmp_path, 2, "gloo", "cpu", list(CASES))


@pytest.mark.parametrize(
    ("size", "backend", "names"), [(1, "nccl", list(CASES)), (2, "gloo", DATA_PARALLEL)]
)
def test_on_one_gpu(gpu, tmp_path, size, backend, names):
    run_ranks(tmp_path, size, backend, gpu.device, names)
