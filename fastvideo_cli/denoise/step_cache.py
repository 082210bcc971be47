"""`--cache-threshold`: while the first block's residual hardly changes, reuse what the other blocks added."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.denoise.hooks import Call, Proceed, after, around, before
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.exchange import all_sum


@dataclass
class Computed:
    """This rank's tokens at a branch's last computed step."""

    first: Tensor  # the first block's residual
    rest: Tensor  # that of all the others


class StepCache:
    """Each sample of a batch decides for itself, as it would on its own guidance half. Blocks are skipped when
    all samples agree."""

    def __init__(self, family: Family, path: AttentionPath) -> None:
        self.family, self.path = family, path
        self.computed: dict[int, Computed] = {}  # by branch
        self.skipped: dict[str, list[int]] = {}  # the steps, by the branch's name
        self.reuse: list[bool] = []  # for each sample of this call
        self._pending: list[Tensor] = []

    def attach(self, transformer: Any) -> None:
        first, *rest = self.family.blocks(transformer)
        before(first, self._before_first)
        after(first, self._after_first)
        for block in rest:
            around(block, partial(self._other_block, block is rest[-1]))

    def _before_first(self, call: Call) -> None:
        clock = self.path.clock
        if clock.branch == 0 and clock.step == clock.expert_since:
            self.computed = {}
            self.skipped = self.skipped if clock.step else {}
        self.reuse, self._pending = [], [call["hidden_states"]] if self.path.settings.cache_threshold else []

    def _after_first(self, output: Any) -> None:
        if not self._pending:
            return
        path, hidden = self.path, output[0] if self.family.joint_attention else output
        residual = hidden - self._pending[0]
        self._pending, self.reuse = [residual, hidden], [False] * len(hidden)
        last = self.computed.get(path.clock.branch)
        if last is None or path.chooser.is_due():  # measuring windows needs every layer
            return
        pair = (residual - last.first, last.first)
        sums = torch.stack([x[:, : path.tokens.size].abs().sum((1, 2), dtype=torch.float32) for x in pair])
        change, size = all_sum(sums, path.mesh.sequence.process_group)
        self.reuse = (change < path.settings.cache_threshold * size).tolist()
        for sample in (sample for sample, reuse in enumerate(self.reuse) if reuse):
            negative = (
                path.clock.branch or path.mesh.cfg.rank or sample < len(self.reuse) // 2 * self.family.batches_guidance
            )
            self.skipped.setdefault("unconditional" if negative else "conditional", []).append(path.clock.step)

    def _other_block(self, is_last: bool, proceed: Proceed, call: Call) -> Any:
        if not self.reuse:
            return proceed(call)
        joint = self.family.joint_attention
        if all(self.reuse):
            hidden, text = call["hidden_states"], call["encoder_hidden_states"]
        else:
            hidden, text = proceed(call) if joint else (proceed(call), None)
        if is_last:
            hidden = self._settle(hidden)
        return (hidden, text) if joint else hidden

    def _settle(self, hidden: Tensor) -> Tensor:
        (residual, after_first), self._pending = self._pending, []
        branch, now = self.path.clock.branch, Computed(residual, hidden - after_first)
        for sample in (sample for sample, reuse in enumerate(self.reuse) if reuse):
            last = self.computed[branch]
            now.first[sample], now.rest[sample] = last.first[sample], last.rest[sample]
            hidden[sample] = after_first[sample] + last.rest[sample]
        self.computed[branch] = now
        return hidden
