"""Weights that stay in 8 bits or fewer, and are unpacked for each use."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FP8 = torch.float8_e4m3fn


@dataclass(frozen=True)
class QuantizedWeight:
    data: Tensor  # fp8 values, or the bytes of GGUF blocks
    scale: Tensor | None = None
    gguf_type: int | None = None

    @property
    def shape(self) -> torch.Size:
        if self.gguf_type is None:
            return self.data.shape
        from gguf import quant_shape_from_byte_shape

        return torch.Size(quant_shape_from_byte_shape(self.data.shape, self.gguf_type))  # type: ignore[arg-type]

    def unpack(self, dtype: torch.dtype) -> Tensor:
        if self.gguf_type is not None:
            from diffusers.quantizers.gguf.utils import GGML_QUANT_SIZES, dequantize_functions

            values, size = GGML_QUANT_SIZES[self.gguf_type]
            wide = torch.float32 if dtype == torch.float32 else torch.float16  # the blocks' scales are fp16
            blocks = dequantize_functions[self.gguf_type](self.data.reshape(-1, size), values, size, wide)
            return blocks.reshape(*self.data.shape[:-1], -1).to(dtype)
        return self.data.to(dtype) if self.scale is None else self.data.to(dtype).mul_(self.scale)

    def to(self, device: torch.device) -> "QuantizedWeight":
        scale = None if self.scale is None else self.scale.to(device, torch.float32, copy=True)
        return replace(self, data=self.data.to(device, copy=True), scale=scale)


def to_fp8(weight: Tensor) -> QuantizedWeight:
    """With a scale per row."""
    scale = weight.abs().amax(1, keepdim=True).float().clamp(min=1e-12) / torch.finfo(FP8).max
    return QuantizedWeight((weight / scale).to(FP8), scale)


def _frozen(x: Tensor | None) -> nn.Parameter | None:
    return None if x is None else nn.Parameter(x, requires_grad=False)


class PackedLinear(nn.Module):
    """A LoRA cannot be merged into it, since rounding again would erase a small change. So it runs beside it."""

    def __init__(
        self, weight: QuantizedWeight, bias: Tensor | None, down: Tensor | None = None, up: Tensor | None = None
    ) -> None:
        super().__init__()
        self.gguf_type = weight.gguf_type
        self.weight, self.scale, self.bias, self.down, self.up = map(
            _frozen, (weight.data, weight.scale, bias, down, up)
        )

    @property
    def packed(self) -> QuantizedWeight:
        assert self.weight is not None
        return QuantizedWeight(self.weight, self.scale, self.gguf_type)

    def multiply(self, x: Tensor) -> Tensor:
        return F.linear(x, self.packed.unpack(x.dtype), self.bias)

    def forward(self, x: Tensor) -> Tensor:
        out = self.multiply(x)
        if self.up is not None and self.down is not None:
            out.view(-1, out.shape[-1]).addmm_(F.linear(x, self.down).flatten(0, -2), self.up.T)
        return out
