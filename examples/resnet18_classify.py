"""Classifies an image with a pretrained ResNet-18 compiled by Kiln. Needs `timm`."""

import argparse
import sys
from collections.abc import Sequence

import kiln
import timm
import timm.data
import torch
from PIL import Image

MODEL = "hf_hub:timm/resnet18.a1_in1k"


def synthetic_image() -> Image.Image:
    """Smooth blobs of colour, the same on every run."""
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (8, 8, 3), dtype=torch.uint8, generator=generator)
    return Image.fromarray(pixels.numpy()).resize((256, 256), Image.Resampling.BICUBIC)


def top_five(title: str, logits: torch.Tensor) -> list[int]:
    """Prints the five likeliest classes and returns their indices."""
    labels = timm.data.ImageNetInfo()
    probabilities, classes = (part.tolist() for part in logits[0].softmax(-1).topk(5))
    print(title)
    for probability, index in zip(probabilities, classes, strict=True):
        print(f"  {probability:7.2%}  {labels.index_to_description(index)}")
    return list(classes)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image", nargs="?", help="an image file; by default a synthetic image")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    args = parser.parse_args(argv)

    image = Image.open(args.image).convert("RGB") if args.image else synthetic_image()
    model = timm.create_model(MODEL, pretrained=True).to(args.device).eval()
    preprocess = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    batch = preprocess(image).unsqueeze(0).to(args.device)

    runs_before = kiln.stats()["compiled_runs"]
    with torch.no_grad():
        expected = top_five("eager", model(batch))
        compiled = kiln.compile(model)
        compiled(batch)  # The first call is recorded.
        classes = top_five("kiln", compiled(batch))

    if kiln.stats()["compiled_runs"] == runs_before:
        print("Kiln ran nothing compiled.", file=sys.stderr)
        return 1
    if classes != expected:
        print("Kiln's top five differ from eager's.", file=sys.stderr)
        return 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
