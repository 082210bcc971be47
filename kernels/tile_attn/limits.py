"""What each GPU backend needs: its package, a kind of device, a dtype, a head size."""

from typing import NamedTuple

import torch

from . import flash, sage, st_attn
from .optional import Unusable, optional_module
from .precision import PRECISIONS
from .triton_backend.configs import HEAD_DIMS

HALF_DTYPES = (torch.bfloat16, torch.float16)


class Use(NamedTuple):
    """All that decides whether a backend can run."""

    device: torch.device
    dtype: torch.dtype
    head_dim: int
    precision: str = "exact"


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def unmet_limit(name: str, use: Use) -> Unusable | None:
    """The first limit of that backend that is not met."""
    checks = {"triton": _check_triton, "sage": _check_sage, "flash": _check_flash, "st-attn": _check_st_attn}
    try:
        checks[name](use.device, use.dtype, use.head_dim, use.precision)
    except Unusable as obstacle:
        return obstacle
    return None


def refusal(name: str, obstacle: Unusable) -> ValueError:
    return ValueError(f"The attention backend {name} cannot run: {obstacle}. Use auto to get one that can.")


def _check_sage(device: torch.device, dtype: torch.dtype, head_dim: int, precision: str) -> None:
    sage.kernel()
    _gpu(device, dtype)
    _need(precision == "int8", f"the attention precision int8, not {precision}")
    _need(head_dim in sage.HEAD_DIMS, f"a head size of 64 or 128, not {head_dim}")


def _check_flash(device: torch.device, dtype: torch.dtype, head_dim: int, precision: str) -> None:
    _need_exact(precision)
    generation = _gpu(device, dtype)  # first, since importing flash-attn 4 takes seconds
    flash.require()
    flash.kernel(generation)
    _need(head_dim % 8 == 0 and head_dim <= 256, f"a head size that is a multiple of 8 up to 256, not {head_dim}")


def _check_st_attn(device: torch.device, dtype: torch.dtype, head_dim: int, precision: str) -> None:
    _need_exact(precision)
    st_attn.kernel()
    generation = _gpu(device, dtype)
    _need(generation == (9, 0), "a Hopper GPU (H100, H200)")
    _need(dtype == torch.bfloat16, f"bf16, not {dtype}")
    _need(head_dim == 128, f"a head size of 128, not {head_dim}")


def _check_triton(device: torch.device, dtype: torch.dtype, head_dim: int, precision: str) -> None:
    if not optional_module("triton"):
        raise Unusable("Triton is not installed")
    launch = optional_module(f"{__package__}.triton_backend.launch")
    if launch and launch.interpreted():
        _need(device.type == "cpu", "CPU tensors while TRITON_INTERPRET is set")
        _need(dtype in (torch.float32, torch.float16), f"fp32 or fp16 in Triton's interpreter, not {dtype}")
    else:
        generation = _gpu(device, dtype)
        if "fp8" in PRECISIONS[precision]:
            _need(generation >= (8, 9), f"compute capability 8.9 or later for {precision}")
    _need(head_dim in HEAD_DIMS, f"a head size of 64 or 128, not {head_dim}")


def _gpu(device: torch.device, dtype: torch.dtype) -> tuple[int, int]:
    """Check what every GPU backend needs, and return the compute capability."""
    _need(device.type == "cuda" and not torch.version.hip, f"an NVIDIA GPU, and the device is {device}")
    generation = capability(device)
    _need(generation >= (8, 0), "a GPU of compute capability 8.0 or later")
    _need(dtype in HALF_DTYPES, f"bf16 or fp16, not {dtype}")
    return generation


def _need_exact(precision: str) -> None:
    _need(precision == "exact", f"the attention precision exact, not {precision}")


def _need(met: bool, what: str) -> None:
    if not met:
        raise Unusable(f"it needs {what}")
