from harness import finish, start_python


def test_two_processes_follow_eagers_loss(tmp_path):
    source = "import distributed_training; distributed_training.main({}, {!r})"
    processes = [
        start_python(source.format(rank, str(tmp_path / "meet")), GLOO_SOCKET_IFNAME="lo")
        for rank in range(2)
    ]
    for done in [finish(process) for process in processes]:
        assert done.returncode == 0, done.stderr
        assert done.stdout.split()[-3:] == ["data_parallel", "sharded", "tensor_parallel"]
