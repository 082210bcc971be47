"""Ulysses: trade a share of the tokens for a share of the heads, attend, and trade back."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from fastvideo_cli.parallel.exchange import all_to_all_4D
from fastvideo_cli.parallel.heads import HeadAssignment, Heads
from fastvideo_cli.parallel.mesh import Group

# Attention over whole sequences of the given heads: q, k, v, heads -> output.
Attend = Callable[[Tensor, Tensor, Tensor, Heads], Tensor]
TOKENS, HEADS = 1, 2  # axes


def ulysses(
    attend: Attend, q: Tensor, k: Tensor, v: Tensor, tokens: Sequence[int], axis: Group, assignment: HeadAssignment
) -> Tensor:
    """q, k and v are `[B, S, H, D]`: this rank's `tokens[rank]` video tokens, then text that every rank has.

    The heads go in the deal's rounds, so that one round travels while another is computed.
    """
    if axis.size == 1:
        return attend(q, k, v, tuple(range(q.shape[HEADS])))
    own_tokens = tokens[axis.rank]
    text_length = q.shape[TOKENS] - own_tokens
    tokens_with_text = [count + text_length for count in tokens]

    handles = []
    qkv_by_round = _pack(q, k, v, assignment).split([sum(counts) for counts in assignment.counts], HEADS)
    for qkv, counts in zip(qkv_by_round, assignment.counts):
        video = qkv[:, :own_tokens]
        handles.append(
            all_to_all_4D(
                video, HEADS, TOKENS, axis.process_group, scatter_sizes=counts, gather_sizes=tokens, async_op=True
            )
        )

    returns = []
    for qkv, counts, heads in zip(qkv_by_round, assignment.counts, assignment.rounds):
        whole = handles.pop(0)()  # popped, so that each round's buffer is freed after it
        if text_length:
            text = qkv[:, own_tokens:].split(counts, HEADS)[axis.rank]
            whole = torch.cat([whole, text], TOKENS)
        q, k, v = whole.chunk(3, dim=-1)
        out = attend(q, k, v, heads[axis.rank])
        if text_length:
            out = _text_after_each_shard(out, tokens, text_length)
        returns.append(
            all_to_all_4D(
                out,
                TOKENS,
                HEADS,
                axis.process_group,
                scatter_sizes=tokens_with_text,
                gather_sizes=counts,
                async_op=True,
            )
        )
    return _unpack([handle() for handle in returns], assignment)


def _text_after_each_shard(out: Tensor, tokens: Sequence[int], text_length: int) -> Tensor:
    """Every rank needs the text's output."""
    *shards, text = out.split([*tokens, text_length], TOKENS)
    return torch.cat([part for shard in shards for part in (shard, text)], TOKENS)


def _pack(q: Tensor, k: Tensor, v: Tensor, assignment: HeadAssignment) -> Tensor:
    """`[B, S, H, 3 D]`, with the heads in the order that they travel.

    It is one copy, made from views. An index would have to be uploaded for each new deal.
    """
    if assignment.in_order:
        return torch.cat([q, k, v], dim=-1)
    by_head = list(zip(q.unbind(HEADS), k.unbind(HEADS), v.unbind(HEADS)))
    packed = torch.cat([part for head in assignment.order for part in by_head[head]], dim=-1)
    return packed.unflatten(HEADS, (len(by_head), -1))


def _unpack(out_by_round: list[Tensor], assignment: HeadAssignment) -> Tensor:
    """The rounds' outputs as one, with the heads back in their own order."""
    if assignment.in_order:
        return torch.cat(out_by_round, HEADS)
    arrived = [head for out in out_by_round for head in out.unbind(HEADS)]
    by_head = dict(zip(assignment.order, arrived))
    return torch.stack([by_head[head] for head in sorted(by_head)], HEADS)
