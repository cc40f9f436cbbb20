import shutil
import subprocess
import sys
from pathlib import Path

import decoding_loop
import demo
import fine_tune
import gpt2_generate
import kiln
import pytest
import resnet18_classify
import train_transformer
import transformers as hf
from harness import Counts, pretrained


@pytest.mark.parametrize(
    "example",
    [
        demo,
        train_transformer,
        gpt2_generate,
        resnet18_classify,
        pytest.param(decoding_loop, marks=pytest.mark.long),
    ],
)
def test_example_agrees_with_eager(example):
    if hasattr(example, "MODEL"):
        pretrained(example.MODEL.removeprefix("hf_hub:"))
    before = kiln.stats()
    assert example.main([]) == 0
    counts = Counts.since(before)
    assert counts.compiled_runs and not counts.fallbacks


@pytest.mark.parametrize("parallel", ["ddp", pytest.param("fsdp", marks=pytest.mark.long)])
def test_a_distributed_job_resumes_from_its_checkpoint(parallel, tmp_path):
    tokenizer = hf.AutoTokenizer.from_pretrained(pretrained(fine_tune.MODEL))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    config = hf.LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=2, **sizes)
    for part in (tokenizer, hf.LlamaForCausalLM(config)):
        part.save_pretrained(tmp_path / "model")

    def run():
        script = Path(fine_tune.__file__).with_name("distributed_fine_tune.py")
        launcher = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
        meeting = ["--standalone", "--local-addr=127.0.0.1"]
        options = [f"--model={tmp_path / 'model'}", f"--checkpoints={tmp_path}", "--device=cpu"]
        steps = [f"--parallel={parallel}", "--steps=16", "--save-every=8"]
        command = [*launcher, *meeting, script, *options, *steps]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600)
        assert done.returncode == 0, done.stderr
        rows = [line.split() for line in done.stdout.splitlines() if line.startswith("step")]
        return [float(row[3].rstrip(",")) for row in rows], int(rows[-1][4])

    losses, compiled_runs = run()
    assert len(losses) == 16 and compiled_runs >= 16
    shutil.rmtree(tmp_path / "step-16")
    assert run()[0] == pytest.approx(losses[8:], rel=1e-4)
