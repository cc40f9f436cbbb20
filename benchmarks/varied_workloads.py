"""More architectures, to show whether a gain on the reference workloads holds for other models."""

from __future__ import annotations

from collections.abc import Callable

import torch
import transformers as hf
from torch import Tensor, nn
from workload_kinds import Workload, classifying, no_dropout, predicting, tokens


def whisper_infer(gpu: bool) -> Workload:
    config = hf.WhisperConfig(
        d_model=768, encoder_layers=12, encoder_attention_heads=12, encoder_ffn_dim=3072
    )
    model = hf.models.whisper.modeling_whisper.WhisperEncoder(config)
    sound = torch.randn(8 if gpu else 1, 80, 3000)
    return Workload(model, lambda x: model(x).last_hidden_state, (sound,), False)


def _encoding(model: nn.Module, batch: int, length: int) -> Workload:
    """Each text has a length of its own, and is padded."""
    is_token = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))

    def forward(ids: Tensor, mask: Tensor) -> Tensor:
        return model(ids, attention_mask=mask).last_hidden_state

    return Workload(model, forward, (tokens(batch, length), is_token.long()), False)


def deberta_infer(gpu: bool) -> Workload:
    config = hf.DebertaV2Config(
        vocab_size=32000,
        hidden_size=768,
        num_hidden_layers=6,
        num_attention_heads=12,
        intermediate_size=3072,
        relative_attention=True,
        position_buckets=256,
        pos_att_type=["p2c", "c2p"],
    )
    return _encoding(hf.DebertaV2Model(config), 16 if gpu else 2, 256 if gpu else 32)


def modernbert_infer(gpu: bool) -> Workload:
    model = hf.ModernBertModel(hf.ModernBertConfig(num_hidden_layers=9))
    return _encoding(model, 8 if gpu else 2, 1024 if gpu else 32)


def _prefilling(model: nn.Module, gpu: bool) -> Workload:
    ids = tokens(4, 1024) if gpu else tokens(1, 32)
    return Workload(model, lambda ids: model(ids, use_cache=False).last_hidden_state, (ids,), False)


def qwen3_prefill(gpu: bool) -> Workload:
    config = hf.Qwen3Config(
        vocab_size=32000,
        hidden_size=1024,
        intermediate_size=3072,
        num_hidden_layers=8,
        num_attention_heads=16,
        num_key_value_heads=8,
    )
    return _prefilling(hf.Qwen3Model(config), gpu)


def mixtral_prefill(gpu: bool) -> Workload:
    config = hf.MixtralConfig(
        hidden_size=1024, intermediate_size=3584, num_hidden_layers=4, num_attention_heads=8
    )
    return _prefilling(hf.MixtralModel(config), gpu)


def gemma2_train(gpu: bool) -> Workload:
    config = hf.Gemma2Config(
        vocab_size=32000,
        hidden_size=1152,
        intermediate_size=4608,
        num_hidden_layers=4,
        num_attention_heads=4,
        num_key_value_heads=2,
        sliding_window=512,
        use_cache=False,
    )
    return predicting(hf.Gemma2ForCausalLM(config), tokens(4, 1024) if gpu else tokens(1, 32))


def bert_train(gpu: bool) -> Workload:
    model = hf.BertForMaskedLM(no_dropout(hf.BertConfig()))
    return predicting(model, tokens(32, 128) if gpu else tokens(1, 32))


def bart_train(gpu: bool) -> Workload:
    config = hf.BartConfig(encoder_layers=3, decoder_layers=3, use_cache=False)
    model = hf.BartForConditionalGeneration(no_dropout(config))
    return predicting(model, tokens(8, 512) if gpu else tokens(1, 32))


def swin_train(gpu: bool) -> Workload:
    model = hf.SwinForImageClassification(hf.SwinConfig(num_labels=1000, drop_path_rate=0.0))
    return classifying(model, 32 if gpu else 1, train=True)


def convnext_train(gpu: bool) -> Workload:
    config = hf.ConvNextConfig(num_labels=1000, layer_scale_init_value=0.5)
    return classifying(hf.ConvNextForImageClassification(config), 32 if gpu else 1, train=True)


