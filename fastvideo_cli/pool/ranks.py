"""Run a command's work on its ranks: those that torchrun started, new ones, or this process alone."""

import os
import threading
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import tqdm

from fastvideo_cli.cli.console import notices_said, report_failure, route_notices
from fastvideo_cli.messages import Failure, explain
from fastvideo_cli.parallel.devices import claim_device
from fastvideo_cli.parallel.mesh import init_world, launched_ranks
from fastvideo_cli.pool.launch import Abort, launch
from fastvideo_cli.pool.watchdog import watched


def on_ranks(work: Callable[[], int], ranks: int, device: str, timeout: float = 600) -> int:
    if ranks == 1:
        return work()
    if launched_ranks():
        try:
            return _watched(work, device, timeout, _exit_now)
        except Exception as error:
            _exit_now(explain(error))
    return launch(partial(_in_worker, work, device, timeout, notices_said()), ranks)


def _exit_now(failure: Failure) -> NoReturn:
    """An orderly exit would wait for NCCL, whose other ranks may be waiting for this one."""
    os._exit(report_failure(failure))


def _watched(work: Callable[[], int], device: str, timeout: float, abort: Abort) -> int:
    init_world(claim_device(device))
    with watched(timeout, abort):
        return work()


def _in_worker(work: Callable[[], int], device: str, timeout: float, said: set[str], abort: Abort) -> int:
    route_notices(said)
    tqdm.tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which an ended worker would leak
    return _watched(work, device, timeout, abort)
