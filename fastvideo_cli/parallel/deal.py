"""Which heads each Ulysses rank attends to, and in which round they travel."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import chain, islice

from fastvideo_cli.parallel.exchange import even_sizes

Heads = tuple[int, ...]


@dataclass(frozen=True)
class Deal:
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
def deal_in_order(heads: int, ranks: int, most_rounds: int) -> Deal:
    """Each round takes the next run of heads, so that none has to be moved to its place."""
    shares = even_sizes(heads, ranks)
    rounds = min(most_rounds, max(shares))
    counts_by_rank = [even_sizes(share, rounds) for share in shares]
    numbers = iter(range(heads))
    return Deal(tuple(tuple(tuple(islice(numbers, count)) for count in counts) for counts in zip(*counts_by_rank)))
