"""Launch settings for each GPU generation. Each of them compiles without spills and within its shared memory."""

from typing import NamedTuple

HEAD_DIMS = (64, 128)


class Config(NamedTuple):
    block_m: int
    block_n: int
    warps: int
    stages: int
    descriptors: bool = False
    """Load through tensor descriptors (TMA), not through pointers."""


def config_for(capability: tuple[int, int], precision: str) -> Config:
    """Hopper's were within 3% of the fastest timed on an H200. The others have only been compiled."""
    if capability[0] == 9:
        # Two small programs fit on a multiprocessor, where one's softmax overlaps the other's matrix products.
        return Config(64, 128, 4, 3, True) if precision == "fp8" else Config(128, 128, 8, 3, True)
    if capability[0] in (10, 11):
        return Config(128, 64, 8, 3, True)
    if capability[0] == 8 and precision == "exact":
        return Config(64, 64, 4, 2)
    return Config(128, 32, 8, 4 if capability[0] == 12 and precision == "fp8" else 3)
