"""What a workload is, and the kinds of step that several models share."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import transformers as hf


@dataclass
class Workload:
    model: torch.nn.Module
    forward: Callable[..., torch.Tensor]  # what gets compiled; returns the loss when training
    inputs: tuple[torch.Tensor, ...]
    train: bool
    # In training, the same step as a function that returns the model's whole output.
    whole_output: Callable[..., Any] | None = None


def tokens(batch: int, length: int) -> torch.Tensor:
    return torch.randint(5, 30000, (batch, length))


def no_dropout(config: hf.PretrainedConfig) -> hf.PretrainedConfig:
    for key, value in config.to_dict().items():
        if ("dropout" in key or key.endswith("pdrop")) and isinstance(value, float):
            setattr(config, key, 0.0)
    return config


def _calibrate(model: torch.nn.Module, pixels: torch.Tensor) -> None:
    """Give batch norms real statistics, so that activations neither vanish nor explode."""
    for module in model.modules():
        if isinstance(module, torch.nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(pixels)


def classifying(model: torch.nn.Module, batch: int, train: bool) -> Workload:
    pixels = torch.randn(batch, 3, 224, 224)
    if not train:
        _calibrate(model, pixels)
        return Workload(model, lambda x: model(x).logits, (pixels,), False)
    labels = torch.randint(0, 1000, (batch,))
    loss = torch.nn.functional.cross_entropy
    return Workload(
        model,
        lambda x, y: loss(model(x).logits.float(), y),
        (pixels, labels),
        True,
        lambda x, y: model(x, labels=y),
    )


def predicting(model: torch.nn.Module, ids: torch.Tensor) -> Workload:
    return Workload(
        model,
        lambda ids: model(ids, labels=ids).loss,
        (ids,),
        True,
        lambda ids: model(ids, labels=ids),
    )
