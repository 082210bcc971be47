"""`--window auto`: during the run, each head takes the cheapest window whose error is within a budget."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from fastvideo_cli.attention.position import Clock
from fastvideo_cli.attention.schedule import Schedule
from fastvideo_cli.attention.window_errors import Queries, candidates, estimator_for
from fastvideo_cli.parallel.exchange import all_gather
from fastvideo_cli.parallel.mesh import Mesh

SAMPLED_QUERIES = 256


@dataclass
class WindowChooser:
    """Writes its choices into the schedule. Both guidance branches use those of the conditional one.

    Kernels are planned on the host, so a layer that used its own picks would wait for them. Windows are therefore
    measured a step ahead, and all layers' picks are read together at that step's end. Only where the expert has no
    such step behind it does each layer choose at once.
    """

    schedule: Schedule
    clock: Clock
    mesh: Mesh
    seed: int
    queries: list[Queries] = field(default_factory=list)  # this step's, by layer
    unread: dict[tuple[int, int], Tensor] = field(default_factory=dict)  # picks on the device, by step and layer

    def is_due(self) -> bool:
        """Whether this step measures windows."""
        return self._chooses_at_once() or self.schedule.renews(self.clock.step + 1)

    def begin_step(self) -> None:
        """Puts all layers' indices on the device, so that no block has to."""
        self.schedule.expert_starts.add(self.clock.expert_since)
        if self.is_due():
            first_use = self.clock.step if self._chooses_at_once() else self.clock.step + 1
            samples = [self._sample(first_use, layer) for layer in range(self.schedule.layers)]
            self.queries = estimator_for(self.schedule.tiling, self.mesh).locate(torch.stack(samples))

    def choose(self, layer: int, qkv: tuple[Tensor, ...], text: int) -> None:
        self.unread[self.clock.step, layer] = self._pick(layer, qkv, text)
        if self._chooses_at_once():
            self.read_picks()

    def read_picks(self) -> None:
        """This waits for the device, if there are any."""
        if not self.unread:
            return
        halves, windows = self.mesh.cfg, candidates(self.schedule.tiling)
        own = torch.stack(list(self.unread.values()))
        conditional = all_gather(own[None], 0, [1] * halves.size, halves.process_group)[0]
        for step_and_layer, picks in zip(self.unread, conditional.tolist()):
            self.schedule.chosen[step_and_layer] = tuple(windows[pick] for pick in picks)
        self.unread.clear()

    def _chooses_at_once(self) -> bool:
        step = self.clock.step
        measured_ahead = step > self.clock.expert_since and (step - 1, 0) in self.schedule.chosen
        return self.schedule.renews(step) and not measured_ahead

    def _pick(self, layer: int, qkv: tuple[Tensor, ...], text: int) -> Tensor:
        """Each head's window, as its number among the candidates."""
        q, k, v = (x[-1] for x in qkv)  # of a batch of two, the conditional sample is the last
        if self.mesh.cfg.rank:  # the unconditional half has no say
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
