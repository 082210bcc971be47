"""A whole transformer in one file: safetensors, scaled fp8 too, or GGUF."""

import re
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from fastvideo_cli.messages import InputError
from fastvideo_cli.weights.files import Weights, check_tensor_file
from fastvideo_cli.weights.names import Names
from fastvideo_cli.weights.packed import QuantizedWeight

Stored = dict[str, Tensor | QuantizedWeight]


def _read_safetensors(path: Path) -> Stored:
    tensors = load_file(path)
    stored: Stored = {}
    for name, x in tensors.items():
        module = name.removesuffix(".weight")
        scale = tensors.get(f"{module}.scale_weight", tensors.get(f"{module}.weight_scale"))
        if name.endswith(".weight") and not x.is_floating_point():
            raise InputError(f"In {path}, {name} is {x.dtype}. Of quantised safetensors files, only fp8 ones are read.")
        if scale is not None and scale.numel() not in (1, len(x)):
            raise InputError(f"In {path}, {name} has scales per block. Only a scale per tensor or per row is read.")
        packed = name.endswith(".weight") and (x.itemsize == 1 or scale is not None)
        stored[name] = (
            QuantizedWeight(x, None if scale is None else scale.reshape(-1, *[1] * (x.ndim - 1))) if packed else x
        )
    return stored


def _gguf_reader(path: Path) -> Callable[[], Stored]:
    from diffusers.quantizers.gguf.utils import SUPPORTED_GGUF_QUANT_TYPES
    from gguf import GGMLQuantizationType as Type
    from gguf import GGUFReader

    plain = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
    try:
        table = [(t.name, t.tensor_type, t.data_offset, t.n_bytes, t.data.shape[:-1]) for t in GGUFReader(path).tensors]
    except (ValueError, IndexError, KeyError, OSError) as error:
        raise InputError(f"The GGUF file {path} is cut short or damaged; fetch it again. ({error})") from None
    if unknown := {kind.name for _, kind, *_ in table if kind not in plain and kind not in SUPPORTED_GGUF_QUANT_TYPES}:
        raise InputError(
            f"{path} uses the GGUF type {min(unknown)}, which diffusers cannot unpack. Try Q8_0 or a K type."
        )

    def read() -> Stored:
        file, stored = np.memmap(path, mode="c"), Stored()
        for name, kind, offset, size, rows in table:
            data = torch.from_numpy(file[offset : offset + size]).view(*rows, -1)
            stored[name] = data.view(plain[kind]) if kind in plain else QuantizedWeight(data, gguf_type=kind)
        return stored

    return read


def _renamed(stored: Stored, names: Names) -> Stored:
    renamed: Stored = {}
    for name, value in stored.items():
        if isinstance(value, Tensor):
            for own, x in names.place(name, value).items():
                # GGUF holds at most four axes, and drops leading ones.
                reshaped = x.squeeze().shape == tuple(n for n in names.shapes[own] if n != 1) or x.ndim == 2 < len(
                    names.shapes[own]
                )
                renamed[own] = (
                    x.reshape(names.shapes[own]) if reshaped and x.numel() == names.shapes[own].numel() else x
                )
            continue
        scales = names.place(name, value.scale) if value.scale is not None and len(value.scale) > 1 else {}
        for own, data in names.place(name, value.data).items():
            renamed[own] = replace(value, data=data, scale=scales.get(own, value.scale))
    return renamed


def file_weights(path: Path, names: Names) -> Weights:
    if path.suffix.lower() == ".gguf":
        read = _gguf_reader(path)
    else:
        check_tensor_file(path)
        read = partial(_read_safetensors, path)
    # Blocks that the config does not have would be dropped without a word.
    for name, value in read().items():
        in_block = re.search(r"blocks\.[0-9]+\..*\.weight$", name) and not re.search("vae|norm_added_q", name)
        if in_block and not names.place(name, value.data if isinstance(value, QuantizedWeight) else value):
            raise InputError(f"{path} holds {name}, which the model of --model-path lacks. They are different models.")
    return Weights(str(path), lambda: _renamed(read(), names))
