"""Wan's VAE on a video that arrives in chunks. The frames are those of decoding it whole."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastvideo_cli.models.decoding import Region, to_bytes
from fastvideo_cli.models.wan_encoder import FeatureCache
from fastvideo_cli.models.wan_vae import Strips


@dataclass
class ChunkStrips(Strips):
    """`latents` is one chunk. A strip stays with its rank from chunk to chunk, and has a cache of its own."""

    caches: dict[int, FeatureCache] = field(default_factory=dict)  # by the strip's first column

    def following(self, latents: Tensor) -> ChunkStrips:
        return replace(self, latents=latents)

    def launch(self, region: Region) -> Tensor:
        """Return the strip as `[1, 3, T, H, W]`, without waiting for the device."""
        _, strip = region
        cache = self.caches.setdefault(strip.start, defaultdict(lambda: None))
        return torch.cat(list(self._decode_strip(strip, cache)), dim=2)

    def decode(self, region: Region) -> Iterator[Tensor]:
        yield to_bytes(self.launch(region))

    def smaller(self) -> Strips | None:
        """Return narrower strips for the video's first chunk. A later one would need the caches of those."""
        self.caches.clear()
        return super().smaller()
