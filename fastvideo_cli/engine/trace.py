"""`--trace`: a profiler trace that Perfetto opens."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

import torch

from fastvideo_cli.outputs.files import atomic
from fastvideo_cli.parallel.mesh import Group


@contextmanager
def traced(path: str | None, key: str, ranks: Group) -> Iterator[None]:
    """Of the first rank."""
    if path is None:
        yield
        return
    profile = torch.profiler.profile()
    with profile if ranks.rank == 0 else nullcontext():
        if ranks.rank == 0:
            profile.add_metadata("key", key)
        yield

    def export() -> None:
        with atomic(Path(path)) as partial:
            profile.export_chrome_trace(str(partial))

    ranks.run_on_rank0(export)
