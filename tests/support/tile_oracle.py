"""Windows and tile masks from their definitions, token by token and in float64. It shares no code with the kernels."""

from dataclasses import replace
from itertools import product

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st

from tile_attn.geometry import Tiling
from tile_attn.mask import NO_TILE, TileMask
from tile_attn.plan import Plan

COSINE = {"int8": 0.999, "fp8": 0.995, "int8-fp8": 0.998}


def tile_positions(grid, tile_size):
    """[tokens, 3]: the position of each token's tile, in tile order."""
    tiles = sorted(tuple(x // size for x, size in zip(token, tile_size)) for token in product(*map(range, grid)))
    return torch.tensor(tiles)


def video_mask(grid, tile_size, window):
    positions = tile_positions(grid, tile_size)
    mask = torch.ones(len(positions), len(positions), dtype=torch.bool)
    for own, w in zip(positions.T, window):
        n, r = int(own.max()) + 1, w // 2
        m = min(2 * r + 1, n)
        start = (own - r).clamp(0, n - m)[:, None]
        mask &= (own >= start) & (own < start + m)
    return mask


def tile_numbers(tiling):
    """Each token's, in tile order."""
    return tile_positions(tiling.grid, tiling.tile_size).unique(dim=0, return_inverse=True)[1]


def held(plan, tiles):
    """Which tokens, in tile order, lie in `tiles`."""
    numbers = tile_numbers(plan.tiling)
    return numbers >= 0 if tiles is None else torch.isin(numbers, torch.tensor(tiles, dtype=torch.long))


def kept_tiles(plan):
    """[B, H, video queries, all tiles]"""
    numbers = tile_numbers(plan.tiling)
    rows = numbers[held(plan, plan.query_tiles)].unique(return_inverse=True)[1]
    return (plan.mask.tiles.cpu()[..., None] == numbers.unique()).any(-2)[:, :, rows]


def plan_mask(plan, batch, key_rows):
    """[B, H, queries, keys]"""
    queries, keys = held(plan, plan.query_tiles), held(plan, plan.key_tiles)
    video_queries, video_keys = int(queries.sum()), int(keys.sum())
    mask = torch.ones(batch, len(plan.windows), video_queries + plan.text_queries, key_rows, dtype=torch.bool)
    for head, window in enumerate(plan.windows):
        whole = video_mask(plan.tiling.grid, plan.tiling.tile_size, window)
        mask[:, head, :video_queries, :video_keys] = whole[queries][:, keys]
    if plan.mask:
        mask[:, :, :video_queries, :video_keys] = kept_tiles(plan)[..., tile_numbers(plan.tiling)[keys]]
    for sample, text in enumerate(plan.text_keys or [0] * batch):
        mask[sample, :, :, video_keys + text :] = False
    return mask


def expected(q, k, v, plan):
    """The output and the log-sum-exp, on the CPU."""
    q, k, v = (x.cpu().double().nan_to_num() for x in (q, k, v))
    mask = plan_mask(plan, len(q), k.shape[1])
    if plan.mask and plan.mask.means:  # Every token of a skipped tile is there once more, as its tile's mean.
        numbers = tile_numbers(plan.tiling)
        k, v = (torch.cat([x, means.cpu().double()[:, numbers]], 1) for x, means in zip((k, v), plan.mask.means))
        skipped = torch.nn.functional.pad(~kept_tiles(plan)[..., numbers], (0, 0, 0, plan.text_queries))
        mask = torch.cat([mask, skipped], -1)
    scores = torch.einsum("bqhd,bkhd->bhqk", q, k) / q.shape[-1] ** 0.5
    scores = scores.masked_fill(~mask, -torch.inf)
    out = torch.einsum("bhqk,bkhd->bqhd", scores.softmax(-1).nan_to_num(), v)
    return out, scores.logsumexp(-1).transpose(1, 2)


def inputs(plan, head_dim=16, dtype=torch.float32, device="cpu", batch=1):
    """Slices of one buffer, as a fused projection gives them. Padded text keys are NaN, so that any use shows."""
    batch = len(plan.text_keys) or batch
    queries = int(held(plan, plan.query_tiles).sum()) + plan.text_queries
    video_keys = int(held(plan, plan.key_tiles).sum())
    keys = video_keys + max(plan.text_keys, default=0) + bool(plan.text_keys)
    shape = batch, max(queries, keys), 3, len(plan.windows), head_dim
    fused = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    for sample, text in enumerate(plan.text_keys):
        fused[sample, video_keys + text :, 1:] = torch.nan
    q, k, v = fused.to(device, dtype).unbind(2)
    return q[:, :queries], k[:, :keys], v[:, :keys]


def assert_matches(result, wanted, tolerance=1e-5):
    for got, want in zip(result, wanted, strict=True):
        torch.testing.assert_close(got.cpu().double(), want.cpu().double(), atol=tolerance, rtol=0)


def cosine(a, b):
    return torch.cosine_similarity(a.cpu().double().flatten(), b.cpu().double().flatten(), dim=0).item()


def triples(largest):
    return st.tuples(*(st.integers(1, n) for n in largest))


@st.composite
def plans(draw, tiles=(4, 5, 7), tile_size=(2, 3, 3), heads=4):
    """Ragged grids, even and oversized windows, text of a length per sample, and any subsets of the tiles."""
    counts, size = draw(triples(tiles)), draw(triples(tile_size))
    grid = tuple(n * edge - draw(st.integers(0, edge - 1)) for n, edge in zip(counts, size))
    numbers = st.lists(st.booleans(), min_size=(total := counts[0] * counts[1] * counts[2]), max_size=total)
    subsets = st.none() | numbers.map(lambda keep: tuple(i for i, kept in enumerate(keep) if kept))
    return Plan(
        Tiling(grid, size),
        tuple(draw(st.lists(triples((4, 4, 5)), min_size=1, max_size=heads))),
        query_tiles=draw(subsets),
        key_tiles=draw(subsets),
        text_queries=draw(st.integers(0, 5)),
        text_keys=tuple(draw(st.lists(st.integers(0, 9), max_size=2))),
    )


def masked(plan, head_dim=16, with_means=False, seed=0, device="cpu"):
    """`plan` with a random mask in place of its windows. Its rows have gaps, and some are empty."""
    generator, count = torch.Generator().manual_seed(seed), plan.tiling.count
    batch, heads = len(plan.text_keys) or 1, len(plan.windows)
    rows = count if plan.query_tiles is None else len(plan.query_tiles)
    tiles = torch.rand(batch, heads, rows, count, generator=generator).argsort()[..., : max(1, count // 2)]
    tiles[torch.rand(tiles.shape, generator=generator) < 0.3] = NO_TILE
    means = torch.randn(2, batch, count, heads, head_dim, generator=generator).to(device).unbind()
    mask = TileMask(tiles.to(device), means if with_means and count > 1 else None)
    return replace(plan, windows=(plan.tiling.tiles,) * heads, mask=mask)


def examples(count):
    return settings(
        max_examples=count, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
    )
