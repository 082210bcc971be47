"""Guidance parallel: each half of the ranks computes one branch, and they trade the results."""

from typing import Any

from torch import Tensor

from fastvideo_cli.attention.path import AttentionPath
from fastvideo_cli.denoise.hooks import Call, Proceed
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.exchange import all_gather


class CFGParallel:
    """Wraps the transformer's call. The first half has the conditional branch."""

    def __init__(self, family: Family, path: AttentionPath) -> None:
        self.axis, self.clock, self.batched = path.mesh.cfg, path.clock, family.batches_guidance
        self.guided = False
        self.unconditional: Tensor | None = None

    def begin_video(self, embeddings: dict[str, Tensor]) -> dict[str, Tensor]:
        """Under a pipeline that makes two calls, the second half gets the negative prompt as its prompt."""
        negative = {name.removeprefix("negative_"): x for name, x in embeddings.items() if name.startswith("negative_")}
        self.guided = bool(negative)
        return embeddings | negative if self.axis.rank and not self.batched else embeddings

    def __call__(self, proceed: Proceed, call: Call) -> tuple[Any]:
        if not self.guided:
            return proceed(call)
        if self.batched:  # the batch of two has the unconditional sample first
            own = slice(1, 2) if self.axis.rank == 0 else slice(0, 1)
            half = {name: x[own] if isinstance(x, Tensor) and x.shape[:1] == (2,) else x for name, x in call.items()}
            return (self._all_gather(proceed(half)[0]).flip(0),)
        if self.clock.branch:
            return (self.unconditional,)
        conditional, self.unconditional = self._all_gather(proceed(call)[0]).chunk(2)
        return (conditional,)

    def _all_gather(self, prediction: Tensor) -> Tensor:
        return all_gather(prediction, 0, [1, 1], self.axis.process_group)
