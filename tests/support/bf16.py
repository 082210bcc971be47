"""Without bf16 instructions, torch's own bf16 convolution takes minutes for Step-Video's smallest decoder."""

from unittest.mock import patch

import torch


def _summed_in_fp32(x, weight, bias=None, *args, **kwargs):
    assert x.dtype == weight.dtype and (bias is None or bias.dtype == x.dtype)
    if x.dtype != torch.bfloat16:
        return torch.conv3d(x, weight, bias, *args, **kwargs)
    fp32_bias = None if bias is None else bias.float()
    summed = torch.conv3d(x.float(), weight.float(), fp32_bias, *args, **kwargs)
    return summed.bfloat16()


def quick_bf16_convolutions():
    """Within it, they sum in fp32 and round once, as bf16 hardware does."""
    return patch("torch.nn.functional.conv3d", _summed_in_fp32)
