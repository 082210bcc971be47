"""The exact ring exchange, `--kv-exchange fresh`: each step waits for the other ring ranks' keys of that step."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from fastvideo_cli.attention.position import Position
from fastvideo_cli.attention.ring import KVChunk, LocalKV
from fastvideo_cli.attention.schedule import Schedule
from fastvideo_cli.attention.strategy import of_heads
from fastvideo_cli.parallel.heads import Heads, Work
from fastvideo_cli.parallel.linear import start_others
from fastvideo_cli.parallel.mesh import Group


@dataclass
class SyncKV:
    schedule: Schedule

    def work(self, position: Position) -> Work:
        """What the heads are assigned to Ulysses ranks by."""
        return self.schedule.work(position.step, position.layer)

    def remote_kv(self, position: Position, heads: Heads, local: LocalKV) -> Iterable[KVChunk]:
        windows = self.schedule.windows(position.step, position.layer)
        return local.exchange(of_heads(windows, heads))

    def remote_states(self, position: Position, state: Tensor, ring: Group) -> Tensor:
        """The other ring ranks' states of linear attention, stacked."""
        handle = start_others(state, ring)
        return handle()

    def wait(self) -> None:
        """Nothing stays in flight after its layer."""
