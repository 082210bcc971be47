"""The precisions of attention, each as the formats of its two matrix products."""

from typing import Literal, NamedTuple


class Formats(NamedTuple):
    """The 8-bit format of each product's operands. None stands for the inputs' own dtype."""

    scores: Literal["int8", "fp8"] | None = None
    """The format of q and k."""
    values: Literal["fp8"] | None = None
    """The format of the probabilities and v."""


PRECISIONS = {
    "exact": Formats(),
    "int8": Formats(scores="int8"),
    "fp8": Formats(scores="fp8", values="fp8"),
    "int8-fp8": Formats(scores="int8", values="fp8"),
}


def check_precision(name: str) -> None:
    if name not in PRECISIONS:
        raise ValueError(f"Unknown attention precision {name!r}. Choose from: {', '.join(PRECISIONS)}.")
