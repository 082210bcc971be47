"""What the choice of speed-ups needs to know of the machine, before anything is loaded."""

import os
import re
import shutil
import subprocess
import sysconfig
from functools import cache
from importlib.util import find_spec
from typing import NamedTuple

import torch

from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.capabilities import GEFORCE_BLACKWELL, HOPPER

# The professional cards of the RTX 40 and 50 generations. They have the same compute capabilities as those.
PROFESSIONAL_NAMES = re.compile(r"\bL(4|20|40)S?\b|Ada Generation|RTX PRO")


class Hardware(NamedTuple):
    capability: tuple[int, int] | None  # the GPU's compute capability, or None on a CPU
    name: str = ""  # the GPU's
    compiler_problem: str | None = None  # why Triton cannot build its launchers

    @classmethod
    def here(cls, device: str) -> "Hardware":
        if device == "cpu":
            return cls(capability=None)
        capability = devices.capability(device)
        if capability is None:  # a dry run may name a GPU that this machine lacks
            return cls(HOPPER, compiler_problem=c_compiler_problem())
        problem = c_compiler_problem() if find_spec("triton") else "Triton is not installed"
        return cls(capability, devices.device_name(torch.device(device)), problem)

    @property
    def is_gpu(self) -> bool:
        return self.capability is not None

    def is_at_least(self, capability: tuple[int, int]) -> bool:
        return self.capability is not None and self.capability >= capability

    @property
    def is_hopper_or_its_successor(self) -> bool:
        """These data-centre GPUs have tensor-core instructions of their own. The others have Ampere's, extended."""
        return self.is_at_least(HOPPER) and not self.is_at_least(GEFORCE_BLACKWELL)

    @property
    def is_professional_rtx(self) -> bool:
        """These multiply in 16 bits and in fp8 twice as fast as their GeForce twins, from no faster memory."""
        return PROFESSIONAL_NAMES.search(self.name) is not None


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
