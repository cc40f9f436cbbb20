"""Generates text with pretrained GPT-2, its forward compiled by Kiln. Needs `transformers`."""

import argparse
import sys
from collections.abc import Sequence

import kiln
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "openai-community/gpt2"


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prompt", nargs="?", default="The potter opened the kiln and found")
    parser.add_argument("--tokens", type=int, default=32, help="how many tokens to generate")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    model = AutoModelForCausalLM.from_pretrained(MODEL).to(args.device).eval()
    prompt = tokenizer(args.prompt, return_tensors="pt").to(args.device)

    def generate() -> str:
        tokens = model.generate(
            **prompt,
            max_new_tokens=args.tokens,
            do_sample=False,
            pad_token_id=tokenizer.eos_token_id,
        )
        return str(tokenizer.decode(tokens[0]))

    expected = generate()
    runs_before = kiln.stats()["compiled_runs"]
    # The cache grows with every token; with dynamic=True one program serves all its lengths.
    model.forward = torch.compile(model.forward, backend="kiln", dynamic=True)
    text = generate()
    print(f"eager: {expected!r}\nkiln:  {text!r}")

    if kiln.stats()["compiled_runs"] == runs_before:
        print("Kiln ran nothing compiled.", file=sys.stderr)
        return 1
    if text != expected:
        print("Kiln's text differs from eager's.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
