"""Pretrained models, through the libraries that people use them with, and one line added."""

import random
from pathlib import Path

import kiln
import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from harness import Counts, Machine, pretrained

LANGUAGE_MODEL = "distilbert/distilgpt2"
WORDS = ["the", "kiln", "fires", "clay", "slowly", "while", "glaze", "melts", "into", "glass"]


def sentences(count):
    draw = random.Random(0)
    return [" ".join(draw.choices(WORDS, k=draw.randint(3, 14))) for _ in range(count)]


def with_both(job):
    """What the job gives in eager, and under Kiln, where most of its calls must run programs."""
    torch.manual_seed(0)
    expected, before = job(lambda model: model), kiln.stats()
    torch.manual_seed(0)
    actual, counts = job(kiln.compile), Counts.since(before)
    assert counts.compiled_runs > 2 * counts.eager_runs and counts.programs <= 10, counts
    return actual, expected


def embeddings(compile_):
    library = pytest.importorskip("sentence_transformers")
    name = pretrained("sentence-transformers/all-MiniLM-L6-v2")
    model = compile_(library.SentenceTransformer(name, device="cpu"))
    return [model.encode(sentences(100), batch_size=8) for _ in range(2)]


def test_sentence_embeddings():
    torch.testing.assert_close(*with_both(embeddings), rtol=1e-4, atol=1e-4)


def language_model(has_lora):
    model = hf.AutoModelForCausalLM.from_pretrained(pretrained(LANGUAGE_MODEL))
    tokenizer = hf.AutoTokenizer.from_pretrained(LANGUAGE_MODEL, padding_side="left")
    tokenizer.pad_token = tokenizer.eos_token
    if has_lora:
        config = peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True, lora_dropout=0.05)
        model = peft.get_peft_model(model, config)
    return model, tokenizer


@pytest.mark.parametrize("has_lora", [False, True], ids=["plain", "peft"])
@pytest.mark.parametrize(
    "search", [{"do_sample": True}, {"num_beams": 3}], ids=["sampling", "beams"]
)
def test_generate(has_lora, search):
    def job(compile_):
        model, tokenizer = language_model(has_lora)
        model, settings = compile_(model.eval()), {"min_new_tokens": 10, "max_new_tokens": 10}
        prompts = [tokenizer(text, return_tensors="pt") for text in sentences(4)]
        return [model.generate(**x, **settings, **search, pad_token_id=0).tolist() for x in prompts]

    actual, expected = with_both(job)
    assert actual == expected


def test_speech_recognition():
    name = pretrained("openai/whisper-tiny")
    times = torch.arange(32_000) / 16_000
    sounds = [(times * pitch * (1 + times)).sin().numpy() for pitch in (900, 1500, 2400)]

    def job(compile_):
        pipeline = hf.pipeline("automatic-speech-recognition", name, device="cpu")
        pipeline.model = compile_(pipeline.model)
        settings = {"min_new_tokens": 12, "max_new_tokens": 12, "num_beams": 1}
        return [pipeline(sound, generate_kwargs=settings)["text"] for sound in sounds]

    actual, expected = with_both(job)
    assert actual == expected


@pytest.mark.parametrize("reentrant", [False, True])
def test_trainer_with_lora_and_checkpointing(reentrant, tmp_path):
    def job(compile_):
        model, tokenizer = language_model(True)
        settings = hf.TrainingArguments(
            tmp_path,
            max_steps=10,
            per_device_train_batch_size=3,
            gradient_checkpointing=True,
            gradient_checkpointing_kwargs={"use_reentrant": reentrant},
            logging_steps=1,
            save_strategy="no",
            report_to="none",
            disable_tqdm=True,
            use_cpu=True,
        )
        collator = hf.DataCollatorForLanguageModeling(tokenizer, mlm=False)
        rows = [tokenizer(text) for text in sentences(30)]
        trainer = hf.Trainer(compile_(model), settings, collator, train_dataset=rows)
        trainer.train()
        return [
            (row["loss"], row["grad_norm"]) for row in trainer.state.log_history if "loss" in row
        ]

    torch.testing.assert_close(*with_both(job), rtol=2e-3, atol=1e-4)


@pytest.mark.long
@torch.no_grad()
def test_a_quantized_model_keeps_its_perplexity():
    quantization = pytest.importorskip("torchao.quantization")
    name = pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    text = (Path(__file__).parents[2] / "LICENSE").read_text()
    ids = hf.AutoTokenizer.from_pretrained(name)(" ".join(text.split()), return_tensors="pt")
    ids = ids.input_ids[:, :600]
    model = hf.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16).eval()
    quantization.quantize_(model, quantization.Int8WeightOnlyConfig())

    def logits(forward):
        """A prompt, and then single steps, which other kernels serve."""
        first = forward(ids[:, :-9])
        steps = (
            forward(token, past_key_values=first.past_key_values)
            for token in ids[:, -9:-1].split(1, 1)
        )
        return torch.cat([first.logits, *(step.logits for step in steps)], 1)[0].float()

    compiled = kiln.compile(model)
    logits(compiled)
    before = kiln.stats()
    actual, counts, expected = logits(compiled), Counts.since(before), logits(model)
    assert counts.compiled_runs == 9, counts
    assert not counts.unexpected_fallbacks(Machine("cpu"), [torch.bfloat16]), counts
    ours, eagers = (F.cross_entropy(each, ids[0, 1:]).exp().item() for each in (actual, expected))
    assert ours == pytest.approx(eagers, rel=0.005)
    exact = logits(model.float())
    assert (actual - exact).norm() <= 1.2 * (expected - exact).norm()
