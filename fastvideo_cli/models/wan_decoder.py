"""Exact savings in the VAE."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}  # by the number of axes
SMALLEST_NORM = 1e-12  # that of `F.normalize`, which Wan's norm calls


def speed_up_vae(vae: nn.Module) -> None:
    if type(vae).__name__ == "AutoencoderKLWan":
        _keep_channels_last(vae.get_submodule("decoder"))
    if torch.backends.mkldnn.is_available():
        _use_onednn(vae)


def _keep_channels_last(decoder: nn.Module) -> None:
    """Convolutions compute with the channels innermost. Wan's decoder transposes around each of them, copies its input
    twice to pad it, and normalises in six passes; together that takes as long as the convolutions."""
    from diffusers.models.autoencoders.autoencoder_kl_wan import WanCausalConv3d, WanRMS_norm, WanUpsample

    forwards: dict[type, Any] = {WanCausalConv3d: _causal_convolution, WanRMS_norm: _rms_norm, WanUpsample: _upsample}
    for module in decoder.modules():
        if isinstance(module, nn.Conv2d | nn.Conv3d):
            module.to(memory_format=CHANNELS_LAST[module.weight.ndim])  # type: ignore[call-overload]
        if isinstance(module, WanCausalConv3d):
            module.padding = 0, module.kernel_size[1] // 2, module.kernel_size[2] // 2
        if forward := forwards.get(type(module)):
            module.forward = partial(forward, module)


def _causal_convolution(conv: nn.Conv3d, x: Tensor, earlier: Tensor | None = None) -> Tensor:
    """`earlier` holds the frames before x, and those before the video are zero."""
    if context := conv.kernel_size[0] - 1:
        frames = [x] if earlier is None else [earlier, x]
        missing = context if earlier is None else context - earlier.shape[2]
        frames = [torch.zeros_like(x[:, :, :1]) for _ in range(missing)] + frames
        x = torch.cat([part.contiguous(memory_format=torch.channels_last_3d) for part in frames], dim=2)
    return nn.Conv3d.forward(conv, x)


def _rms_norm(norm: Any, x: Tensor) -> Tensor:
    channels = x.shape[1]
    return F.rms_norm(x.movedim(1, -1), (channels,), norm.gamma.flatten(), SMALLEST_NORM**2 / channels).movedim(-1, 1)


def _upsample(_: nn.Module, x: Tensor) -> Tensor:
    pixels = x.movedim(1, -1)[:, :, None, :, None]
    return pixels.expand(-1, -1, 2, -1, 2, -1).flatten(3, 4).flatten(1, 2).movedim(-1, 1)


def _use_onednn(vae: nn.Module) -> None:
    """On a CPU, torch judges a 3D convolution's size without its width, and gives most of a narrow VAE's to a
    fallback that is ten times slower than oneDNN."""

    def convolve(conv: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        layout = torch.contiguous_format if weight.is_contiguous() else torch.channels_last_3d
        x = x.contiguous(memory_format=layout)
        return torch.mkldnn_convolution(x, weight, bias, conv.padding, conv.stride, conv.dilation, conv.groups)

    for conv in vae.modules():
        usual = isinstance(conv, nn.Conv3d) and conv.padding_mode == "zeros" and not isinstance(conv.padding, str)
        if usual and conv.weight.is_cpu and conv.weight.dtype == torch.float32:
            conv._conv_forward = partial(convolve, conv)  # type: ignore[arg-type, assignment]
