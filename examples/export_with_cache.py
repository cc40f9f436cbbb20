"""Writes a language or speech model as two packages. See cpp/generate_with_cache.cpp."""

import argparse
from pathlib import Path
from typing import Any

import kiln
import torch
import transformers as hf


class Step(torch.nn.Module):
    """Gives the likeliest next token, and under their names what the next step takes."""

    def __init__(self, model: hf.PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(
        self, tokens: torch.Tensor, features: Any = None, cache: Any = None, encoded: Any = None
    ) -> dict[str, Any]:
        if not self.model.config.is_encoder_decoder:
            result, more = self.model(tokens, past_key_values=cache, logits_to_keep=1), {}
        else:
            known = None if encoded is None else (encoded,)
            result = self.model(
                features, decoder_input_ids=tokens, encoder_outputs=known, past_key_values=cache
            )
            more = {} if known else {"encoded": result.encoder_last_hidden_state}
        return {"token": result.logits[:, -1].argmax(-1), "cache": result.past_key_values, **more}


@torch.no_grad()
def export(model: hf.PreTrainedModel, folder: Path, context: int, **options: Any) -> list[Any]:
    step, config = Step(model), model.config
    first = {"tokens": torch.zeros(1, 3, dtype=torch.long, device=model.device)}
    if config.is_encoder_decoder:
        sizes = 1, config.num_mel_bins, 2 * config.max_source_positions
        first["features"] = torch.zeros(sizes, dtype=model.dtype, device=model.device)
    later = step(**first)
    later["tokens"] = later.pop("token")[None]

    lengths, cache = torch.export.ShapesCollection(), later["cache"]
    length = torch.export.Dim("length", min=1, max=context - 1)
    lengths[first["tokens"]] = {1: length}
    for layer in getattr(cache, "self_attention_cache", cache).layers:
        lengths[layer.keys] = lengths[layer.values] = {2: length}
    examples = {"start": first, "step": {"tokens": later.pop("tokens"), **later}}
    return [
        kiln.export(step, example, path=folder / f"{name}.kiln", dynamic_shapes=lengths, **options)
        for name, example in examples.items()
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?", default=".")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--context", type=int, default=448, help="the most tokens in all")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    listens = hf.AutoConfig.from_pretrained(args.model).is_encoder_decoder
    kind = hf.AutoModelForSpeechSeq2Seq if listens else hf.AutoModelForCausalLM
    model = kind.from_pretrained(args.model, dtype=torch.float32)
    print(*export(model.to(args.device), args.folder, args.context), sep="\n")


if __name__ == "__main__":
    main()
