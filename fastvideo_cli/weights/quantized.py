"""Quantized arithmetic, for `--linear-precision int8|fp8`. It saves time as well as memory.

`QuantizedLinear` quantizes its input too, and multiplies in 8 bits. For layers that only store their weight
quantized, see `packed.py`.
"""

import torch
from torch import Tensor, nn

from fastvideo_cli.messages import InputError
from fastvideo_cli.parallel import devices
from fastvideo_cli.weights.packed import PackedLinear, QuantizedWeight
from fastvideo_cli.weights.products import (
    ALIGNMENT,
    CAPABILITIES,
    FP8,
    largest_int8_weight,
    quantize_rows,
    scaled_product,
    scales_inside_fp8_product,
)


class QuantizedLinear(PackedLinear):
    """The weight has a scale per output channel, and the input gets one per token, so no scale depends on which
    tokens a rank holds."""

    def __init__(self, weight: QuantizedWeight, bias: Tensor | None, down: Tensor | None, up: Tensor | None) -> None:
        super().__init__(weight, bias, down, up)
        self.scales_inside = scales_inside_fp8_product(weight.data.device)

    def multiply(self, x: Tensor) -> Tensor:
        assert self.weight is not None and self.scale is not None
        tokens, token_scale = quantize_rows(x.flatten(0, -2).contiguous(), self.weight.dtype)
        out = scaled_product(tokens, token_scale, self.weight, self.scale, self.bias, x.dtype, self.scales_inside)
        return out.unflatten(0, x.shape[:-1])


def check_linear_precision(precision: str, device: str) -> None:
    """Refuse a GPU that is too old to multiply in `precision`."""
    actual = devices.capability(device)
    needed = CAPABILITIES.get(precision)
    if actual and needed and actual < needed:
        alternative = "int8" if actual >= CAPABILITIES["int8"] else "exact"
        raise InputError(
            f"--linear-precision {precision} needs a GPU of compute capability {needed[0]}.{needed[1]} or later, and "
            f"this one has {actual[0]}.{actual[1]}. Use --linear-precision {alternative}."
        )


def quantize_linear(layer: nn.Linear | PackedLinear, dtype: torch.dtype) -> nn.Module:
    """A layer whose sizes are not multiples of `ALIGNMENT` is returned as it is."""
    if isinstance(layer, PackedLinear):
        stored = layer.packed
        down, up = layer.down, layer.up
    else:
        stored = QuantizedWeight(layer.weight)
        down = up = None
    if any(size % ALIGNMENT != 0 for size in stored.shape):
        return layer
    return QuantizedLinear(_quantize_per_channel(stored, dtype), layer.bias, down, up)


def _quantize_per_channel(stored: QuantizedWeight, dtype: torch.dtype) -> QuantizedWeight:
    device = stored.data.device
    if stored.data.dtype == dtype == FP8:  # an fp8 file's values are not rounded again
        scale = torch.ones((), device=device) if stored.scale is None else stored.scale
        return QuantizedWeight(stored.data, scale.expand(len(stored.data), 1).contiguous())
    largest = largest_int8_weight(device) if dtype == torch.int8 else None
    data, scale = quantize_rows(stored.unpack(torch.float32), dtype, largest)
    return QuantizedWeight(data, scale)
