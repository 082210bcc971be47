"""The package flash-attn, in versions 2, 3 and 4."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache
from typing import Any

from torch import Tensor

from .dense import Result
from .optional import Broken, Unusable, optional_module

MODULES = {2: "flash_attn", 3: "flash_attn_interface", 4: "flash_attn.cute"}


@dataclass(frozen=True)
class Flash:
    version: int
    function: Callable[..., Any]

    def __call__(self, q: Tensor, k: Tensor, v: Tensor, return_lse: bool, **options: Any) -> Result:
        if return_lse:
            options["return_lse" if self.version == 4 else "return_attn_probs"] = True
        result = self.function(q, k, v, **options)
        # Version 4 returns a tuple even when no log-sum-exp is asked for.
        out, *rest = result if isinstance(result, tuple) else (result,)
        return out, rest[0].transpose(1, 2) if return_lse else None


@cache
def installed() -> tuple[dict[int, Flash], Broken | None]:
    """The versions that import, and the failure of one that does not."""
    versions, failure = {}, None
    for version, name in MODULES.items():
        try:
            # With version 4 alone, `flash_attn` is an empty namespace.
            if function := getattr(optional_module(name), "flash_attn_func", None):
                versions[version] = Flash(version, function)
        except Broken as error:
            failure = failure or error
    return versions, failure


def require() -> None:
    versions, failure = installed()
    if not versions:
        raise failure or Unusable("flash-attn is not installed")


def kernel(capability: tuple[int, int]) -> Flash:
    """The fastest installed version for a GPU generation."""
    versions, failure = installed()
    wanted = {9: (3, 4, 2), 10: (4, 2), 11: (4, 2)}.get(capability[0], (2, 4))
    for version in wanted:
        if version in versions:
            return versions[version]
    raise failure or Unusable("flash-attn 3 runs only on Hopper, and neither version 2 nor 4 is installed")
