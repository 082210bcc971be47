"""VAE decoding in pieces, which ranks can share, and which can shrink when memory runs out."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from math import ceil
from typing import Protocol

import torch
from einops import rearrange
from torch import Tensor

from fastvideo_cli.messages import RunError
from fastvideo_cli.parallel.exchange import even_slices

SMALLEST_TILE = 4  # latent pixels
Region = tuple[slice, ...]  # of the latents: rows and columns, or frames


class Split(Protocol):
    """One way to cut a video's latents. Its pieces are joined to `[T, H, W, 3]` bytes."""

    def regions(self) -> list[Region]: ...

    def decode(self, region: Region) -> Iterator[Tensor]:
        """Yield the region's piece of each span of frames, in order. Most VAEs give all frames as one span."""

    def join(self, pieces: list[Tensor]) -> Tensor:
        """Return one span's frames, from each region's piece of it."""

    def smaller(self) -> Split | None:
        """The same video in smaller pieces, if there can be any."""


def check_finite(video: Tensor) -> None:
    if not video.is_meta and not video.isfinite().all():
        raise RunError("The decoded video holds NaN or infinite values. Try --vae-dtype bf16 or fp32.")


def to_bytes(video: Tensor) -> Tensor:
    """`[1, 3, T, H, W]` in -1..1 to `[T, H, W, 3]`."""
    check_finite(video)
    levels = video[0].float().add_(1).mul_(127.5)
    pixels = levels.round_().clamp_(0, 255).byte()
    return rearrange(pixels, "c t h w -> t h w c")


@dataclass
class Tiles:
    """Overlapping tiles, blended. They depend on the frame alone, so every rank count gives the same video."""

    vae_decode: Callable[[Tensor], Tensor]
    latents: Tensor
    side: int  # of a tile, in latent pixels
    scale: int  # pixels per latent pixel

    def regions(self) -> list[Region]:
        height, width = self.latents.shape[-2:]
        return [(rows, columns) for rows in self._spans(height) for columns in self._spans(width)]

    def decode(self, region: Region) -> Iterator[Tensor]:
        rows, columns = region
        yield to_bytes(self.vae_decode(self.latents[..., rows, columns]))

    def join(self, pieces: list[Tensor]) -> Tensor:
        if len(pieces) == 1:
            return pieces[0]
        height, width = (length * self.scale for length in self.latents.shape[-2:])
        places = [(self._in_pixels(rows), self._in_pixels(columns)) for rows, columns in self.regions()]
        weights = [_blend_weights(*piece.shape[1:3]) for piece in pieces]
        total_weight = torch.zeros(height, width, 1)
        for place, weight in zip(places, weights):
            total_weight[place] += weight

        video = pieces[0].new_empty(len(pieces[0]), height, width, 3)
        for index in range(len(video)):  # a frame at a time, since the whole video in floats takes gigabytes
            frame = torch.zeros(height, width, 3)
            for place, piece, weight in zip(places, pieces, weights):
                frame[place].addcmul_(piece[index], weight)
            video[index] = frame.div_(total_weight).round_()
        return video

    def smaller(self) -> Tiles | None:
        side_in_use = min(self.side, max(self.latents.shape[-2:]))
        side = side_in_use * 2 // 3
        return replace(self, side=side) if side >= SMALLEST_TILE else None

    def _spans(self, length: int) -> list[slice]:
        overlap = max(1, self.side // 6)
        count = max(1, ceil((length - overlap) / (self.side - overlap)))
        without_overlap = even_slices(slice(0, max(1, length - overlap)), count)
        return [slice(span.start, min(length, span.stop + overlap)) for span in without_overlap]

    def _in_pixels(self, span: slice) -> slice:
        return slice(span.start * self.scale, span.stop * self.scale)


def _blend_weights(height: int, width: int) -> Tensor:
    """`[H, W, 1]`, rising from each edge to the middle."""

    def tent(length: int) -> Tensor:
        ramp = torch.arange(1.0, length + 1)
        return torch.minimum(ramp, ramp.flip(0))

    return torch.outer(tent(height), tent(width))[..., None]
