"""`--offload block`: while one block computes, the next one's weights arrive."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor

from fastvideo_cli.denoise.host_weights import FlatWeights
from fastvideo_cli.parallel.uploads import Upload, Uploader


@dataclass
class Slot:
    """Room for one block on the device."""

    buffer: Tensor
    block: FlatWeights | None = None
    upload: Upload | None = None


class Prefetcher:
    """Two slots take turns, so the device holds two blocks however far the host runs ahead."""

    def __init__(self, device: torch.device, slot_bytes: int) -> None:
        self.device = device
        self.slot_bytes = slot_bytes
        # The upload thread writes to these buffers, and does not inherit a caller's inference mode.
        with torch.inference_mode(False):
            self.uploader = Uploader(device)
        self.slots: list[Slot] = []

    @contextmanager
    def onloaded(self, block: FlatWeights, next_block: FlatWeights) -> Iterator[None]:
        """`next_block` is a guess. If the step cache skips it, it keeps its slot until it runs."""
        if not self.slots:
            self.slots = [self._new_slot(), self._new_slot()]
        slot, spare = self.slots
        if spare.block is block:
            slot, spare = spare, slot
        self._fetch(block, slot)
        self._fetch(next_block, spare)
        assert slot.upload
        self.uploader.wait(slot.upload)
        try:
            block.point_at(block.views(slot.buffer))
            yield
        finally:
            block.offload()

    def release(self) -> None:
        """Give the slots' memory back."""
        if self.slots:
            self.uploader.synchronize()
            self.slots = []

    def _fetch(self, block: FlatWeights, slot: Slot) -> None:
        if slot.block is not block:
            slot.upload = self.uploader.start(block.buffer, slot.buffer[: len(block.buffer)])
            slot.block = block

    def _new_slot(self) -> Slot:
        with torch.inference_mode(False):
            return Slot(torch.empty(self.slot_bytes, dtype=torch.uint8, device=self.device))
