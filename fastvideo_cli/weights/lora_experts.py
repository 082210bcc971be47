"""Files that hold a LoRA for each of Wan 2.2's experts."""

from collections.abc import Iterable
from pathlib import Path

from fastvideo_cli.weights.files import map_tensors
from fastvideo_cli.weights.names import are_for_both_experts


def serves_second_too(lora: Path, named_for_second: Iterable[Path]) -> bool:
    """Return whether the second expert takes its half of a file that was named only for the first."""
    is_named_for_both = lora.resolve() in {path.resolve() for path in named_for_second}
    return not is_named_for_both and are_for_both_experts(map_tensors(lora))
