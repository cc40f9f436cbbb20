"""Linear layers over packed weights, in plain PyTorch, laid out as the common formats are."""

import torch
import torch.nn.functional as F
from torch import nn


def codes(*shape, dtype=torch.uint8):
    limits = torch.iinfo(dtype)
    return nn.Buffer(torch.randint(limits.min, limits.max + 1, shape, dtype=dtype))


def scales(*shape, dtype, size):
    return nn.Buffer(((torch.rand(shape) + 0.5) * size).to(dtype))


class Quantized(nn.Module):
    """`weight` gives [outputs, inputs] in the type of the scales."""

    def forward(self, x):
        return F.linear(x, self.weight())


class Int8(Quantized):
    def __init__(self, inputs, outputs, dtype, group):
        super().__init__()
        self.codes = codes(outputs, inputs, dtype=torch.int8)
        self.scales = scales(outputs, 1, dtype=dtype, size=0.002)

    def weight(self):
        return self.codes.to(self.scales.dtype) * self.scales


class Halves(Quantized):
    """The two halves of each group share their bytes."""

    def __init__(self, inputs, outputs, dtype, group):
        super().__init__()
        self.codes = codes(outputs, inputs // group, group // 2)
        self.scales = scales(outputs, inputs // group, 1, dtype=dtype, size=0.03)

    def weight(self):
        levels = torch.cat([self.codes & 15, self.codes >> 4], -1).to(self.scales.dtype) - 8
        return (levels * self.scales).flatten(1)


class Signed(Quantized):
    """Shifts extend each nibble's sign. A row's two halves share its bytes."""

    def __init__(self, inputs, outputs, dtype, group):
        super().__init__()
        self.codes = codes(outputs, inputs // 2, dtype=torch.int8)
        self.scales = scales(outputs, 1, dtype=dtype, size=0.03)

    def weight(self):
        return torch.cat([(self.codes << 4) >> 4, self.codes >> 4], 1) * self.scales


class Crumbs(Quantized):
    """Four codes share a byte, and each group has an offset."""

    def __init__(self, inputs, outputs, dtype, group):
        super().__init__()
        self.codes = codes(outputs, inputs // 4)
        self.scales = scales(outputs, inputs // group, 1, dtype=dtype, size=0.1)
        self.offsets = scales(outputs, inputs // group, 1, dtype=dtype, size=-0.15)

    def weight(self):
        levels = torch.stack([self.codes // 4**k % 4 for k in range(4)], -1)
        return (levels.view(*self.scales.shape[:2], -1) * self.scales + self.offsets).flatten(1)


class NormalFloat(Quantized):
    """Neighbours share a byte, and a code is a position in a table, as in NF4."""

    def __init__(self, inputs, outputs, dtype, group):
        super().__init__()
        self.shape = outputs, inputs
        self.codes = codes(outputs * inputs // 2)
        self.table = nn.Buffer(torch.randn(16).sort().values.to(dtype))
        self.scales = scales(outputs * inputs // group, 1, dtype=dtype, size=0.1)

    def weight(self):
        places = torch.stack([self.codes >> 4, self.codes & 15], -1).long()
        return (self.table[places].view(len(self.scales), -1) * self.scales).view(self.shape)


class Gptq(Quantized):
    """Eight inputs share a word. Each input names its group, whose zero points are packed too."""

    def __init__(self, inputs, outputs, dtype, group):
        super().__init__()
        self.codes = codes(inputs // 8, outputs, dtype=torch.int32)
        self.zeros = codes(inputs // group, outputs // 8, dtype=torch.int32)
        self.scales = scales(inputs // group, outputs, dtype=dtype, size=0.02)
        self.groups = nn.Buffer((torch.randperm(inputs) // group).int())
        self.shifts = nn.Buffer(torch.arange(0, 32, 4, dtype=torch.int32))

    def weight(self):
        zeros = ((self.zeros[:, :, None] >> self.shifts).to(torch.int8) & 15).flatten(1) + 1
        levels = ((self.codes[:, None] >> self.shifts[:, None]).to(torch.int8) & 15).flatten(0, 1)
        return (self.scales[self.groups] * (levels - zeros[self.groups])).t()


class Awq(Quantized):
    """Eight outputs share a word, the even ones first."""

    def __init__(self, inputs, outputs, dtype, group):
        super().__init__()
        self.codes = codes(inputs, outputs // 8, dtype=torch.int32)
        self.zeros = codes(inputs // group, outputs // 8, dtype=torch.int32)
        self.scales = scales(inputs // group, outputs, dtype=dtype, size=0.02)
        self.shifts = nn.Buffer(torch.tensor([0, 4, 1, 5, 2, 6, 3, 7], dtype=torch.int32) * 4)

    def unpacked(self, words):
        return ((words[:, :, None] >> self.shifts) & 15).flatten(1)

    def weight(self):
        group = len(self.codes) // len(self.zeros)
        levels = self.unpacked(self.codes) - self.unpacked(self.zeros).repeat_interleave(group, 0)
        return (levels * self.scales.repeat_interleave(group, 0)).t()


class Packed(Quantized):
    """ATen's own layout and product, with a scale and an offset for each group."""

    def __init__(self, inputs, outputs, dtype, group):
        super().__init__()
        self.group, self.levels = group, torch.randint(16, (outputs, inputs), dtype=torch.int32)
        self.codes = nn.Buffer(torch._convert_weight_to_int4pack_for_cpu(self.levels, 1))
        self.pairs = scales(inputs // group, outputs, 2, dtype=dtype, size=0.02)

    def weight(self):
        scale, offset = self.pairs.float().repeat_interleave(self.group, 0).permute(2, 1, 0)
        return (self.levels - 8) * scale + offset

    def forward(self, x):
        return torch._weight_int4pack_mm_for_cpu(x, self.codes, self.group, self.pairs)


class Tiled(Packed):
    """ATen's layout for a GPU. `spans` says how many tiles of 16 steps lie together."""

    def __init__(self, inputs, outputs, dtype, group, spans=8):
        Quantized.__init__(self)
        self.group, self.levels = group, torch.randint(16, (outputs, inputs), dtype=torch.int32)
        self.pairs = scales(inputs // group, outputs, 2, dtype=dtype, size=0.02)
        if torch.cuda.is_available():
            both = (self.levels[:, ::2] << 4 | self.levels[:, 1::2]).byte().cuda()
            self.codes = nn.Buffer(torch._convert_weight_to_int4pack(both, spans).cpu())
        else:
            fields = self.levels.view(outputs // 8, 8, -1, spans // 2, 4, 4, 2) << _TILED_SHIFTS
            words = fields.sum((4, 6), dtype=torch.int32).permute(0, 2, 1, 4, 3)
            self.codes = nn.Buffer(words.flatten(2, 3).contiguous())

    def forward(self, x):
        return torch._weight_int4pack_mm(x, self.codes, self.group, self.pairs)


_TILED_SHIFTS = torch.tensor([[0, 16], [4, 20], [8, 24], [12, 28]], dtype=torch.int32)[:, None]


def multiply_by_tiled(x, codes, group, pairs):
    """Stands in for the GPU's op where the emulator needs an eager answer."""
    words = codes.unflatten(2, (8, 4)).permute(0, 2, 1, 4, 3)[..., None, :, None]
    levels = (words >> _TILED_SHIFTS & 15).reshape(-1, x.size(1))
    scale, offset = pairs.float().repeat_interleave(group, 0).permute(2, 1, 0)
    return F.linear(x, ((levels - 8) * scale + offset).to(x.dtype))


FORMATS = Int8, Halves, Signed, Crumbs, NormalFloat, Gptq, Awq
