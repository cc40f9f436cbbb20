import demo
import gpt2_generate
import kiln
import pytest
import resnet18_classify
import train_transformer
from harness import Counts, pretrained


@pytest.mark.parametrize("example", [demo, train_transformer, gpt2_generate, resnet18_classify])
def test_example_agrees_with_eager(example):
    if hasattr(example, "MODEL"):
        pretrained(example.MODEL.removeprefix("hf_hub:"))
    before = kiln.stats()
    assert example.main([]) == 0
    counts = Counts.since(before)
    assert counts.compiled_runs and not counts.fallbacks
