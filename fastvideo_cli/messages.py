"""What the product tells its user: two kinds of error, and notices."""

import logging
import os
import re
from traceback import format_tb

log = logging.getLogger("fastvideo_cli")
# Of several exchanges in flight, one times out, and gloo closes the others.
GLOO_TIMEOUT = r"Timed out waiting \d+ms|timeout caused pair closure"
LOST_PEER = 3  # the status of a failure that only follows from another rank's; it becomes 1
# What the CPU's allocator, the CUDA runtime, cuBLAS and cuDNN say, in errors whose type does not show it.
OUT_OF_MEMORY = re.compile(
    r"can't allocate memory|CUDA[\w \]]*: out of memory|CU(BLAS|DNN)_STATUS_\w*ALLOC(ATION)?_FAILED", re.IGNORECASE
)


class InputError(ValueError):
    """Something the user gave cannot work. The command exits with status 2."""


class RunError(RuntimeError):
    """A failure while running, whose message explains it. The command exits with status 1."""


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def notice(message: str) -> None:
    """Say something that every rank finds out, once."""
    if is_first_rank():
        log.warning(message)


def flag(setting: str) -> str:
    return "--" + setting.replace("_", "-")


def times(*sizes: int) -> str:
    return " × ".join(map(str, sizes))


class Failure(RunError):
    """An error put into words, with its exit status. It can travel from a worker to the command."""

    def __init__(self, text: str, status: int) -> None:
        super().__init__(text, status)
        self.text, self.status = text, status

    def __str__(self) -> str:
        return self.text


def is_out_of_memory(error: Exception) -> bool:
    return type(error).__name__.endswith("MemoryError") or OUT_OF_MEMORY.search(str(error)) is not None


def explain(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, InputError | RunError | OSError):
        return Failure(str(error), 2 if isinstance(error, InputError) else 1)
    if isinstance(error, RuntimeError) and re.search(GLOO_TIMEOUT, str(error)):
        return Failure("A rank hangs: the others waited longer than --timeout for it, and have stopped.", LOST_PEER)
    if isinstance(error, RuntimeError) and re.search(r"Connection (closed|reset) by peer|Broken pipe", str(error)):
        return Failure("Another rank has ended. Its own output says why, unless it was killed.", LOST_PEER)
    if is_out_of_memory(error):
        return Failure(f"Out of memory. `fastvideo plan`, with the same settings, shows what would fit.\n{error}", 1)
    return Failure(
        f"{type(error).__name__}: {error}\n\nIt arose here:\n{''.join(format_tb(error.__traceback__, -12))}", 1
    )
