"""Notice a rank that has died or stopped, whatever this one is busy with."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from fastvideo_cli.messages import explain
from fastvideo_cli.parallel.mesh import NO_TIMEOUT
from fastvideo_cli.pool.launch import Abort

HEARTBEAT_SECONDS = 0.5  # seconds


@contextmanager
def watched(timeout: float, abort: Abort) -> Iterator[None]:
    """A thread on every rank keeps a beat with the others, over a group of its own. A death breaks the connection
    at once, and a stopped process misses the beat. A rank that is only slow, or waiting for input, keeps it."""
    group, finished = dist.new_group(backend="gloo", timeout=NO_TIMEOUT, group_desc="control"), threading.Event()
    dist.barrier(group)
    group.set_timeout(timedelta(seconds=timeout))

    def heartbeat() -> None:
        done = torch.zeros(1, device="cpu")
        try:
            while not done.item():
                time.sleep(HEARTBEAT_SECONDS / 10 if finished.is_set() else HEARTBEAT_SECONDS)
                dist.all_reduce(done.fill_(finished.is_set()), dist.ReduceOp.MIN, group)
        except RuntimeError as error:
            abort(explain(error))

    thread = threading.Thread(target=heartbeat, daemon=True)
    thread.start()
    yield
    finished.set()
    thread.join()
