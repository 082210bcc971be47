"""Tensor names as a model's authors, ComfyUI and the trainers write them, turned into diffusers' names."""

import re
from collections.abc import Callable, Container
from contextlib import suppress
from itertools import product

from torch import Tensor, nn

WRAPPER_PREFIX = re.compile(
    r"^((base_model\.)?model\.|diffusion_model\.|(pipe\.)?(transformer|transformer_2|dit)\.|lora_unet_|lora_transformer_)+"
)
MAX_UNDERSCORES = 6  # each one doubles the spellings to try


class NameConverter:
    """For one model, by diffusers' own converter for single files."""

    def __init__(self, model: nn.Module) -> None:
        from diffusers.loaders.single_file_model import SINGLE_FILE_LOADABLE_CLASSES

        self.shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self.keep_only(self.shapes)
        loader = SINGLE_FILE_LOADABLE_CLASSES.get(type(model).__name__, {})
        self._to_diffusers: Callable[[dict[str, Tensor]], dict[str, Tensor]] = loader.get("checkpoint_mapping_fn", dict)

    def keep_only(self, names: Container[str]) -> None:
        """Forget the model's other tensors."""
        self.shapes = {name: shape for name, shape in self.shapes.items() if name in names}
        self._by_underscored_name = {name.replace(".", "_"): name for name in self.shapes}

    def convert(self, name: str, tensor: Tensor) -> dict[str, Tensor]:
        """The model's tensors that this one supplies: none, one, or several if it is fused, like a qkv weight."""
        name = WRAPPER_PREFIX.sub("", name)
        if target := self._by_underscored_name.get(name.replace(".", "_")):
            return {target: tensor}
        for spelling in _spellings(name):
            with suppress(RuntimeError, ValueError):  # the tensor does not split as one of that name would
                converted = self._to_diffusers({spelling: tensor})
                if converted and converted.keys() <= self.shapes.keys():
                    return converted
        return {}


def _spellings(name: str) -> list[str]:
    """Kohya's trainers write a module's dots as underscores, so each underscore may have been either."""
    module, _, attribute = name.rpartition(".")
    if not module or "." in module:
        return [name]
    with_dotted_indices = re.sub(r"_([0-9]+)(_|$)", r".\1.", module).rstrip(".")
    first_word, *later_words = with_dotted_indices.split("_")
    if len(later_words) > MAX_UNDERSCORES:
        return [name]
    spellings = []
    for separators in product("_.", repeat=len(later_words)):
        rest = "".join(separator + word for separator, word in zip(separators, later_words))
        spellings.append(f"{first_word}{rest}.{attribute}")
    return spellings
