"""Whole jobs as users write them, on small models: fine-tuning and generation."""

import copy
import random
import sys

import fine_tune
import kiln
import pytest
import torch
import transformers as hf
from architectures import DECODER
from harness import Counts, randn

SMALL = DECODER | {"num_hidden_layers": 2, "use_cache": True}


def llama(**more):
    torch.manual_seed(0)
    return hf.LlamaForCausalLM(hf.LlamaConfig(**SMALL, **more))


def gemma(**more):
    torch.manual_seed(0)
    kinds = ["sliding_attention", "full_attention"]
    config = hf.Gemma3TextConfig(**SMALL, **more, sliding_window=12, layer_types=kinds)
    return hf.Gemma3ForCausalLM(config)


def padded_batches(count, left=False):
    draw = random.Random(0)
    for _ in range(count):
        lengths = torch.tensor([draw.randint(3, 19) for _ in range(draw.randint(1, 4))])
        mask = (torch.arange(lengths.max()) < lengths[:, None]).long()
        mask = mask.flip(1) if left else mask
        ids = torch.tensor([draw.randint(3, 98) for _ in range(mask.numel())]).view_as(mask) * mask
        yield {"input_ids": ids, "attention_mask": mask}


def labelled(batches):
    return [b | {"labels": b["input_ids"].masked_fill(b["input_ids"] == 0, -100)} for b in batches]


@pytest.mark.parametrize(
    ("checkpointing", "autocast"),
    [
        (None, True),
        ("reentrant", False),
        ("non-reentrant", False),
    ],
)
def test_fine_tuning_on_padded_batches(real_machine, checkpointing, autocast):
    def losses(compile_):
        model = fine_tune.with_lora(llama(), checkpointing).to(real_machine.device)
        return list(fine_tune.train(compile_(model), labelled(padded_batches(40)), autocast))

    expected, before = losses(lambda model: model), kiln.stats()
    assert losses(kiln.compile) == pytest.approx(expected, rel=2e-3 if autocast else 1e-5)
    counts = Counts.since(before)
    in_each = 10 if real_machine.name == "cuda" else 20  # A GPU's products are not kernel steps.
    assert counts.compiled_runs >= 70, counts
    assert counts.kernel_steps > in_each * min(counts.programs, 8), counts  # More are fragments.
    assert counts.programs <= 8, counts


def test_trainer_evaluates_saves_and_resumes(tmp_path):
    rows = [{"input_ids": batch["input_ids"][0, :3].repeat(2)} for batch in padded_batches(32)]
    rows = labelled(rows)

    def train(model, name, resume=None):
        settings = hf.TrainingArguments(
            tmp_path / name,
            max_steps=8,
            per_device_train_batch_size=2,
            gradient_accumulation_steps=2,
            eval_strategy="steps",
            eval_steps=2,
            save_steps=4,
            optim="sgd",
            learning_rate=0.1,
            report_to="none",
            disable_tqdm=True,
        )
        trainer = hf.Trainer(model, settings, train_dataset=rows, eval_dataset=rows[:16])
        trainer.train(resume)
        return model.state_dict(), trainer.evaluate()["eval_loss"]

    expected, before = train(llama(), "eager"), kiln.stats()
    torch.testing.assert_close(train(kiln.compile(llama()), "kiln"), expected, rtol=1e-4, atol=1e-5)
    counts = Counts.since(before)
    assert counts.compiled_runs >= 24, counts
    resumed = train(kiln.compile(llama()), "again", tmp_path / "kiln" / "checkpoint-4")
    torch.testing.assert_close(resumed, expected, rtol=1e-4, atol=1e-5)


def whole_steps(compile_, device, kind, reads_rate=False, **settings):
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh()).to(device)
    optimizer = kind(model.parameters(), lr=0.1, **settings)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12)

    def rate():
        return optimizer.param_groups[0]["lr"]

    @compile_
    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), repr(type(rate())) if reads_rate else None

    results = []
    for _ in range(12):
        results.append(step(randn(4, 8).to(device)))
        assert type(rate()) is float
        schedule.step()
    return [loss for loss, _ in results], copy.deepcopy(model.state_dict()), results[-1][1]


@pytest.mark.parametrize("fused", [True, None])
@pytest.mark.parametrize("kind", [torch.optim.AdamW, torch.optim.SGD])
def test_a_whole_step_is_one_program_under_a_schedule(real_machine, kind, fused):
    given = real_machine.device, kind
    expected, before = whole_steps(lambda f: f, *given, fused=fused), kiln.stats()
    actual = whole_steps(kiln.compile(fullgraph=True), *given, fused=fused)
    torch.testing.assert_close(actual, expected)
    counts = Counts.since(before)
    # A first step that sets nothing up has a program of its own, for its one rate.
    assert counts.programs <= 1 + (kind is torch.optim.SGD) and counts.compiled_runs >= 9, counts


def test_a_step_that_reads_its_rate_finds_a_number():
    given = kiln.compile, "cpu", torch.optim.SGD
    assert whole_steps(*given, reads_rate=True, fused=True)[2] == repr(float)


GREEDY = {"do_sample": False, "eos_token_id": None, "pad_token_id": 0}


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize("build", [llama, pytest.param(gemma, marks=pytest.mark.long)])
def test_compilation_stops_over_mixed_requests(real_machine, build, cache):
    model = build(initializer_range=0.3).to(real_machine.device).eval()
    compiled, late = kiln.compile(model), 0
    for k, request in enumerate(padded_batches(50, left=True)):
        request = real_machine.place(request) | GREEDY
        request |= {"max_new_tokens": 3 + k % 7, "cache_implementation": cache}
        expected, before = model.generate(**request, disable_compile=True), kiln.stats()
        assert compiled.generate(**request).equal(expected)
        counts = Counts.since(before)
        assert counts.compiled_runs + counts.eager_runs >= request["max_new_tokens"], (k, counts)
        assert real_machine.name == "cuda" or not counts.fallbacks, counts
        late += (counts.programs + counts.eager_runs) * (k >= 25)
    assert late <= 6  # A rare kind of request, such as a batch without padding, may still be new.


@pytest.mark.parametrize("route", ["kiln.compile", "CompileConfig"])
def test_generate_does_not_start_inductor(real_machine, route, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch._inductor.compile_fx", None)
    model = llama(initializer_range=0.3).to(real_machine.device).eval()
    ids = torch.tensor([[5, 6, 7]], device=real_machine.device)
    request = GREEDY | {"max_new_tokens": 12, "cache_implementation": "static"}
    expected, before = model.generate(ids, **request, disable_compile=True), kiln.stats()
    config = hf.CompileConfig(backend="kiln") if route == "CompileConfig" else hf.CompileConfig()
    config._compile_all_devices = True
    model = model if route == "CompileConfig" else kiln.compile(model)
    assert model.generate(ids, **request, compile_config=config).equal(expected)
    counts = Counts.since(before)
    assert counts.programs <= 2 and counts.compiled_runs >= 9, counts
