"""`--attention topk`: each query tile keeps its highest-scoring key tiles, and the others count through their means."""

from torch import Tensor

from fastvideo_cli.attention.select.means import Means
from tile_attn.mask import TileMask


def choose(means: Means, scores: Tensor, kept: int) -> TileMask:
    best_first = scores.argsort(descending=True, stable=True)  # so a tie goes to the lower number
    in_memory_order = best_first[..., :kept].sort().values
    return TileMask(in_memory_order, (means.keys, means.values))
