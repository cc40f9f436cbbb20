import os

import pytest
import torch
from harness import MACHINES, Machine


def pytest_addoption(parser):
    parser.addoption("--every-op", action="store_true", help="all of OpInfo, not a seeded slice")
    parser.addoption("--samples", type=int, default=4, help="OpInfo samples in each graph")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        given = item.callspec.params if hasattr(item, "callspec") else {}
        machines = [given.get(name) for name in ("machine", "real_machine", "any_gpu")]
        if "cuda" in machines or "gpu" in item.fixturenames:
            item.add_marker("cuda")


def available(name):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Machine(name)


@pytest.fixture(params=MACHINES)
def machine(request):
    return available(request.param)


@pytest.fixture(scope="session", autouse=True)
def _own_cache(tmp_path_factory):
    os.environ["KILN_CACHE_DIR"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(params=["cpu", "cuda"])
def real_machine(request):
    return available(request.param)


@pytest.fixture(params=["emulator", "cuda"])
def any_gpu(request):
    return available(request.param)


@pytest.fixture
def gpu():
    return available("cuda")


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        yield
