"""Latents to frames and sound. Ranks share the frames' pieces, and try smaller ones when memory runs out."""

import gc

import torch
from torch import Tensor

from fastvideo_cli.engine.components import Components
from fastvideo_cli.engine.onednn import onednn_convolutions
from fastvideo_cli.messages import EXIT_FAILURE, Failure, RunError, explain, is_out_of_memory, warn
from fastvideo_cli.models.decoding import Split
from fastvideo_cli.models.family import Family
from fastvideo_cli.outputs.sound import Sound
from fastvideo_cli.parallel.mesh import Mesh
from fastvideo_cli.settings.schema import Settings

KEPT = "A video that goes to a file keeps its denoising, so the same command will only decode."


def decode_frames(
    vae: torch.nn.Module, latents: Tensor, family: Family, settings: Settings, generator: torch.Generator, mesh: Mesh
) -> tuple[Tensor | None, int]:
    """As `decode`, from what the pipeline returns."""
    vae_input = family.vae_input(vae, latents, settings, generator)
    frames, pieces = decode(family.decoder(vae, vae_input, settings, mesh.replica.size, mesh.free_memory()), mesh)
    # A VAE may put frames in front: CogVideoX's does, for an even number of latent ones.
    return None if frames is None else frames[-settings.num_frames :], pieces


def decode_sound(components: Components, latents: Tensor, family: Family) -> Sound:
    assert family.sample_rate
    samples = family.decode_sound(components, latents).float().cpu()
    if not samples.isfinite().all():
        raise RunError(f"The decoded sound holds NaN or infinite values. {KEPT}")
    return Sound(samples.expand(2, -1).numpy().copy(), family.sample_rate)


def decode(split: Split, mesh: Mesh) -> tuple[Tensor | None, int]:
    """`[T, H, W, 3]` bytes on the replica's first rank, and the number of pieces."""
    ranks = mesh.replica
    while (own_pieces := _try_on_all_ranks(split, mesh)) is None:
        gc.collect()
        smaller = split.smaller()
        if smaller is None:
            raise RunError(f"Decoding runs out of memory even in the smallest tiles. {KEPT}")
        split = smaller
        if ranks.rank == 0:
            warn(f"Decoding ran out of memory. Trying again in {len(split.regions())} smaller tiles.")

    count = len(split.regions())
    pieces_by_rank = ranks.gather_object(own_pieces)
    if ranks.rank > 0:
        return None, count
    pieces = [pieces_by_rank[number % ranks.size][number // ranks.size] for number in range(count)]
    return split.join(pieces), count


def _try_on_all_ranks(split: Split, mesh: Mesh) -> list[Tensor] | None:
    """This rank's pieces, or None if memory ran out on any. Any other error is raised on all."""
    ranks = mesh.replica
    own_regions = split.regions()[ranks.rank :: ranks.size]
    pieces = failure = None
    try:
        with onednn_convolutions(mesh.device):
            pieces = [split.decode(region).cpu() for region in own_regions]
    except Exception as error:  # it must be gone before a retry, since its traceback holds the tensors
        if not is_out_of_memory(error):
            failure = explain(error).text

    outcomes = ranks.all_gather_object((pieces is not None, failure))
    for _, text in outcomes:
        if text is not None:
            raise Failure(f"Decoding failed. {KEPT}\n{text}", EXIT_FAILURE)
    all_decoded = all(decoded for decoded, _ in outcomes)
    return pieces if all_decoded else None
