"""Wan's VAE on a video that arrives in chunks. The frames are those of decoding it whole."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fastvideo_cli.messages import RunError
from fastvideo_cli.models.wan_vae import Strips

FeatureCache = dict[int, object]  # by convolution: the last frames that it was given


@dataclass
class ChunkStrips(Strips):
    """`latents` is one chunk. A strip stays with its rank from chunk to chunk, and has a cache of its own."""

    caches: dict[int, FeatureCache] = field(default_factory=dict)  # by the strip's first column
    is_first_chunk: bool = True

    def following(self, latents: Tensor) -> ChunkStrips:
        return replace(self, latents=latents, is_first_chunk=False)

    def smaller(self) -> Strips | None:
        if not self.is_first_chunk:
            raise RunError("Decoding ran out of memory in the middle of the video. Try a smaller --kv-window.")
        self.caches.clear()
        return super().smaller()

    def _run_vae(self, strip: slice) -> Tensor:
        """`vae.decode` would start and end by clearing its cache."""
        from diffusers.models.autoencoders.autoencoder_kl_wan import unpatchify

        cache = self.caches.setdefault(strip.start, defaultdict(lambda: None))
        decoded = []
        for index, frame in enumerate(self.vae.post_quant_conv(self.latents).split(1, dim=2)):
            starts_video = self.is_first_chunk and index == 0
            decoded.append(self.vae.decoder(frame, feat_cache=cache, feat_idx=[0], first_chunk=starts_video))
        return unpatchify(torch.cat(decoded, dim=2), self.vae.config.patch_size or 1)
