"""What each GPU backend needs: its package, a kind of device, a dtype, a head size."""

import torch

from . import flash, sage, st_attn
from .optional import Unusable, optional_module
from .triton_backend.configs import HEAD_DIMS

HALF_DTYPES = (torch.bfloat16, torch.float16)


def capability(device: torch.device) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device)


def check_limits(backend: str, device: torch.device, dtype: torch.dtype, head_dim: int, precision: str) -> None:
    """Raise Unusable with the first limit that is not met."""
    if backend == "triton":
        _check_triton(device, dtype, head_dim, precision)
    elif backend == "sage":
        _check_sage(device, dtype, head_dim, precision)
    elif backend == "flash":
        _check_flash(device, dtype, head_dim, precision)
    else:
        _check_st_attn(device, dtype, head_dim, precision)


def _check_sage(device: torch.device, dtype: torch.dtype, head_dim: int, precision: str) -> None:
    sage.kernel()
    _gpu(device, dtype)
    _need(precision == "int8", f"the attention precision int8, not {precision}")
    _need(head_dim in sage.HEAD_DIMS, f"a head size of 64 or 128, not {head_dim}")


def _check_flash(device: torch.device, dtype: torch.dtype, head_dim: int, precision: str) -> None:
    _need_exact(precision)
    flash.require()
    generation = _gpu(device, dtype)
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
        _need(precision != "fp8" or generation >= (8, 9), "compute capability 8.9 or later for fp8")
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
