"""Keep weights on the host until they are needed. The VAE is small, and stays on the device."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import nn

from fastvideo_cli.denoise.hooks import Call, Proceed, around
from fastvideo_cli.denoise.host_weights import FlatWeights, HostWeights, weights_of
from fastvideo_cli.denoise.prefetch import Prefetcher
from fastvideo_cli.jobs.memory import USABLE, Footprint, host_weight_bytes
from fastvideo_cli.messages import notice
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.layout import local_ranks
from fastvideo_cli.parallel.mesh import Group, Mesh
from fastvideo_cli.parallel.shared_memory import SharedMemory
from fastvideo_cli.settings.schema import Settings

CPU = torch.device("cpu")
ALONE = Group()
WHAT_MOVES = {
    "none": "everything stays on the GPU",
    "model": "encoders and transformers take turns on the GPU",
    "block": "the transformer's blocks visit the GPU one at a time",
}


def choose_offload(settings: Settings, size: Footprint, free: int) -> str:
    if settings.offload != "auto":
        return settings.offload
    mode = size.offload(free)
    return "model" if mode == "block" and settings.shard_weights else mode


class Offload:
    """Where each part is stored, and which one is resident. On a CPU, nothing has anywhere to move."""

    def __init__(self, mode: str, settings: Settings, device: torch.device, world: Group = ALONE) -> None:
        self.mode = mode
        self.device = device
        self.encoder_storage_device = device if mode == "none" else CPU
        self.transformer_storage_device = device if settings.shard_weights else self.encoder_storage_device
        self.encoder_device = device
        self.reserved = 0  # bytes that look free between videos, and that denoising will take
        self.host_memory = SharedMemory(world, takes_part=self.transformer_storage_device != device)
        self.blocks: dict[nn.Module, FlatWeights] = {}
        self.resident: HostWeights | None = None
        self.prefetcher: Prefetcher | None = None

    @classmethod
    def announce(cls, settings: Settings, size: Footprint, mesh: Mesh, free: int) -> "Offload":
        """Choose, and say so. Every rank of every replica calls this, and `finish_loading` after it."""
        on_cpu = mesh.device.type == "cpu"
        host = devices.host_memory()
        mode = "none" if on_cpu and settings.offload == "auto" else choose_offload(settings, size, free)
        if on_cpu and mode != "none":
            notice(f"--offload {mode} saves no memory on a CPU.")
        elif not on_cpu and settings.offload == "auto":
            notice(
                f"Using --offload {mode}, for {size.weights / 1e9:.1f} GB of weights and {free / 1e9:.1f} GB free: "
                f"{WHAT_MOVES[mode]}."
            )
        self = cls(mode, settings, mesh.device, mesh.world)
        need = host_weight_bytes(size, settings, mode, local_ranks(settings.num_gpus), len(self.host_memory.ranks))
        if need > host:
            notice(
                f"The host has {host / 1e9:.1f} GB of memory free, and the weights need {need / 1e9:.1f} GB there. "
                "Expect swapping or a kill; --weight-dtype fp8 or a GGUF file would need less."
            )
        self.reserved = size.activations + (max(size.experts) if mode == "model" and not settings.shard_weights else 0)
        if mode != "none" and not on_cpu and size.encoders + size.vae > USABLE * free:
            notice("The encoders do not fit on the GPU, so they run on the CPU.")
            self.encoder_device = CPU
        return self

    def store(self, block: nn.Module) -> None:
        """Move a block that has just been built to the host."""
        self.blocks[block] = FlatWeights(block, self.host_memory)

    def finish_loading(self) -> None:
        self.host_memory.finish()
        if self.mode == "block" and self.blocks:
            largest = max(len(block.buffer) for block in self.blocks.values())
            self.prefetcher = Prefetcher(self.device, largest)

    def attach(self, transformer: nn.Module, family: Family) -> None:
        """Onload the transformer when it is called, or its blocks when they are and the rest with it."""
        if self.transformer_storage_device == self.device:
            return
        prefetched: set[torch.Tensor] = set()
        if self.prefetcher:
            blocks = family.blocks(transformer)
            # The last block is followed by the first one of the next call.
            for block, next_block in zip(blocks, blocks[1:] + blocks[:1]):
                around(block, partial(_run_block, self.prefetcher, self.blocks[block], self.blocks[next_block]))
                prefetched.update(self.blocks[block].weights)
        others = HostWeights(weight for weight in weights_of(transformer) if weight not in prefetched)
        around(transformer, partial(self._run_transformer, others))

    @contextmanager
    def using(self, *encoders: nn.Module | None) -> Iterator[None]:
        try:
            if self.encoder_storage_device != self.encoder_device:
                self._onload(HostWeights(weights_of(nn.ModuleList(filter(None, encoders)))))
            yield
        finally:
            self.release()

    def release(self) -> None:
        """Leave nothing on the device that is stored on the host."""
        if self.resident:
            self.resident.offload()
            self.resident = None
        if self.prefetcher:
            self.prefetcher.release()

    def _run_transformer(self, weights: HostWeights, proceed: Proceed, call: Call) -> object:
        if weights is not self.resident:
            self._onload(weights)
        return proceed(call)

    def _onload(self, weights: HostWeights) -> None:
        self.release()  # first, so that two parts never share the device
        self.resident = weights  # before the copy, so that `release` undoes one that runs out of memory
        weights.onload(self.device)


def _run_block(
    prefetcher: Prefetcher, block: FlatWeights, next_block: FlatWeights, proceed: Proceed, call: Call
) -> object:
    with prefetcher.onloaded(block, next_block):
        return proceed(call)
