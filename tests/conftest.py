import pytest
import torch
from harness import MACHINES, Machine


@pytest.fixture(params=MACHINES)
def machine(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    return Machine(request.param)


@pytest.fixture(autouse=True)
def _fresh_start():
    torch.compiler.reset()
    torch.manual_seed(0)
    torch.backends.cudnn.allow_tf32 = False
