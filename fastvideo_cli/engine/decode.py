"""Latents to frames, in pieces that the ranks share and that shrink when memory runs out."""

import gc
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product
from math import ceil
from typing import Any, Protocol

import torch
from einops import rearrange
from torch import Tensor

from fastvideo_cli.messages import Failure, RunError, explain, is_out_of_memory, warn
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.exchange import even_slices
from fastvideo_cli.parallel.mesh import Mesh

Decode = Callable[[Tensor], Tensor]
KEPT = "The denoising is kept, so the same command will only decode."
SMALLEST_TILE = 4  # latent pixels
WAN_BYTES_PER_CHANNEL = 210  # of the last stage, per pixel: a 720p frame with 96 channels peaks at 18 GB


class Split(Protocol):
    def regions(self) -> list[Any]: ...
    def decode(self, region: Any) -> Tensor: ...
    def join(self, pieces: list[Tensor]) -> Tensor: ...
    def smaller(self) -> "Split | None": ...


def to_bytes(video: Tensor) -> Tensor:
    """`[1, 3, T, H, W]` in -1..1 to `[T, H, W, 3]`."""
    if not video.is_meta and not video.isfinite().all():
        raise RunError("The decoded video holds NaN or infinite values. Try --vae-dtype bf16 or fp32.")
    return rearrange(video[0].float().add_(1).mul_(127.5).round_().clamp_(0, 255).byte(), "c t h w -> t h w c")


@dataclass
class Strips:
    """Upright strips of a Wan VAE's frames, equal to the whole decode within rounding.

    After its small middle block, that decoder is all local convolutions. So a strip needs only a margin as wide as
    the remaining convolutions reach, and each stage crops away what the later ones no longer need.
    """

    vae: Any
    latents: Tensor
    count: int

    def regions(self) -> list[slice]:
        return even_slices(slice(0, self.latents.shape[-1]), min(self.count, self.latents.shape[-1]))

    def decode(self, strip: slice) -> Tensor:
        blocks, width = self.vae.decoder.up_blocks, self.latents.shape[-1]
        margins = [1 + 2 * len(blocks[-1].resnets)]
        for block in blocks[-2::-1]:  # each ends by doubling the size, and one more convolution
            margins.insert(0, ceil((margins[0] + 1) / 2) + 2 * len(block.resnets))
        hooks, origin = [], 0  # the column at which the stage's input begins
        for stage, (block, margin) in enumerate(zip(blocks, margins)):
            start, stop = max(0, (strip.start << stage) - margin), min(width << stage, (strip.stop << stage) + margin)
            crop = slice(start - origin, stop - origin)
            hooks.append(block.register_forward_pre_hook(lambda _, args, crop=crop: (args[0][..., crop], *args[1:])))
            origin = 2 * start
        try:
            video = self.vae.decode(self.latents, return_dict=False)[0]
        finally:
            self.vae.clear_cache()
            for hook in hooks:
                hook.remove()
        patch = self.vae.config.patch_size or 1
        first = ((strip.start << stage) - start) * patch
        return to_bytes(video[..., first : first + ((strip.stop - strip.start) << stage) * patch])

    def join(self, pieces: list[Tensor]) -> Tensor:
        return torch.cat(pieces, dim=2)

    def smaller(self) -> "Strips | None":
        return Strips(self.vae, self.latents, 2 * self.count) if self.count < self.latents.shape[-1] else None


