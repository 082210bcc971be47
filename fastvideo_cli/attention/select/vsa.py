"""`--attention vsa`, the video sparse attention that FastWan was trained with (Zhang et al., 2025).

The fine branch is plain attention over the best tiles. The coarse one is attention between the tiles' means, which a
trained gate adds to it. Skipped tiles get no correction, and a tile's size does not count.
"""

import torch
from torch import Tensor

from fastvideo_cli.attention.select.means import Means
from tile_attn.geometry import Tiling
from tile_attn.mask import TileMask, split_tiles

NO_GATES = (
    "The model has no gate weights, so VSA's coarse branch adds nothing. "
    "For a model that was not trained with VSA, --attention topk is closer to dense."
)


def choose(means: Means, kept: int) -> TileMask:
    return TileMask(means.scores.topk(kept).indices.sort().values)


def add_coarse(out: Tensor, gate: Tensor, means: Means, tiling: Tiling) -> None:
    coarse = torch.einsum("bhqk,bkhd->bqhd", means.scores.softmax(-1), means.values).to(out.dtype)
    out_runs, gate_runs = (split_tiles(x, tiling, means.query_tiles) for x in (out, gate))
    coarse_runs = coarse.split([run.shape[1] for run in out_runs], dim=1) if out_runs else ()
    for out_run, gate_run, coarse_run in zip(out_runs, gate_runs, coarse_runs):
        out_run.addcmul_(gate_run, coarse_run[:, :, None])
