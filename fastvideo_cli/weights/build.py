"""Build a transformer one block at a time, so that neither host nor device holds more than it will keep."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from fastvideo_cli.messages import InputError
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.devices import DTYPES, return_freed_host_memory
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.weights.files import Weights, component_class
from fastvideo_cli.weights.lora import LoraDelta
from fastvideo_cli.weights.packed import PackedLinear, QuantizedWeight, to_fp8
from fastvideo_cli.weights.products import FORMATS
from fastvideo_cli.weights.quantized import quantize_linear

PROJECTIONS = ("to_q", "to_k", "to_v")


@dataclass(frozen=True)
class WeightSpec:
    """What one transformer is made from."""

    config: Mapping[str, Any]
    weights: Weights
    changes: Mapping[str, list[LoraDelta]] = field(default_factory=dict)


def empty_model(config: Mapping[str, Any]) -> Any:
    """Parameters on the meta device; buffers, which a checkpoint may not hold, on the CPU."""
    from accelerate import init_empty_weights

    with init_empty_weights(include_buffers=False):
        return (
            component_class("diffusers", config["_class_name"]).from_config(dict(config)).eval().requires_grad_(False)
        )


def check_shapes(wanted: Mapping[str, torch.Size], weights: Weights) -> None:
    stored = weights.open()
    if missing := sorted(wanted.keys() - stored.keys()):
        raise InputError(
            f"The weights in {weights.source} lack {len(missing)} tensor(s) of this model, such as {missing[0]}."
        )
    for name, shape in wanted.items():
        if stored[name].shape != shape:
            raise InputError(
                f"In {weights.source}, {name} is {list(stored[name].shape)}, but this model needs {list(shape)}."
            )


def _merged(
    stored: Tensor | QuantizedWeight, changes: list[LoraDelta], dtype: torch.dtype, device: torch.device
) -> Tensor:
    wide = torch.float32 if changes else dtype
    value = (
        stored.to(device).unpack(wide) if isinstance(stored, QuantizedWeight) else stored.to(device, wide, copy=True)
    )
    for change in changes:
        change.add_to(value)
    return value.to(dtype)


def fill(
    model: Any, names: list[str], spec: WeightSpec, dtype: torch.dtype, device: torch.device, pack: bool = False
) -> None:
    """With `pack`, linear layers that are stored packed stay so."""
    stored, precise = spec.weights.open(), set(model._keep_in_fp32_modules or ())
    for name in sorted(names):  # a layer's bias comes before its weight
        owner, _, leaf = name.rpartition(".")
        module, value, changes = model.get_submodule(owner), stored[name], spec.changes.get(name, [])
        if pack and isinstance(value, QuantizedWeight) and isinstance(module, nn.Linear):
            ups, downs = zip(*(change.factors(device, dtype) for change in changes)) if changes else ((), ())
            adapter = (torch.cat(downs), torch.cat(ups, dim=1)) if changes else ()
            model.set_submodule(owner, PackedLinear(value.to(device), module.bias, *adapter))
        else:
            value = _merged(value, changes, torch.float32 if precise & set(name.split(".")) else dtype, device)
            setattr(module, leaf, nn.Parameter(value, False) if leaf in module._parameters else value)


def fuse_projections(attn: Any) -> None:
    """One matrix product for q, k and v. diffusers' own fusing keeps the three originals beside it."""
    layers = [getattr(attn, name) for name in PROJECTIONS]
    if any(type(layer) is not nn.Linear for layer in layers):
        return
    biased = layers[0].bias is not None
    attn.to_qkv = nn.Linear(layers[0].in_features, sum(layer.out_features for layer in layers), biased, device="meta")
    for name in ("weight", "bias") if biased else ("weight",):
        setattr(attn.to_qkv, name, nn.Parameter(torch.cat([getattr(layer, name) for layer in layers]), False))
    for name in PROJECTIONS:
        delattr(attn, name)


def takes_fp8(name: str, layer: nn.Module) -> bool:
    """The layers that modulate a norm keep their precision, as in diffusers."""
    return isinstance(layer, nn.Linear) and "norm" not in name


def cast_to_fp8(block: nn.Module) -> None:
    for name in [name for name, layer in block.named_modules() if takes_fp8(name, layer)]:
        layer: Any = block.get_submodule(name)
        block.set_submodule(name, PackedLinear(to_fp8(layer.weight), layer.bias))


def quantize_products(block: nn.Module, dtype: torch.dtype) -> None:
    for name, layer in list(block.named_modules()):
        if isinstance(layer, nn.Linear | PackedLinear) and "norm" not in name:
            block.set_submodule(name, quantize_linear(layer, dtype))


def shard(module: nn.Module, mesh: Mesh) -> None:
    """Frozen tensors of several types are gathered together, as bytes."""
    from torch.distributed.fsdp import fully_shard

    fully_shard(module, mesh=mesh.weights, reshard_after_forward=True)


def build_transformer(
    spec: WeightSpec,
    family: Family,
    settings: Settings,
    mesh: Mesh,
    storage_device: torch.device,
    store: Callable[[nn.Module], object] = nn.Module.cpu,
) -> Any:
    """`storage_device` is where the weights rest: the rank's device, or the CPU, to which `store` then moves each block."""
    model, dtype = empty_model(spec.config), DTYPES[settings.dtype]
    names = list(model.state_dict())
    fill(model, [name for name in names if name.split(".")[0] not in family.block_lists], spec, dtype, storage_device)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(storage_device))
    for blocks in family.block_lists:
        for number, block in enumerate(getattr(model, blocks)):
            # Each block is prepared on the device, which is faster at it, whatever its home.
            fill(
                model,
                [name for name in names if name.startswith(f"{blocks}.{number}.")],
                spec,
                dtype,
                mesh.device,
                True,
            )
            fuse_projections(getattr(block, family.self_attention))
            if settings.linear_precision != "exact":
                quantize_products(block, FORMATS[settings.linear_precision])
            if settings.weight_dtype == "fp8":
                cast_to_fp8(block)
            if settings.shard_weights:
                shard(block, mesh)
            elif storage_device != mesh.device:
                store(block)
            return_freed_host_memory()
    if settings.shard_weights:
        shard(model, mesh)
    return model
