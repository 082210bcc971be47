"""Ring attention: queries stay, keys travel, and partial results merge by their log-sum-exp."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastvideo_cli.attention.blocks import Tiles, count_tokens, needed_tiles, ring_tiles
from fastvideo_cli.attention.strategy import Windows
from fastvideo_cli.parallel.exchange import Handle, all_gather, all_sum, start_exchange
from fastvideo_cli.parallel.mesh import Group
from tile_attn.geometry import Tiling
from tile_attn.plan import Plan, tile_rows

Kernel = Callable[..., Any]  # `attend`, with its backend and precision chosen


class KVChunk(NamedTuple):
    """Another member's keys and values, `[B, tokens of tiles, heads, 2 D]`."""

    heads: tuple[int, ...]
    tiles: Tiles
    handle: Handle


@lru_cache(maxsize=4096)
def _heads_index(heads: tuple[int, ...], device: torch.device) -> slice | Tensor:
    """Uploaded once, and without waiting: `--window auto` brings new ones throughout a run."""
    if heads[-1] - heads[0] == len(heads) - 1:
        return slice(heads[0], heads[-1] + 1)
    return torch.tensor(heads, device="cpu").to(device, non_blocking=True)


@lru_cache(maxsize=1024)
def _rows_index(tiling: Tiling, held: Tiles, tiles: Tiles, device: torch.device) -> slice | Tensor:
    if tiles in (held, ()):
        return slice(None if tiles else 0)
    rows = tile_rows(tiling, held)
    index = torch.cat([torch.arange(rows[tile].start, rows[tile].stop, device="cpu") for tile in tiles])
    return index.to(device, non_blocking=True)


@dataclass
class Keys:
    """This member's video keys and values, for the others to fetch."""

    k: Tensor
    v: Tensor
    tiling: Tiling
    axis: Group

    def send(self, windows: Windows, distance: int) -> list[KVChunk]:
        """Start sending to the member `distance` ahead, and receiving from the one as far behind. Heads with one
        window travel together, and only with the tiles that it touches."""
        me, ring_size, device = self.axis.rank, self.axis.size, self.k.device
        receiver, sender = (me + distance) % ring_size, (me - distance) % ring_size
        chunks = []
        for window, heads in Plan(self.tiling, windows).heads.items():
            needed = needed_tiles(self.tiling, ring_size, window)
            if not any(needed[(ring_rank + distance) % ring_size][ring_rank] for ring_rank in range(ring_size)):
                continue
            rows = _rows_index(self.tiling, ring_tiles(self.tiling, ring_size)[me], needed[receiver][me], device)
            piece = torch.cat([x[:, rows][:, :, _heads_index(heads, device)] for x in (self.k, self.v)], dim=-1)
            pieces = [piece if ring_rank == receiver else piece[:, :0] for ring_rank in range(ring_size)]
            incoming = count_tokens(self.tiling, needed[me][sender])
            sizes = [incoming if ring_rank == sender else 0 for ring_rank in range(ring_size)]
            chunks.append(KVChunk(heads, needed[me][sender], start_exchange(pieces, 1, sizes, self.axis.process_group)))
        return chunks

    def fresh(self, windows: Windows) -> Iterator[KVChunk]:
        """The others' keys of this step. One round is always travelling while the one before is used."""

        def rounds(current: list[KVChunk]) -> Iterator[KVChunk]:
            for distance in range(2, self.axis.size):
                following = self.send(windows, distance)
                yield from current
                current = following
            yield from current

        return rounds(self.send(windows, 1))


def ring_attention(
    kernel: Kernel,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    axis: Group,
    fetch: Callable[[Keys], Iterable[KVChunk]],
    shared_mean: bool,
) -> Tensor:
    """q, k and v hold this member's tiles, then the text. `plan` is that of the whole sequence."""
    own = ring_tiles(plan.tiling, axis.size)[axis.rank]
    video = q.shape[1] - plan.text_queries
    options = {"return_lse": True, "key_mean": _key_mean(k, video, plan, axis) if shared_mean else None}
    chunks = fetch(Keys(k[:, :video], v[:, :video], plan.tiling, axis))

    local = replace(plan, query_tiles=own, key_tiles=own, text_queries=0)
    out, lse = kernel(q[:, :video], k, v, local, **options)
    out = out.float()
    for heads, tiles, handle in chunks:
        keys, values = handle().chunk(2, dim=-1)
        if not tiles:
            continue
        index = _heads_index(heads, q.device)
        part = Plan(plan.tiling, tuple(plan.windows[head] for head in heads), own, tiles)
        mean = options["key_mean"][:, :, index] if shared_mean else None  # type: ignore[index]
        more, more_lse = kernel(q[:, :video, index], keys, values, part, return_lse=True, key_mean=mean)
        weight = torch.sigmoid(more_lse - lse[:, :, index])[..., None]
        out[:, :, index] = out[:, :, index].lerp_(more.float(), weight)
        lse[:, :, index] = torch.logaddexp(lse[:, :, index], more_lse)
    if not plan.text_queries:
        return out.to(q.dtype)

    # Text queries see every tile. So each member answers them from its own, and the first counts the text keys.
    text = replace(plan, query_tiles=(), key_tiles=own, text_keys=() if axis.rank else plan.text_keys)
    text_out, text_lse = kernel(q[:, video:], k, v, text, **options)
    partial = all_gather(
        torch.cat([text_out.float(), text_lse[..., None]], dim=-1)[None], 0, [1] * axis.size, axis.process_group
    )
    merged = (partial[..., :-1] * partial[..., -1:].softmax(0)).sum(0)
    return torch.cat([out.to(q.dtype), merged.to(q.dtype)], dim=1)


def _key_mean(k: Tensor, video: int, plan: Plan, axis: Group) -> Tensor:
    """8-bit kernels subtract a mean from the keys, and partial results merge only if it is the same one.

    It is over all members' video keys and each sample's valid text, as it is without a ring.
    """
    video_sums = all_sum(k[:, :video].sum(1, keepdim=True, dtype=torch.float32), axis.process_group)
    means = []
    for sample, text in enumerate(plan.text_keys or (0,) * len(k)):
        text_sum = k[sample, video : video + text].sum(0, dtype=torch.float32)
        means.append((video_sums[sample] + text_sum) / (plan.tiling.tokens + text))
    return torch.stack(means)
