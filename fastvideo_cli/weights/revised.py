"""The corrections in reading weights that a video depends on, told from the files' headers."""

import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from torch import Tensor

from fastvideo_cli.messages import InputError
from fastvideo_cli.models.checkpoint import WEIGHTED, Checkpoint, components_of
from fastvideo_cli.models.family import EXPERTS
from fastvideo_cli.settings.revisions import revision
from fastvideo_cli.weights.components import is_quantized_by_library
from fastvideo_cli.weights.files import map_tensors
from fastvideo_cli.weights.fp8 import scale_names
from fastvideo_cli.weights.hub import missing_files, remote_tensor_names
from fastvideo_cli.weights.lora import group_by_module
from fastvideo_cli.weights.lora_alpha import read_alphas
from fastvideo_cli.weights.lora_experts import serves_second_too
from fastvideo_cli.weights.names import are_for_both_experts, names_of_expert

MODULATION_KEY = re.compile(r"(\.diff_m|(modulation|scale_shift_table)\.diff)$")


def folder_revisions(checkpoint: Checkpoint, replacements: Mapping[str, Sequence[Path]]) -> dict[str, str]:
    """Return the revisions of a model's folders. `replacements` are the user's weights, by component."""
    for name, component in components_of(checkpoint.configs["model_index"]).items():
        if name in replacements:
            is_scaled = any(_has_scales(name, path) for path in replacements[name] if path.is_dir())
        elif not (name.startswith(WEIGHTED) and checkpoint.folder and component.folder):
            continue
        else:
            is_declared = name in EXPERTS and "quantization_config" in checkpoint.configs.get(name, {})
            is_scaled = is_declared or _has_scales(name, checkpoint.folder / component.folder)
            is_scaled = is_scaled or _has_scales_on_hub(checkpoint, name, replacements.keys())
        if is_scaled:
            return revision("reading a folder's fp8 scales")
    return {}


def _has_scales(component: str, folder: Path) -> bool:
    if component not in EXPERTS and is_quantized_by_library(folder):
        return False
    for path in folder.glob("[!.]*.safetensors"):
        with suppress(InputError):  # a damaged file is reported if it is one that is loaded
            if scale_names(map_tensors(path)):
                return True
    return False


def _has_scales_on_hub(checkpoint: Checkpoint, component: str, replaced: Collection[str]) -> bool:
    """Look into the files that are still to be downloaded, so that the key is the same afterwards."""
    if not checkpoint.revision or checkpoint.hub_failure:
        return False
    folder = components_of(checkpoint.configs["model_index"])[component].folder
    if component not in EXPERTS and checkpoint.configs.get(component, {}).get("quantization_config"):
        return False
    _, missing = missing_files(checkpoint, replaced)
    names = [name for name in missing if name.startswith(f"{folder}/") and name.endswith(".safetensors")]
    return any(scale_names(remote_tensor_names(checkpoint, name)) for name in names)


def lora_revisions(files: Mapping[str, Sequence[Path]]) -> dict[str, str]:
    """Return the revisions of the LoRAs that are named for each of a model's experts."""
    revisions: dict[str, str] = {}
    for expert, paths in files.items():
        for path in paths:
            tensors = map_tensors(path)
            is_shared = "transformer_2" in files and serves_second_too(path, files["transformer_2"])
            if is_shared or _has_nested_experts(tensors, expert):
                revisions |= revision("dividing a LoRA between the experts")
            if any(map(MODULATION_KEY.search, names_of_expert(tensors, expert))):
                revisions |= revision("applying a LoRA's modulation")
            if _has_layers_cut_to_other_ranks(path, tensors, expert):
                revisions |= revision("weighting a LoRA's layers of other ranks")
    return revisions


def _has_nested_experts(keys: Collection[str], expert: str) -> bool:
    """Return whether the expert's half takes more to find than `transformer.` and `transformer_2.` at the start."""
    if not are_for_both_experts(keys) or {"transformer", "transformer_2"} <= {key.partition(".")[0] for key in keys}:
        return False
    return expert == "transformer" or not any("transformer_1." in key for key in keys)


def _has_layers_cut_to_other_ranks(path: Path, tensors: Mapping[str, Tensor], expert: str) -> bool:
    alphas = read_alphas(path, expert, tensors)
    if not alphas.is_full_strength:
        return False
    modules = group_by_module(names_of_expert(tensors, expert)).values()
    downs = [keys["down"] for keys in modules if "down" in keys and "alpha" not in keys]
    return any(tensors[key].shape[:1] != (alphas.default,) for key in downs)