@dataclass
class Tiles:
    """Overlapping tiles, blended. They depend on the frame alone, so every rank count gives the same video."""

    run: Decode
    latents: Tensor
    side: int  # latent pixels
    scale: int

    def _spans(self, length: int) -> list[slice]:
        overlap = max(1, self.side // 6)
        count = max(1, ceil((length - overlap) / (self.side - overlap)))
        return [
            slice(span.start, min(length, span.stop + overlap))
            for span in even_slices(slice(0, max(1, length - overlap)), count)
        ]

    def regions(self) -> list[tuple[slice, slice]]:
        return list(product(*map(self._spans, self.latents.shape[-2:])))  # type: ignore[arg-type]

    def decode(self, region: tuple[slice, slice]) -> Tensor:
        return to_bytes(self.run(self.latents[..., region[0], region[1]]))

    def join(self, pieces: list[Tensor]) -> Tensor:
        if len(pieces) == 1:
            return pieces[0]
        size = [length * self.scale for length in self.latents.shape[-2:]]
        places = [tuple(slice(s.start * self.scale, s.stop * self.scale) for s in region) for region in self.regions()]
        weights, total = [], torch.zeros(*size, 1)
        for place, piece in zip(places, pieces):
            rows, columns = (torch.minimum(ramp := torch.arange(1.0, n + 1), ramp.flip(0)) for n in piece.shape[1:3])
            weights.append(torch.outer(rows, columns)[..., None])
            total[place] += weights[-1]
        video = pieces[0].new_empty(len(pieces[0]), *size, 3)
        for index in range(len(video)):  # a frame at a time, since the whole video in floats takes gigabytes
            frame = torch.zeros(*size, 3)
            for place, piece, weight in zip(places, pieces, weights):
                frame[place].addcmul_(piece[index], weight)
            video[index] = frame.div_(total).round_()
        return video

    def smaller(self) -> "Tiles | None":
        side = min(self.side, max(self.latents.shape[-2:])) * 2 // 3
        return Tiles(self.run, self.latents, side, self.scale) if side >= SMALLEST_TILE else None


def first_split(vae: Any, latents: Tensor, family: Family, ranks: int, free_memory: int) -> Split:
    scale = family.compression[1]
    if type(vae).__name__ != "AutoencoderKLWan":
        return Tiles(lambda tile: family.decode(vae, tile), latents, family.decode_tile // scale, scale)
    channels = (vae.config.decoder_base_dim or vae.config.base_dim) / (vae.config.patch_size or 1) ** 2
    frames = latents.shape[2] * family.compression[0]
    # The decoder holds the finished frames twice while it joins them, and once more as it clamps them.
    need = latents.shape[-2:].numel() * scale**2 * (WAN_BYTES_PER_CHANNEL * channels + frames * 3 * 4 * 3)
    return Strips(vae, latents, ranks * ceil(need / (0.7 * max(free_memory, 1)) / ranks))


def _own_pieces(split: Split, mesh: Mesh) -> list[Tensor] | Failure | None:
    """None if memory ran out. The error must be gone before a retry, since its traceback holds the tensors."""
    try:
        return [split.decode(region).cpu() for region in split.regions()[mesh.replica.rank :: mesh.replica.size]]
    except Exception as error:
        return None if is_out_of_memory(error) else explain(error)


def decode(split: Split, mesh: Mesh) -> tuple[Tensor | None, int]:
    """`[T, H, W, 3]` bytes on the first rank, and the number of pieces."""
    ranks = mesh.replica
    while True:
        pieces = _own_pieces(split, mesh)
        outcomes = ranks.all_gather_object(isinstance(pieces, list) or pieces)
        for failure in (outcome for outcome in outcomes if isinstance(outcome, Failure)):
            raise Failure(f"Decoding failed. {KEPT}\n{failure.text}", 1)
        if isinstance(pieces, list) and all(outcomes):
            break
        gc.collect()
        if (smaller := split.smaller()) is None:
            raise RunError(f"Decoding runs out of memory even in the smallest tiles. {KEPT}")
        split = smaller
        if ranks.rank == 0:
            warn(f"Decoding ran out of memory. Trying again in {len(split.regions())} smaller tiles.")
    count, shares = len(split.regions()), ranks.gather_object(pieces)
    return split.join([shares[n % ranks.size][n // ranks.size] for n in range(count)]) if shares else None, count
