"""Ways to watch the exchanges of this process."""

import itertools
from types import SimpleNamespace

import torch
import torch.distributed as dist


def watch(late=False):
    """A list that gets (the group's ranks, bytes received from others) for every exchange.

    With `late`, an exchange moves nothing until it is waited for, and its output holds NaN until then.
    """
    seen, real, queues = [], dist.all_to_all_single, {}

    def exchange(received, sent, sizes, counts, group, async_op):
        seen.append((tuple(dist.get_process_group_ranks(group)), (sum(sizes) - sizes[group.rank()]) * sent.itemsize))
        if not late:
            return real(received, sent, sizes, counts, group, async_op)
        received.view(torch.uint8).fill_(255)  # NaN in every floating-point type
        # Like NCCL, a group runs its collectives in the order that they were started.
        queue, arguments = queues.setdefault(group, []), (received, sent, sizes, counts, group)
        queue.append(arguments)

        def wait():
            while any(entry is arguments for entry in queue):
                real(*queue.pop(0))

        return SimpleNamespace(wait=wait)

    dist.all_to_all_single = exchange
    return seen


def timeline():
    """A list that gets ("start", n) and ("wait", n) for the nth exchange, to which a test may add its own events."""
    events, real, numbers = [], dist.all_to_all_single, itertools.count()

    def exchange(*args, **kwargs):
        number, work = next(numbers), real(*args, **kwargs)
        events.append(("start", number))

        def wait():
            events.append(("wait", number))
            work.wait()

        return SimpleNamespace(wait=wait)

    dist.all_to_all_single = exchange
    return events


def assert_same_order(seen_by_rank):
    """Any two ranks start the collectives that they share in the same order."""
    for a, first in enumerate(seen_by_rank):
        for b, second in enumerate(seen_by_rank):
            assert [group for group, _ in first if b in group] == [group for group, _ in second if a in group]
