"""An input video to latents, for the pipelines that take those and not the frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from PIL.Image import Image
from torch import Tensor

if TYPE_CHECKING:
    from diffusers import DiffusionPipeline


def encode_video(pipe: DiffusionPipeline, frames: Sequence[Image]) -> Tensor:
    """The mean of the VAE's distribution: `[1, C, T, H, W]` in fp32, not yet normalised."""
    width, height = frames[0].size
    pixels = pipe.video_processor.preprocess_video(list(frames), height=height, width=width)
    return pipe.vae.encode(pixels.to(pipe.vae.device)).latent_dist.mode().float()
