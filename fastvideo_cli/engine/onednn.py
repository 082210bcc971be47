"""Fast 3D convolutions for a VAE on a CPU.

Torch judges a 3D convolution's size without its width, and gives most of a narrow VAE's to a fallback that is ten
times slower than oneDNN.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode


def onednn_convolutions(device: torch.device) -> AbstractContextManager[object]:
    applies = device.type == "cpu" and torch.backends.mkldnn.is_available()
    return _OneDNNConvolutions() if applies else nullcontext()


class _OneDNNConvolutions(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., object], types: object, args: tuple = (), kwargs: dict | None = None
    ) -> object:
        if function is torch.conv3d:
            function = _conv3d
        return function(*args, **kwargs or {})


def _conv3d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1, 1, 1),
    padding: Sequence[int] | str = (0, 0, 0),
    dilation: Sequence[int] = (1, 1, 1),
    groups: int = 1,
) -> Tensor:
    if isinstance(padding, str) or weight.dtype != torch.float32:
        return torch.conv3d(x, weight, bias, stride, padding, dilation, groups)
    layout = torch.contiguous_format if weight.is_contiguous() else torch.channels_last_3d
    return torch.mkldnn_convolution(x.contiguous(memory_format=layout), weight, bias, padding, stride, dilation, groups)
