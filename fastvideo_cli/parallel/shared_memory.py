"""Host memory that the ranks of a node share, so that they hold one copy of what is the same on all."""

import mmap
import os
import uuid
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastvideo_cli.parallel.mesh import Group


class MemoryFile(NamedTuple):
    """An anonymous file in memory. Unlike one in /dev/shm, it is not limited to a container's 64 MB, and it goes
    away with its last process however that ends."""

    name: str
    pid: int
    descriptor: int

    @classmethod
    def create(cls) -> "MemoryFile":
        name = f"fastvideo-{uuid.uuid4().hex}"
        return cls(name, os.getpid(), os.memfd_create(name))

    def open(self) -> int | None:
        """A new descriptor for it, or None if its process is on another node or in another container."""
        path = f"/proc/{self.pid}/fd/{self.descriptor}"
        try:
            return os.open(path, os.O_RDWR) if self.name in os.readlink(path) else None
        except OSError:
            return None


def _open_first(files: list[MemoryFile | None]) -> tuple[str | None, int | None]:
    """The name of the first file that this process can reach, and a descriptor for it."""
    for file in filter(None, files):
        descriptor = file.open()
        if descriptor is not None:
            return file.name, descriptor
    return None, None


class SharedMemory:
    """Every rank makes one and calls `finish`. Those that take part ask for the same buffers in the same order.

    A rank that can reach no other gets private memory.
    """

    def __init__(self, world: Group, takes_part: bool) -> None:
        self.world = world
        # Some builds of Python lack memfd_create.
        can_share = takes_part and world.size > 1 and hasattr(os, "memfd_create")
        own_file = MemoryFile.create() if can_share else None
        files = world.all_gather_object(own_file)
        name, self.descriptor = _open_first(files if can_share else [])
        opened_names = world.all_gather_object(name)
        if own_file:
            os.close(own_file.descriptor)
        self.any_rank_shares = any(opened_names)
        self.ranks = [world.rank]  # those that share this rank's memory
        if name:
            self.ranks = [rank for rank, opened in enumerate(opened_names) if opened == name]
        self.buffer_count = 0
        self.file_size = 0

    def buffer(self, size: int, fill: Callable[[Tensor], None]) -> Tensor:
        """`size` bytes, valid after `finish`. The ranks take turns to `fill` a buffer for all."""
        buffer = self._allocate(size)
        writer = self.ranks[self.buffer_count % len(self.ranks)]
        self.buffer_count += 1
        if writer == self.world.rank:
            fill(buffer)
        return buffer

    def finish(self) -> None:
        """Wait until every buffer is filled."""
        if self.descriptor is not None:
            os.close(self.descriptor)
            self.descriptor = None
        if self.any_rank_shares:
            self.world.all_gather_object(None)  # as a barrier

    def _allocate(self, size: int) -> Tensor:
        if self.descriptor is None or len(self.ranks) == 1:
            return torch.empty(size, dtype=torch.uint8, device="cpu")
        start = self.file_size
        padding = -size % mmap.ALLOCATIONGRANULARITY
        self.file_size += size + padding
        os.posix_fallocate(self.descriptor, start, size)  # never shrinks the file, whichever rank comes first
        mapping = mmap.mmap(self.descriptor, size, flags=mmap.MAP_SHARED | mmap.MAP_POPULATE, offset=start)
        return torch.frombuffer(mapping, dtype=torch.uint8)
