"""VAE encoding of a video's input images and frames, in pieces that ranks can share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import TYPE_CHECKING, Protocol

import torch
from PIL.Image import Image
from torch import Tensor

from fastvideo_cli.models.decoding import Region

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline, ModelMixin


class EncodingSplit(Protocol):
    """One way to cut `[B, 3, T, H, W]` pixels for the VAE's encoder."""

    def regions(self) -> list[Region]: ...

    def encode(self, region: Region) -> Tensor: ...

    def join(self, pieces: list[Tensor]) -> Tensor:
        """Return the latents' means and log-variances, concatenated along the channels."""


@dataclass
class WholeFrames:
    """The stock encoder runs on one rank."""

    vae: ModelMixin
    pixels: Tensor

    def regions(self) -> list[Region]:
        return [(slice(None), slice(None))]

    def encode(self, region: Region) -> Tensor:
        return self.vae.encode(self.pixels).latent_dist.parameters

    def join(self, pieces: list[Tensor]) -> Tensor:
        return pieces[0]


def repeated_frames(pixels: Tensor) -> list[bool]:
    """Return, for each frame of `[B, 3, T, H, W]`, whether it equals the frame before it."""
    return [False, *(torch.equal(earlier, later) for earlier, later in pairwise(pixels.unbind(2)))]


def encode_video(pipe: DiffusionPipeline, frames: Sequence[Image]) -> Tensor:
    """The mean of the VAE's distribution: `[1, C, T, H, W]` in fp32, not yet normalised."""
    width, height = frames[0].size
    pixels = pipe.video_processor.preprocess_video(list(frames), height=height, width=width)
    return pipe.vae.encode(pixels.to(pipe.vae.device)).latent_dist.mode().float()
