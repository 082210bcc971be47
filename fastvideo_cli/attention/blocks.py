"""Which tiles each ring member holds, and which of them the others need."""

from functools import lru_cache
from itertools import accumulate, product

from tile_attn.geometry import Tiling, Triple

Tiles = tuple[int, ...]


@lru_cache(maxsize=16)
def ring_tiles(tiling: Tiling, ring_size: int) -> tuple[Tiles, ...]:
    """Compact blocks with about equal tokens, by recursive bisection, so that few windows cross between them."""
    positions, sizes = list(product(*map(range, tiling.tiles))), tiling.tile_tokens

    def bisect(tiles: list[int], parts: int) -> list[Tiles]:
        if parts == 1 or not tiles:
            return [tuple(sorted(tiles))] * parts
        extents = [len({positions[tile][axis] for tile in tiles}) for axis in range(3)]
        axes = sorted(range(3), key=lambda axis: -extents[axis])
        tiles = sorted(tiles, key=lambda tile: [positions[tile][axis] for axis in axes])
        ends = list(accumulate((sizes[tile] for tile in tiles), initial=0))
        cut = min(range(len(ends)), key=lambda index: abs(ends[index] * parts - ends[-1] * (parts // 2)))
        return bisect(tiles[:cut], parts // 2) + bisect(tiles[cut:], parts - parts // 2)

    return tuple(bisect(list(range(len(sizes))), ring_size))


@lru_cache(maxsize=256)
def needed_tiles(tiling: Tiling, ring_size: int, window: Triple) -> tuple[tuple[Tiles, ...], ...]:
    """`[receiver][sender]`: the sender's tiles that the receiver's queries see through `window`."""
    blocks, boxes = ring_tiles(tiling, ring_size), list(product(*tiling.spans(window)))
    seen = [{tiling.number(p) for box in {boxes[tile] for tile in block} for p in product(*box)} for block in blocks]
    return tuple(tuple(tuple(tile for tile in block if tile in wanted) for block in blocks) for wanted in seen)


def count_tokens(tiling: Tiling, tiles: Tiles) -> int:
    sizes = tiling.tile_tokens
    return sum(sizes[tile] for tile in tiles)
