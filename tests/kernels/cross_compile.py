"""Compile the Triton kernels for a GPU that is not here, through their real launch.

python tests/kernels/cross_compile.py            # every setting on every generation
python tests/kernels/cross_compile.py 90 120     # on these
"""

import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime import jit

from tile_attn.geometry import Tiling
from tile_attn.plan import Plan
from tile_attn.precision import PRECISIONS
from tile_attn.trials import with_random_mask
from tile_attn.triton_backend import correction_kernel, launch, paged_kernel
from tile_attn.triton_backend.configs import HEAD_DIMS, config_for, for_small_tiles, paged_config_for

SHARED_MEMORY = {80: 166_912, 86: 101_376, 89: 101_376, 90: 232_448, 100: 232_448, 120: 101_376}


@dataclass(frozen=True)
class Build:
    name: str
    registers: int
    spilled: int
    shared: int
    ptx: str
    serialised: bool
    """Whether ptxas waits for each wgmma instruction, and not once for a whole matrix product."""


@contextmanager
def compiling_for(arch):
    """Launches compile for `arch`, specialised on their arguments as usual, and do not run."""
    kernels, run = [], jit.JITFunction.run
    gpu = SimpleNamespace(
        get_current_device=lambda: arch,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", arch, 32),
    )

    def compile_only(self, *args, grid, warmup, **kwargs):
        kernels.append(run(self, *args, grid=grid, warmup=True, **kwargs))

    with patch.object(jit, "driver", SimpleNamespace(active=gpu)), patch.object(jit.JITFunction, "run", compile_only):
        yield kernels


def builds(arch, config, precision, head_dim=128, dtype=torch.bfloat16):
    """Every kernel of one call. The attention kernel is the last."""
    q, k, v = torch.zeros(1, 1000, 3, 2, head_dim, dtype=dtype).unbind(2)
    plan = Plan(Tiling((3, 8, 40), (6, 8, 8)), ((1, 1, 3), (1, 1, 1)), text_queries=40, text_keys=(30,))
    with compiling_for(arch) as kernels:
        launch.attend(q, k, v, plan, config, precision, k[:, :1])
    return [describe(kernel) for kernel in kernels]


def correction_build(arch, head_dim=128, dtype=torch.bfloat16):
    plan = with_random_mask(Plan(Tiling((3, 8, 40), (6, 8, 8)), ((1, 1, 1),) * 2), head_dim, torch.device("cpu"))
    q, out = torch.zeros(2, 1, 960, 2, head_dim, dtype=dtype)
    with compiling_for(arch) as kernels:
        correction_kernel.correct(q, *(x.to(dtype) for x in plan.mask.means), out, torch.zeros(1, 960, 2), plan)
    return describe(kernels[0])


def paged_build(arch, page_size, causal, head_dim=128, dtype=torch.bfloat16):
    q, pages = torch.zeros(1, 200, 2, head_dim, dtype=dtype), torch.zeros(2, page_size, 2, head_dim, dtype=dtype)
    table, lengths = torch.zeros(1, 2, dtype=torch.int32), torch.zeros(1, dtype=torch.int32)
    with compiling_for(arch) as kernels:
        paged_kernel.attend(q, pages, pages, table, lengths, causal, paged_config_for(divmod(arch, 10)))
    return describe(kernels[0])


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        hopper, disassemble = "wgmma" in kernel.asm["ptx"], [triton.knobs.nvidia.nvdisasm.path, "-c", file.name]
        code = subprocess.check_output(disassemble, text=True, stderr=subprocess.DEVNULL) if hopper else ""
    registers, stack, local = (int(re.search(rf"{field}:(\d+)", usage)[1]) for field in ("REG", "STACK", "LOCAL"))
    serialised = hopper and code.count("WARPGROUP.DEPBAR") >= code.count("GMMA")
    return Build(kernel.name, registers, stack + local, kernel.metadata.shared, kernel.asm["ptx"], serialised)


def report(arch, kernels, *setting):
    """Print a line on the last kernel, and return whether all fit."""
    last = kernels[-1]
    fits = all(not build.spilled and build.shared <= SHARED_MEMORY[arch] for build in kernels) and not last.serialised
    usage = f"{last.registers} registers, {last.spilled} bytes spilled, {last.shared} shared"
    print("ok  " if fits else "FAIL", f"sm_{arch}", *setting, usage, flush=True)
    return fits


def main(archs):
    failed = False
    for arch, head_dim, dtype in product(archs, HEAD_DIMS, (torch.bfloat16, torch.float16)):
        for precision, small_tiles in product(PRECISIONS, (False, True)):
            if "fp8" not in PRECISIONS[precision] or arch >= 89:
                config = config_for(divmod(arch, 10), precision)
                config = for_small_tiles(config) if small_tiles else config
                kernels = [correction_build(arch, head_dim, dtype), *builds(arch, config, precision, head_dim, dtype)]
                failed |= not report(arch, kernels, precision, head_dim, dtype, tuple(config))
        for page_size, causal in product((16, 4680), (False, True)):
            kernels = [paged_build(arch, page_size, causal, head_dim, dtype)]
            failed |= not report(arch, kernels, f"pages of {page_size}, {causal=}", head_dim, dtype)
    return failed


if __name__ == "__main__":
    sys.exit(main([int(arch) for arch in sys.argv[1:]] or SHARED_MEMORY))
