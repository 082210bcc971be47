"""Start ranks on this machine, and end them all as soon as one fails."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import NamedTuple

import torch
import torch.distributed as dist

from fastvideo_cli.messages import EXIT_BAD_INPUT, EXIT_FAILURE, EXIT_OK, LOST_PEER, Failure, explain

Abort = Callable[[Failure], None]  # reports a failure from any thread, which ends all ranks
Work = Callable[[Abort], int]

HOST = "127.0.0.1"
CAUSE_WAIT_SECONDS = 1  # after a rank reports a lost peer, for that peer's own failure to arrive


class Worker(NamedTuple):
    rank: int
    process: BaseProcess
    outcome: Connection  # receives its exit status or its Failure


def launch(work: Work, ranks: int) -> int:
    """Run `work` on each of `ranks` new processes. Gives the highest status, or raises the first failure."""
    store = _start_store()
    workers = []
    try:
        for rank in range(ranks):
            workers.append(_start_worker(work, rank, ranks, store.port))
        return _wait_for(workers)
    finally:
        for worker in workers:
            worker.process.kill()
            worker.process.join()


def _start_store() -> dist.TCPStore:
    # Binding port 0 ourselves leaves no moment in which another job could take the port.
    listener = socket.create_server((HOST, 0))
    _, port = listener.getsockname()
    return dist.TCPStore(HOST, port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())


def _start_worker(work: Work, rank: int, ranks: int, port: int) -> Worker:
    context = multiprocessing.get_context("spawn")
    outcome, report = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(work, rank, ranks, port, report))
    process.start()
    report.close()  # so that the worker's death closes the pipe
    return Worker(rank, process, outcome)


def _wait_for(workers: list[Worker]) -> int:
    status = EXIT_OK
    running: dict[object, Worker] = {worker.outcome: worker for worker in workers}
    while running:
        for outcome in wait([worker.outcome for worker in running.values()]):
            worker = running.pop(outcome)
            peers = [other for other in workers if other is not worker]
            status = max(status, _read_status(worker, peers))
    return status


def _read_status(worker: Worker, peers: list[Worker]) -> int:
    """The worker's exit status. Raises its failure, or that of a peer which caused it."""
    try:
        outcome = worker.outcome.recv()
    except EOFError:
        raise _explain_death(worker) from None
    if not isinstance(outcome, Failure):
        return outcome
    if outcome.status == EXIT_BAD_INPUT:
        raise outcome
    if outcome.status != LOST_PEER:
        raise Failure(f"Rank {worker.rank}: {outcome.text}", outcome.status)

    time.sleep(CAUSE_WAIT_SECONDS)
    for peer in peers:
        if peer.outcome.poll():
            _read_status(peer, peers=[])
    raise Failure(outcome.text, EXIT_FAILURE)  # no cause came, as when the peer hangs


def _explain_death(worker: Worker) -> Failure:
    worker.process.join()
    code = worker.process.exitcode or 0
    how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
    hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
    return Failure(f"Rank {worker.rank} {how}.{hint}", EXIT_FAILURE)


def _serve(work: Work, rank: int, ranks: int, port: int, report: Connection) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR=HOST, MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    orphan_watch = threading.Thread(target=_exit_with_parent, daemon=True)
    orphan_watch.start()
    try:
        status = work(report.send)
        report.send(status)
    except Exception as error:
        report.send(explain(error))
    # Staying until the parent ends us keeps our connections open, so no peer reports their loss as its own error.
    orphan_watch.join()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(EXIT_FAILURE)
