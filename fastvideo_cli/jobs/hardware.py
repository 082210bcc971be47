"""What the choice of speed-ups needs to know of the machine, before anything is loaded."""

import os
import shutil
import subprocess
import sysconfig
from functools import cache
from typing import NamedTuple

from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.capabilities import GEFORCE_BLACKWELL, HOPPER


class Hardware(NamedTuple):
    capability: tuple[int, int] | None  # the GPU's compute capability, or None on a CPU
    compiler_problem: str | None = None  # why Triton cannot build its launchers

    @classmethod
    def here(cls, device: str) -> "Hardware":
        if device == "cpu":
            return cls(capability=None)
        capability = devices.capability(device) or HOPPER  # a dry run may name a GPU that this machine lacks
        return cls(capability, c_compiler_problem())

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    def is_at_least(self, capability: tuple[int, int]) -> bool:
        return self.capability is not None and self.capability >= capability

    @property
    def is_hopper_or_its_successor(self) -> bool:
        """These data-centre GPUs have tensor-core instructions of their own. The others have Ampere's, extended."""
        return self.is_at_least(HOPPER) and not self.is_at_least(GEFORCE_BLACKWELL)


@cache
def c_compiler_problem() -> str | None:
    """Return why the compiler that Triton would take cannot build a Python extension, or None if it can."""
    compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
    if not compiler or not shutil.which(compiler):
        return f"there is no C compiler at CC={compiler}" if compiler else "there is no C compiler (install gcc)"
    headers = sysconfig.get_path("include", "posix_prefix")
    command = [compiler, "-fsyntax-only", "-I", headers, "-x", "c", "-"]
    if subprocess.run(command, input=b"#include <Python.h>\n", capture_output=True).returncode:
        return f"{compiler} cannot compile with Python.h (install Python's headers, such as python3-dev)"
    return None
