"""`--linear-precision int8|fp8`: linear layers that multiply in 8 bits."""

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
)


class QuantizedLinear(PackedLinear):
    """The weight has a scale per output channel, and the input gets one per token, so no scale depends on which
    tokens a rank holds."""

    def multiply(self, x: Tensor) -> Tensor:
        assert self.weight is not None and self.scale is not None
        tokens, token_scale = quantize_rows(x.flatten(0, -2).contiguous(), self.weight.dtype)
        out = scaled_product(tokens, token_scale, self.weight, self.scale, self.bias, x.dtype)
        return out.unflatten(0, x.shape[:-1])


def check_products(precision: str, device: str) -> None:
    has, needs = devices.capability(device), CAPABILITIES.get(precision)
    if has and needs and has < needs:
        other = "int8" if has >= CAPABILITIES["int8"] else "exact"
        raise InputError(
            f"--linear-precision {precision} needs a GPU of compute capability {needs[0]}.{needs[1]} or later, and "
            f"this one has {has[0]}.{has[1]}. Use --linear-precision {other}."
        )


def quantize_linear(layer: nn.Linear | PackedLinear, dtype: torch.dtype) -> nn.Module:
    """A layer whose widths the products do not take stays as it is."""
    if isinstance(layer, PackedLinear):
        stored, adapter = layer.packed, (layer.down, layer.up)
    else:
        stored, adapter = QuantizedWeight(layer.weight), (None, None)
    if any(width % ALIGNMENT for width in stored.shape):
        return layer
    return QuantizedLinear(_per_channel(stored, dtype), layer.bias, *adapter)


def _per_channel(stored: QuantizedWeight, dtype: torch.dtype) -> QuantizedWeight:
    device = stored.data.device
    if stored.data.dtype == dtype == FP8:  # an fp8 file's values are not rounded again
        scale = torch.ones((), device=device) if stored.scale is None else stored.scale
        return QuantizedWeight(stored.data, scale.expand(len(stored.data), 1).contiguous())
    largest = largest_int8_weight(device) if dtype == torch.int8 else None
    return QuantizedWeight(*quantize_rows(stored.unpack(torch.float32), dtype, largest))
