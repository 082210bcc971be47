"""Ways to change a stock module from outside, on the instance."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastvideo_cli.attention.path import AttentionPath

Call = dict[str, Any]  # a call's arguments, by name
Proceed = Callable[[Call], Any]


def _signature(module: nn.Module) -> inspect.Signature:
    return inspect.signature(type(module).forward.__get__(module))


def before(module: nn.Module, change: Callable[[Call], None]) -> None:
    """Let `change` edit the arguments of each call."""
    signature = _signature(module)

    def hook(_: nn.Module, args: tuple, kwargs: Call) -> tuple[tuple, Call]:
        bound = signature.bind(*args, **kwargs)
        change(bound.arguments)
        return bound.args, bound.kwargs

    module.register_forward_pre_hook(torch.compiler.disable(hook), with_kwargs=True)


def after(module: nn.Module, change: Callable[[Any], Any]) -> None:
    module.register_forward_hook(torch.compiler.disable(lambda _module, _args, output: change(output)))


def around(module: nn.Module, wrapper: Callable[[Proceed, Call], Any]) -> None:
    """Let `wrapper` make each call, or answer in its place. A later wrapper is outside an earlier one.

    It wraps the call and not `forward`. Offloading rewrites `forward` as it goes, dropping any wrapper there,
    and a call that is answered here neither loads nor gathers weights.
    """
    signature, inner = _signature(module), module._call_impl

    def proceed(call: Call) -> Any:
        bound = inspect.BoundArguments(signature, call)  # type: ignore[arg-type]
        return inner(*bound.args, **bound.kwargs)

    module._call_impl = lambda *args, **kwargs: wrapper(proceed, signature.bind(*args, **kwargs).arguments)  # type: ignore[method-assign]


def shard_rope(rope: nn.Module, path: AttentionPath, dim: int) -> None:
    after(rope, lambda tables: tuple(path.tokens.shard(table, dim) for table in tables))


def shard_timesteps(transformer: nn.Module, path: AttentionPath) -> None:
    """With a first image, some models give each token its own timestep."""

    def shard(call: Call) -> None:
        timestep: Tensor = call["timestep"]
        if timestep.ndim == 2 and timestep.shape[1] > 1:
            call["timestep"] = path.tokens.shard(timestep)

    before(transformer, shard)