def mobilenet_train(gpu: bool) -> Workload:
    config = no_dropout(hf.MobileNetV2Config(num_labels=1000))
    return classifying(hf.MobileNetV2ForImageClassification(config), 64 if gpu else 2, train=True)


def regnet_infer(gpu: bool) -> Workload:
    model = hf.RegNetForImageClassification(hf.RegNetConfig(num_labels=1000))
    return classifying(model, 32 if gpu else 1, train=False)


def segformer_infer(gpu: bool) -> Workload:
    model = hf.SegformerForSemanticSegmentation(hf.SegformerConfig(num_labels=150))
    pixels = torch.randn(8, 3, 512, 512) if gpu else torch.randn(1, 3, 128, 128)
    return Workload(model, lambda x: model(x).logits, (pixels,), False)


class _Block(nn.Module):
    """A transformer's, with attention written out as research code has it."""

    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads, self.norm = heads, nn.LayerNorm(width)
        self.project, self.mix = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.feed = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.GELU(), nn.Linear(4 * width, width)
        )

    def forward(self, x: Tensor, is_later: Tensor) -> Tensor:
        heads = self.project(self.norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = heads.permute(2, 0, 3, 1, 4)
        scores = query @ key.mT / query.size(-1) ** 0.5
        weights = scores.masked_fill(is_later, -torch.inf).softmax(-1)
        x = x + self.mix((weights @ value).transpose(1, 2).flatten(2))
        return x + self.feed(x)


def written_train(gpu: bool) -> Workload:
    model, length = nn.ModuleList(_Block(768, 12) for _ in range(4)), 1024 if gpu else 32
    is_later = torch.ones(length, length, dtype=torch.bool).triu(1)

    def forward(x: Tensor) -> Tensor:
        for block in model:
            x = block(x, is_later)
        return x.float().square().mean()

    return Workload(model, forward, (torch.randn(4 if gpu else 1, length, 768),), True)


class _Residual(nn.Module):
    def __init__(self, given: int, width: int) -> None:
        super().__init__()
        self.first, self.second = (
            nn.Sequential(nn.GroupNorm(32, read), nn.SiLU(), nn.Conv2d(read, width, 3, padding=1))
            for read in (given, width)
        )
        self.time = nn.Linear(256, width)
        self.skip = nn.Identity() if given == width else nn.Conv2d(given, width, 1)

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class _UNet(nn.Module):
    """A diffusion model's: group norms, and a time step that is added in each block."""

    def __init__(self) -> None:
        super().__init__()
        self.stem, self.head = nn.Conv2d(4, 128, 3, padding=1), nn.Conv2d(128, 4, 3, padding=1)
        self.down = nn.ModuleList(map(_Residual, (128, 128, 256), (128, 256, 512)))
        self.middle = _Residual(512, 512)
        self.up = nn.ModuleList(map(_Residual, (1024, 512, 256), (256, 128, 128)))

    def forward(self, x: Tensor, time: Tensor) -> Tensor:
        x, skipped = self.stem(x), []
        for block in self.down:
            skipped.append(block(x, time))
            x = nn.functional.avg_pool2d(skipped[-1], 2)
        x = self.middle(x, time)
        for block in self.up:
            x = nn.functional.interpolate(x, scale_factor=2)
            x = block(torch.cat([x, skipped.pop()], 1), time)
        return self.head(x)


def unet_train(gpu: bool) -> Workload:
    model, batch, side = _UNet(), 16 if gpu else 1, 64 if gpu else 16

    def forward(x: Tensor, time: Tensor, noise: Tensor) -> Tensor:
        return nn.functional.mse_loss(model(x, time).float(), noise.float())

    images = torch.randn(batch, 4, side, side)
    return Workload(
        model, forward, (images, torch.randn(batch, 256), torch.randn_like(images)), True
    )


VARIED: dict[str, Callable[[bool], Workload]] = {
    f.__name__: f
    for f in (
        whisper_infer,
        deberta_infer,
        modernbert_infer,
        qwen3_prefill,
        mixtral_prefill,
        regnet_infer,
        segformer_infer,
        gemma2_train,
        bert_train,
        bart_train,
        written_train,
        swin_train,
        convnext_train,
        mobilenet_train,
        unet_train,
    )
}
