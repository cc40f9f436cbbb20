"""Small versions of real architectures. Each gives a model, and its arguments."""

import timm
import torch
import torch.nn.functional as F
import transformers as hf

TEXT = {
    "vocab_size": 99,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
DECODER = TEXT | {"num_key_value_heads": 2, "head_dim": 8, "use_cache": False, "pad_token_id": 0}
SEQUENCES = {
    "vocab_size": 99,
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 2,
    "decoder_attention_heads": 2,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "use_cache": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "decoder_start_token_id": 1,
}


POOLFORMER = {"downsample_norm": None, "norm_layers": timm.layers.GroupNorm1}


def tokens():
    return torch.randint(3, 99, (2, 12))


def padded():
    return {
        "input_ids": tokens(),
        "attention_mask": (torch.arange(12) < torch.tensor([[12], [7]])).long(),
    }


def pixels(side=32):
    return torch.randn(2, 3, side, side)


def from_hf(kind, settings, inputs=padded):
    return lambda: (hf.AutoModel.from_config(hf.AutoConfig.for_model(kind, **settings)), inputs())


def from_timm(build, side=32):
    return lambda: (build(), {"x": pixels(side)})


class Recurrent(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(99, 16)
        self.lstm = torch.nn.LSTM(16, 24, batch_first=True, bidirectional=True)

    def forward(self, ids):
        return self.lstm(self.embedding(ids))[0].log_softmax(-1)


class UNet(torch.nn.Module):
    def __init__(self):
        super().__init__()

        def stage(inputs, outputs):
            convolution = torch.nn.Conv2d(inputs, outputs, 3, padding=1, padding_mode="reflect")
            return torch.nn.Sequential(convolution, torch.nn.GroupNorm(2, outputs), torch.nn.SiLU())

        self.down = torch.nn.ModuleList([stage(3, 8), stage(8, 16), stage(16, 16)])
        self.up = torch.nn.ModuleList([stage(32, 8), stage(16, 4)])
        self.widen = torch.nn.ConvTranspose2d(8, 8, 2, 2)

    def forward(self, x):
        fine = self.down[0](x)
        middle = self.down[1](F.max_pool2d(fine, 2))
        coarse = self.down[2](F.avg_pool2d(middle, 2))
        x = self.up[0](
            torch.cat((F.interpolate(coarse, scale_factor=2, mode="bilinear"), middle), 1)
        )
        return self.up[1](torch.cat((self.widen(x), fine), 1))


def efficientnet():
    from timm.models._efficientnet_builder import decode_arch_def

    blocks = decode_arch_def([["ds_r1_k3_s1_e1_c8_se0.25"], ["ir_r2_k5_s2_e4_c16_se0.25"]])
    return timm.models.EfficientNet(
        blocks,
        num_classes=5,
        num_features=32,
        stem_size=8,
        act_layer=torch.nn.Hardswish,
        pad_type="same",
    )


ARCHITECTURES = {
    "mixtral": from_hf("mixtral", DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "qwen3": from_hf("qwen3", DECODER),
    "gemma2": from_hf("gemma2", DECODER | {"num_hidden_layers": 2, "sliding_window": 5}),
    "phi": from_hf("phi", DECODER),
    "bloom": from_hf(
        "bloom",
        {"vocab_size": 99, "hidden_size": 32, "n_layer": 1, "n_head": 4, "use_cache": False},
    ),
    "deberta": from_hf(
        "deberta-v2",
        TEXT
        | {"relative_attention": True, "pos_att_type": ["c2p", "p2c"], "max_relative_positions": 8},
    ),
    "albert": from_hf("albert", TEXT | {"embedding_size": 16}),
    "bart": from_hf("bart", SEQUENCES),
    "whisper": from_hf(
        "whisper",
        SEQUENCES | {"num_mel_bins": 8, "max_source_positions": 10},
        lambda: {"input_features": torch.randn(2, 8, 20), "decoder_input_ids": tokens()},
    ),
    "wav2vec2": from_hf(
        "wav2vec2",
        TEXT
        | {
            "conv_dim": (8, 8),
            "conv_stride": (4, 2),
            "conv_kernel": (6, 3),
            "num_conv_pos_embeddings": 8,
            "num_conv_pos_embedding_groups": 2,
            "mask_time_prob": 0,
            "layerdrop": 0,
            # Compiled, transformers passes a mask, and so picks a kernel with other random numbers.
            "attention_dropout": 0.0,
        },
        lambda: {"input_values": torch.randn(2, 200)},
    ),
    "swin": from_hf(
        "swin",
        {
            "image_size": 32,
            "patch_size": 2,
            "embed_dim": 16,
            "depths": [2, 1],
            "num_heads": [2, 2],
            "window_size": 4,
        },
        lambda: {"pixel_values": pixels()},
    ),
    "segformer": from_hf(
        "segformer",
        {
            "num_encoder_blocks": 2,
            "depths": [1, 1],
            "hidden_sizes": [8, 16],
            "num_attention_heads": [1, 2],
            "sr_ratios": [2, 1],
            "patch_sizes": [7, 3],
            "strides": [4, 2],
            "mlp_ratios": [2, 2],
        },
        lambda: {"pixel_values": pixels()},
    ),
    "dinov2": from_hf(
        "dinov2", TEXT | {"image_size": 24, "patch_size": 8}, lambda: {"pixel_values": pixels()}
    ),
    "efficientnet": from_timm(efficientnet),
    "densenet": from_timm(
        lambda: timm.models.DenseNet(growth_rate=8, block_config=(2, 2), num_classes=5)
    ),
    "mlp_mixer": from_timm(
        lambda: timm.models.MlpMixer(
            num_classes=5, img_size=32, patch_size=8, num_blocks=1, embed_dim=24, drop_path_rate=0.2
        )
    ),
    "nfnet": from_timm(lambda: timm.create_model("test_nfnet", num_classes=5)),
    "poolformer": from_timm(
        lambda: timm.models.MetaFormer(depths=(1, 1), dims=(8, 16), num_classes=5, **POOLFORMER)
    ),
    "lstm": lambda: (Recurrent(), {"ids": tokens()[:, :5]}),
    "unet": lambda: (UNet(), {"x": pixels(16)}),
}
