"""`--window auto`: during the run, each head takes the cheapest window whose error is within a budget."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastvideo_cli.attention.clock import Clock
from fastvideo_cli.attention.schedule import Schedule, count_dense_steps
from fastvideo_cli.attention.window_errors import Queries, candidates, estimator_for
from fastvideo_cli.parallel.exchange import all_gather
from fastvideo_cli.parallel.mesh import Mesh

SAMPLED_QUERIES = 256
INTERVAL = 3  # steps between choices


@dataclass
class WindowChooser:
    """Writes its choices into the schedule. Both guidance branches use those of the conditional one."""

    schedule: Schedule
    clock: Clock
    mesh: Mesh
    seed: int
    queries: list[Queries] = field(default_factory=list)  # this step's, by layer

    def is_due(self) -> bool:
        settings, step = self.schedule.settings, self.clock.step
        since = step - count_dense_steps(settings.dense_steps, self.schedule.steps)
        due = since % INTERVAL == 0 or step == self.clock.expert_since
        return bool(settings.max_attention_error) and since >= 0 and due

    def begin_step(self) -> None:
        """Puts all layers' indices on the device, so that no block has to."""
        if self.is_due():
            samples = [self._sample(self.clock.step, layer) for layer in range(self.schedule.layers)]
            self.queries = estimator_for(self.schedule.tiling, self.mesh).locate(torch.stack(samples))

    def choose(self, layer: int, qkv: tuple[Tensor, ...], text: int) -> None:
        halves, windows = self.mesh.guidance, candidates(self.schedule.tiling)
        picks = all_gather(self._pick(layer, qkv, text)[None], 0, [1] * halves.size, halves.group)[0]
        self.schedule.chosen[self.clock.step, layer] = tuple(windows[pick] for pick in picks.tolist())

    def _pick(self, layer: int, qkv: tuple[Tensor, ...], text: int) -> Tensor:
        """Each head's window, as its number among the candidates."""
        q, k, v = (x[-1] for x in qkv)  # of a batch of two, the conditional sample is the last
        if self.mesh.guidance.rank:  # the unconditional half has no say
            return q.new_zeros(self.schedule.heads, dtype=torch.long)
        errors = estimator_for(self.schedule.tiling, self.mesh).errors(q, k, v, text, self.queries[layer])
        within = errors <= (self.schedule.settings.max_attention_error or 0)
        within[-1].fill_(True)  # dense, even where the errors are NaN
        return within.byte().argmax(0)

    def _sample(self, step: int, layer: int) -> Tensor:
        """One token from each equal stretch of the video, by the seed alone."""
        tokens, number = self.schedule.tiling.tokens, step * self.schedule.layers + layer
        generator = torch.Generator("cpu").manual_seed((self.seed + 1 + number) % 2**63)
        count = min(SAMPLED_QUERIES, tokens)
        edges = torch.arange(count + 1, device="cpu") * tokens // count
        return edges[:-1] + (torch.rand(count, generator=generator, device="cpu") * edges.diff()).long()
