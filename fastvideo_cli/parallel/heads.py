"""Which heads each Ulysses rank attends to, and in which round they travel."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice

from fastvideo_cli.parallel.exchange import even_sizes

Heads = tuple[int, ...]
Work = tuple[int, ...]  # by head, in any unit


@dataclass(frozen=True)
class HeadAssignment:
    rounds: tuple[tuple[Heads, ...], ...]  # by round, then rank

    @cached_property
    def order(self) -> Heads:
        """All heads, as they travel."""
        return tuple(head for by_rank in self.rounds for heads in by_rank for head in heads)

    @cached_property
    def in_order(self) -> bool:
        return self.order == tuple(range(len(self.order)))

    @cached_property
    def counts(self) -> list[list[int]]:
        """The number of heads, by round and rank."""
        return [[len(heads) for heads in by_rank] for by_rank in self.rounds]

    def heads_of(self, rank: int) -> Heads:
        return tuple(chain.from_iterable(by_rank[rank] for by_rank in self.rounds))


@lru_cache(maxsize=16)
def assign_in_order(heads: int, ranks: int, most_rounds: int) -> HeadAssignment:
    """Each round takes the next run of heads, so that none has to be moved to its place."""
    shares = even_sizes(heads, ranks)
    rounds = min(most_rounds, max(shares))
    counts_by_rank = [even_sizes(share, rounds) for share in shares]
    numbers = iter(range(heads))
    return HeadAssignment(tuple(tuple(_take(numbers, count) for count in counts) for counts in zip(*counts_by_rank)))


@lru_cache(maxsize=4096)
def assign_by_work(work: Work, ranks: int, most_rounds: int) -> HeadAssignment:
    """Heaviest first, each head goes to the rank with the least work so far.

    Ranks and rounds keep their numbers of heads, so the exchanges and their memory stay as they are.
    """
    plain = assign_in_order(len(work), ranks, most_rounds)
    if ranks == 1 or len(set(work)) == 1:
        return plain
    room = [len(plain.heads_of(rank)) for rank in range(ranks)]
    hands: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for head in sorted(range(len(work)), key=lambda head: -work[head]):
        with_room = (rank for rank in range(ranks) if room[rank])
        # Among equals, the rank that has the fewest heads still to take.
        rank = min(with_room, key=lambda rank: (loads[rank], room[rank]))
        hands[rank].append(head)
        loads[rank] += work[head]
        room[rank] -= 1
    remaining = [iter(hand) for hand in hands]
    return HeadAssignment(tuple(tuple(map(_take, remaining, counts)) for counts in plain.counts))


def _take(heads: Iterator[int], count: int) -> Heads:
    return tuple(islice(heads, count))
