"""Cross-attention's keys and values, which depend only on the prompt."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fastvideo_cli.attention.position import Clock
from fastvideo_cli.models.family import Family


class Precomputed(nn.Module):
    """A layer whose output is set before its block runs, so that a compiled block needs no branch."""

    output: Tensor | None = None

    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, _: Tensor) -> Tensor | None:
        return self.output


class CrossAttentionCache:
    """Cross-attention's keys and values, computed once per video, guidance branch and expert."""

    def __init__(self, family: Family, clock: Clock) -> None:
        self.family, self.clock = family, clock
        self.enabled = False
        self.kept: dict[tuple[int, int], tuple[nn.Module, dict[str, Tensor]]] = {}

    def attach(self, transformer: nn.Module) -> None:
        for layer, block in enumerate(self.family.blocks(transformer)):
            if names := list(self.family.text_projections(block, torch.empty(0, 0))):
                for name in names:
                    setattr(block.attn2, name, Precomputed(getattr(block.attn2, name)))
                self._wrap(layer, block)

    def _wrap(self, layer: int, block: Any) -> None:
        # Inside `forward` the weights are whole and on the device, however they are sharded or offloaded.
        inner, signature = block.forward, inspect.signature(type(block).forward)

        def forward(*args: Any, **kwargs: Any) -> Any:
            owner, outputs = self.kept.get((layer, self.clock.branch), (None, {}))
            if owner is not block:
                text = signature.bind(block, *args, **kwargs).arguments["encoder_hidden_states"]
                inputs = self.family.text_projections(block, text)
                outputs = {name: getattr(block.attn2, name).layer(x) for name, x in inputs.items()}
                if self.enabled:
                    self.kept[layer, self.clock.branch] = block, outputs
            for name, output in outputs.items():
                getattr(block.attn2, name).output = output
            result = inner(*args, **kwargs)
            for name in outputs:
                getattr(block.attn2, name).output = None
            return result

        block.forward = forward

    def begin_video(self, text_length: int, dtype: torch.dtype, free_memory: int) -> None:
        """Keys are kept only if they take a small share of the memory that is free."""
        size = 2 * 2 * self.family.layers * text_length * self.family.heads * self.family.head_dim * dtype.itemsize
        self.enabled = size < free_memory / 16
        self.kept.clear()
