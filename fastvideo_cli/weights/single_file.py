"""A whole transformer in one file: safetensors or torch's own (plain or scaled fp8), or GGUF."""

import re
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
from torch import Tensor

from fastvideo_cli.messages import InputError
from fastvideo_cli.weights.files import StateDict, Weights, map_tensors
from fastvideo_cli.weights.fp8 import ScaledTensors, check_quantization
from fastvideo_cli.weights.names import NameConverter
from fastvideo_cli.weights.packed import QuantizedWeight

if TYPE_CHECKING:
    from gguf import GGMLQuantizationType

BLOCK = re.compile(r".*?blocks\.[0-9]+(?=\.)")


def scale_map_name(file: str) -> str:
    """Return the name of the file in which HunyuanVideo keeps this one's scales, by layer."""
    return f"{file.rpartition('.')[0]}_map.pt"


def _scale_maps(path: Path) -> list[Path]:
    beside = path.parent / scale_map_name(path.name)
    return [beside] if path.is_file() and beside.is_file() else []


def with_scale_maps(paths: Iterable[Path]) -> list[Path]:
    """Return all the files that these weights are read from."""
    return [file for path in paths for file in (path, *_scale_maps(path))]


def read_tensors(path: Path) -> ScaledTensors:
    """Map a file in safetensors' or torch's own format, with the scales in it or beside it."""
    tensors = dict(map_tensors(path))
    for scale_map in _scale_maps(path):
        for layer, scale in map_tensors(scale_map).items():
            weight = tensors.get(f"{layer}.weight")
            if weight is not None and weight.itemsize == 1:  # a dequantised copy may lie beside the map too
                tensors.setdefault(f"{layer}.weight_scale", scale)
    return ScaledTensors(tensors)


def check_file(path: Path) -> None:
    """Refuse a file whose quantisation `read_tensors` does not know."""
    check_quantization(path, read_tensors(path).stored, metadata=getattr(map_tensors(path), "metadata", {}))


def _tensor_reader(path: Path) -> Callable[[], StateDict]:
    check_file(path)
    return partial(read_tensors, path)


class _GGUFEntry(NamedTuple):
    name: str
    gguf_type: "GGMLQuantizationType"
    offset: int
    n_bytes: int
    leading_shape: tuple[int, ...]  # all axes but the last, whose size depends on the type


def _read_gguf_header(path: Path) -> list[_GGUFEntry]:
    from gguf import GGUFReader

    try:
        return [
            _GGUFEntry(tensor.name, tensor.tensor_type, tensor.data_offset, tensor.n_bytes, tensor.data.shape[:-1])
            for tensor in GGUFReader(path).tensors
        ]
    except (ValueError, IndexError, KeyError, OSError) as error:
        raise InputError(f"The GGUF file {path} is cut short or damaged; fetch it again. ({error})") from None


def _gguf_reader(path: Path) -> Callable[[], StateDict]:
    """The header is parsed once. Each call of the result maps the file anew."""
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES
    from gguf import GGMLQuantizationType as Type

    plain_dtypes = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
    supported = {*plain_dtypes, *SUPPORTED_GGUF_QUANT_TYPES}
    entries = _read_gguf_header(path)
    unsupported = {entry.gguf_type.name for entry in entries if entry.gguf_type not in supported}
    if unsupported:
        raise InputError(
            f"{path} uses the GGUF type {min(unsupported)}, which diffusers cannot unpack. Try Q8_0 or a K type."
        )

    def read() -> StateDict:
        file = np.memmap(path, mode="c")
        state_dict: dict[str, Tensor | QuantizedWeight] = {}
        for name, gguf_type, offset, n_bytes, leading_shape in entries:
            data = torch.from_numpy(file[offset : offset + n_bytes]).view(*leading_shape, -1)
            if gguf_type in plain_dtypes:
                state_dict[name] = data.view(plain_dtypes[gguf_type])
            else:
                state_dict[name] = QuantizedWeight(data, gguf_type=gguf_type)
        return state_dict

    return read


def _restore_shape(tensor: Tensor, shape: torch.Size) -> Tensor:
    """GGUF holds at most four axes, and drops leading axes of size 1. Any other mismatch is left to be reported."""
    same_when_squeezed = tensor.squeeze().shape == tuple(size for size in shape if size != 1)
    flattened = tensor.ndim == 2 and len(shape) > 2
    if (same_when_squeezed or flattened) and tensor.numel() == shape.numel():
        return tensor.reshape(shape)
    return tensor


def _convert_quantized(name: str, weight: QuantizedWeight, converter: NameConverter) -> dict[str, QuantizedWeight]:
    """Where a fused weight is split, its scales per row are split with it."""
    row_scales = {}
    if weight.scale is not None and len(weight.scale) > 1:
        row_scales = converter.convert(name, weight.scale)
    return {
        target: replace(weight, data=data, scale=row_scales.get(target, weight.scale))
        for target, data in converter.convert(name, weight.data).items()
    }


def _convert(name: str, stored: Tensor | QuantizedWeight, converter: NameConverter) -> StateDict:
    if isinstance(stored, QuantizedWeight):
        return _convert_quantized(name, stored, converter)
    converted = converter.convert(name, stored)
    return {target: _restore_shape(tensor, converter.shapes[target]) for target, tensor in converted.items()}


def _with_diffusers_names(state_dict: StateDict, converter: NameConverter) -> StateDict:
    """A tensor that fits nothing keeps its own name."""
    converted: dict[str, Tensor | QuantizedWeight] = {}
    for name, stored in state_dict.items():
        converted.update(_convert(name, stored, converter) or {name: stored})
    return converted


def _check_no_extra_blocks(path: Path, state_dict: StateDict, converter: NameConverter) -> None:
    """A whole block that the model's config does not have shows another model. A file may hold other components."""
    fits: dict[str, bool] = {}  # by block
    for name, stored in state_dict.items():
        if (block := BLOCK.match(name)) and not re.search("vae|vocoder|connector", name):
            fits[block[0]] = fits.get(block[0]) or bool(_convert(name, stored, converter))
    if extra := [block for block, has_fitting_tensor in fits.items() if not has_fitting_tensor]:
        raise InputError(f"{path} holds {extra[0]}, which the model of --model-path lacks. They are different models.")


def file_weights(path: Path, converter: NameConverter) -> Weights:
    read = _gguf_reader(path) if path.suffix.lower() == ".gguf" else _tensor_reader(path)
    _check_no_extra_blocks(path, read(), converter)
    return Weights(str(path), lambda: _with_diffusers_names(read(), converter))
