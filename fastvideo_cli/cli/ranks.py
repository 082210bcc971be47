"""Run a command's work on its ranks, with the console set up on each."""

import os
import threading
from collections.abc import Callable
from functools import partial

import tqdm

from fastvideo_cli.cli.console import notices_said, report_failure, route_notices
from fastvideo_cli.pool.ranks import run_on_ranks


def on_ranks(work: Callable[[], int], ranks: int, device: str, timeout: float = 600) -> int:
    return run_on_ranks(
        partial(_with_console, work, os.getpid(), notices_said()), ranks, device, timeout, report_failure
    )


def _with_console(work: Callable[[], int], command_pid: int, said: set[str]) -> int:
    if os.getpid() != command_pid:
        route_notices(said)
        tqdm.tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which an ended worker would leak
    return work()
