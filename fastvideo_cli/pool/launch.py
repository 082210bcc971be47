"""Start ranks on this machine, and end them all as soon as one fails."""

import multiprocessing
import os
import signal
import socket
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Connection, wait

import torch
import torch.distributed as dist

from fastvideo_cli.messages import LOST_PEER, Failure, explain

Abort = Callable[[Failure], None]  # reports a failure from any thread, which ends all ranks
Work = Callable[[Abort], int]


def launch(work: Work, ranks: int) -> int:
    """Run `work` on each of `ranks` new processes. Gives the highest status, or raises the first failure."""
    # Binding port 0 ourselves leaves no moment in which another job could take the port.
    listener = socket.create_server(("127.0.0.1", 0))
    port = listener.getsockname()[1]
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach())
    context = multiprocessing.get_context("spawn")
    workers = {}
    try:
        for rank in range(ranks):
            outcome, report = context.Pipe(duplex=False)
            process = context.Process(target=_serve, args=(work, rank, ranks, store.port, report))
            process.start()
            report.close()
            workers[outcome] = (rank, process)
        status, waiting = 0, set(workers)
        while waiting:
            for outcome in wait(waiting):  # type: ignore[assignment]
                waiting.remove(outcome)
                status = max(status, _read_outcome(outcome, *workers[outcome], workers))
        return status
    finally:
        for _, process in workers.values():
            process.kill()
            process.join()


def _read_outcome(outcome: Connection, rank: int, process: multiprocessing.process.BaseProcess, workers: dict) -> int:
    try:
        result = outcome.recv()
    except EOFError:
        process.join()
        code = process.exitcode or 0
        how = f"was killed by {signal.Signals(-code).name}" if code < 0 else f"exited with status {code}"
        hint = " The system may have run out of memory." if code == -signal.SIGKILL else ""
        raise Failure(f"Rank {rank} {how}.{hint}", 1) from None
    if isinstance(result, Failure):
        if result.status == LOST_PEER:  # the cause is on its way from another rank, unless that one hangs
            time.sleep(1)
            for other, (number, peer) in workers.items():
                if other is not outcome and other.poll():
                    _read_outcome(other, number, peer, {})
            raise Failure(result.text, 1)
        raise result if result.status == 2 else Failure(f"Rank {rank}: {result.text}", result.status)
    return result


def _serve(work: Work, rank: int, ranks: int, port: int, report: Connection) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(ranks), LOCAL_WORLD_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), TORCHELASTIC_USE_AGENT_STORE="True")
    if "OMP_NUM_THREADS" not in os.environ:
        torch.set_num_threads(max(1, torch.get_num_threads() // ranks))
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to answer
    orphan_watch = threading.Thread(target=_exit_with_parent, daemon=True)
    orphan_watch.start()
    try:
        report.send(work(report.send))
    except Exception as error:
        report.send(explain(error))
    # Staying until the parent ends us keeps our connections open, so no peer reports their loss as its own error.
    orphan_watch.join()


def _exit_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
    os._exit(1)
