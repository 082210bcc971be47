"""`--compile`: Inductor fuses the token-wise work of each kind of block, once for all layers, steps and prompts.

Attention is one opaque operator in the graph. So a block is a single graph, which knows nothing of its layer, its
windows or its ranks.
"""

from collections.abc import Callable
from contextvars import ContextVar
from math import e, log2, pi, sqrt
from typing import Any

import torch
from torch import Tensor, nn

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.denoise.hooks import Call, before
from fastvideo_cli.models.family import Family

# Without it, Inductor chooses its reductions by timing, and the bits would differ between runs.
INDUCTOR_OPTIONS: dict[str, Any] = {"deterministic": True}
GELU_EXPONENT = -2 * sqrt(2 / pi) * log2(e)

_running: ContextVar[tuple[AttentionPath, nn.Module]] = ContextVar("the path and attention module of the block")


@torch.library.custom_op("fastvideo::attention", mutates_args=())
def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    path, attn = _running.get()
    return path(attn, q, k, v)


@torch.library.custom_op("fastvideo::sum_state", mutates_args=())
def _sum_state(state: Tensor) -> Tensor:
    path, attn = _running.get()
    return path.sum_state(attn, state).clone(memory_format=torch.contiguous_format)


_attention.register_fake(lambda q, k, v: q.new_empty(q.shape))
_sum_state.register_fake(lambda state: state.new_empty(state.shape))


class _OpaquePath:
    """What a compiled block's processor calls in place of the attention path."""

    def __call__(self, _attn: nn.Module, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _attention(q, k, v)

    def sum_state(self, _attn: nn.Module, state: Tensor) -> Tensor:
        return _sum_state(state)


def compile_blocks(transformer: nn.Module, family: Family, path: AttentionPath) -> None:
    """Blocks of one class share their graph. Hooks stay outside, since only `forward` is compiled."""
    processor = family.processor(_OpaquePath())  # type: ignore[arg-type]
    for block in family.blocks(transformer):
        attn = getattr(block, family.self_attention)
        attn.set_processor(processor)
        _use_cheap_gelu(block)
        block.forward = _on_path(torch.compile(block.forward, options=INDUCTOR_OPTIONS), path, attn)
        if family.joint_attention:
            before(block, _uniform_inputs)


def _use_cheap_gelu(block: nn.Module) -> None:
    from diffusers.models.activations import GELU

    for module in block.modules():
        if isinstance(module, GELU) and module.approximate == "tanh":
            module.gelu = _tanh_gelu
        elif isinstance(module, nn.GELU) and module.approximate == "tanh":
            module.forward = _tanh_gelu  # type: ignore[assignment]


def _tanh_gelu(x: Tensor) -> Tensor:
    """The same function by (1 + tanh u) / 2 = 1 / (1 + exp(-2u)). tanh itself takes longer than the memory traffic."""
    wide = x.float()
    exponent = wide * (1 + 0.044715 * wide * wide) * GELU_EXPONENT
    return (wide * (1 + exponent.exp2()).reciprocal()).to(x.dtype)


def _on_path(forward: Callable[..., Any], path: AttentionPath, attn: nn.Module) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        token = _running.set((path, attn))
        try:
            return forward(*args, **kwargs)
        finally:
            _running.reset(token)

    return run


def _uniform_inputs(call: Call) -> None:
    """Video and text come as slices of longer tensors, whose strides change with the layer and the prompt."""
    for name in ("hidden_states", "encoder_hidden_states"):
        x = call[name]
        call[name] = x.flatten().view(x.shape).detach()
    torch._dynamo.maybe_mark_dynamic(call["encoder_hidden_states"], 1)
