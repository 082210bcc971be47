"""Matrix products of 8-bit operands, each row of which has a scale."""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from fastvideo_cli.weights.packed import FP8

FORMATS = {"int8": torch.int8, "fp8": FP8}
ALIGNMENT = 16  # of a layer's two widths, which the GPU's 8-bit products need
FEWEST_INT8_ROWS = 32  # `_int_mm` refuses 16 or fewer on a GPU
CAPABILITIES = {"int8": (8, 0), "fp8": (8, 9)}  # the oldest GPUs that have each product
SMALLEST_SCALE = 1e-12


def quantize_rows(x: Tensor, dtype: torch.dtype, largest: float | None = None) -> tuple[Tensor, Tensor]:
    """`x` as 8-bit values up to `largest`, and an fp32 scale for each row."""
    largest = largest or (torch.finfo(dtype).max if dtype.is_floating_point else torch.iinfo(dtype).max)
    peak = torch.linalg.vector_norm(x, torch.inf, -1, keepdim=True)
    scale = peak.float().clamp(min=SMALLEST_SCALE) / largest
    scaled = x * scale.reciprocal()
    return (scaled if dtype.is_floating_point else scaled.round_()).to(dtype), scale


def scaled_product(
    x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None, dtype: torch.dtype
) -> Tensor:
    """`(x * x_scale) @ (weight * weight_scale).T + bias`, for x `[M, K]` and weight `[N, K]`."""
    assert x.is_contiguous() and weight.is_contiguous()  # a GPU needs this layout, and a CPU would not notice
    if x.dtype == FP8:
        return _fp8_product(x, x_scale, weight, weight_scale, bias).to(dtype)
    out = (int8_sums(x, weight) * x_scale).mul_(weight_scale.T)
    return (out if bias is None else out.add_(bias)).to(dtype)


def _fp8_product(x: Tensor, x_scale: Tensor, weight: Tensor, weight_scale: Tensor, bias: Tensor | None) -> Tensor:
    """With a scale per row, a GPU gives only bf16. That and its fast sum each add under a tenth of fp8's own error."""
    bias = None if bias is None else bias.bfloat16()
    if x.is_cpu:  # Torch imitates the product there too, but more slowly, and in 2.11 only with one scale.
        out = (x.float() @ weight.float().T) * x_scale * weight_scale.T
        return (out if bias is None else out + bias).bfloat16()
    return torch._scaled_mm(x, weight.T, x_scale, weight_scale.T, bias, out_dtype=torch.bfloat16, use_fast_accum=True)


@torch.library.custom_op("fastvideo::int8_sums", mutates_args=())
def int8_sums(x: Tensor, weight: Tensor) -> Tensor:
    rows = len(x)
    if rows < FEWEST_INT8_ROWS:
        return torch._int_mm(F.pad(x, (0, 0, 0, FEWEST_INT8_ROWS - rows)), weight.T)[:rows].clone()
    return torch._int_mm(x, weight.T)


@int8_sums.register_kernel("cpu")
def _onednn_sums(x: Tensor, weight: Tensor) -> Tensor:
    """oneDNN wants unsigned activations and its own weight layout. Packing for each call costs about 1% of a
    product, and leaves one plain copy of the weight for offloading and sharding."""
    channels = len(weight)
    unsigned = x.view(torch.uint8) ^ 128
    packed = torch.ops.onednn.qlinear_prepack(weight, list(x.shape))
    scales, zero_points = torch.ones(channels), torch.zeros(channels, dtype=torch.long)
    return torch.ops.onednn.qlinear_pointwise(
        unsigned, 1.0, 128, packed, scales, zero_points, None, 1.0, 0, torch.float32, "none", [], ""
    )


@int8_sums.register_fake
def _sums_shape(x: Tensor, weight: Tensor) -> Tensor:
    return x.new_empty(x.shape[0], weight.shape[0], dtype=torch.float32 if x.is_cpu else torch.int32)


@cache
def largest_int8_weight(device: torch.device) -> int:
    """A CPU without VNNI adds pairs of products in 16 bits, which overflow unless weights keep to 7."""
    if device.type == "meta":
        return 127
    extreme = torch.full((ALIGNMENT, 64), 127, dtype=torch.int8, device=device)
    return 127 if int8_sums(extreme, extreme)[0, 0] == 64 * 127 * 127 else 63
