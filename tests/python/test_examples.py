import demo
import gpt2_generate
import huggingface_hub
import kiln
import pytest
import resnet18_classify
import train_transformer
from harness import Counts


def skip_if_out_of_reach(model):
    """Only when downloads are turned off on purpose, so that one which fails still shows."""
    repository = model.removeprefix("hf_hub:")
    is_cached = huggingface_hub.try_to_load_from_cache(repository, "config.json")
    if huggingface_hub.is_offline_mode() and not is_cached:
        pytest.skip(f"HF_HUB_OFFLINE is set, and {repository} has not been downloaded")


@pytest.mark.parametrize("example", [demo, train_transformer, gpt2_generate, resnet18_classify])
def test_example_agrees_with_eager(example):
    if hasattr(example, "MODEL"):
        skip_if_out_of_reach(example.MODEL)
    before = kiln.stats()
    assert example.main([]) == 0
    counts = Counts.since(before)
    assert counts.compiled_runs and not counts.unexpected_fallbacks()
