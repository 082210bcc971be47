"""Which files each expert is made from. Reading a recipe checks them, and loads no weights."""

import re
from collections import defaultdict
from pathlib import Path

import torch

from fastvideo_cli.messages import InputError, flag, notice
from fastvideo_cli.models.checkpoint import Checkpoint, hub_error
from fastvideo_cli.parallel import devices
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.weights.build import WeightSpec, check_shapes, empty_model
from fastvideo_cli.weights.files import folder_weights
from fastvideo_cli.weights.hub import fetch_file
from fastvideo_cli.weights.lora import LoraDelta, read_lora
from fastvideo_cli.weights.names import Names
from fastvideo_cli.weights.packed import FP8, QuantizedWeight
from fastvideo_cli.weights.single_file import file_weights

FILE_SETTINGS = ("transformer_path", "transformer_path_2", "lora_path", "lora_path_2")
HUB_FILE = re.compile(
    r"(?:https://huggingface\.co/)?(\w[\w.-]*/\w[\w.-]*)/(?:(?:resolve|blob)/([^/]+)/)?([^?]+)(?:\?.*)?"
)
Files = dict[str, list[Path]]  # by setting


def sources(settings: Settings, name: str) -> tuple[str, ...]:
    value = getattr(settings, name) or ()
    return (value,) if isinstance(value, str) else value


def locate(source: str, setting: str, fetch: bool) -> Path | None:
    """A local file, or one on the Hub as owner/repo/file or by its page's address."""
    kinds = (".safetensors",) if setting.startswith("lora") else (".safetensors", ".gguf")
    hub = None if Path(source).is_file() else HUB_FILE.fullmatch(source)
    if not (hub or Path(source).is_file()):
        raise InputError(
            f"{flag(setting)} {source} is no file. Give a path, or a Hub file as owner/repo/name.safetensors."
        )
    if not (hub[3] if hub else source).lower().endswith(kinds):
        raise InputError(f"{flag(setting)} {source} must be a {' or '.join(kinds)} file. Pickles are never loaded.")
    if hub and not fetch:
        notice(f"Not checked: {source}, which is on the Hub.")
        return None
    try:
        return fetch_file(hub[1], hub[3], hub[2]) if hub else Path(source)
    except Exception as error:  # the Hub's client raises its HTTP library's errors too
        raise hub_error(source, error) from None


def read_weight_spec(expert: str, checkpoint: Checkpoint, settings: Settings, files: Files) -> WeightSpec:
    assert checkpoint.folder
    config, number = checkpoint.configs[expert], expert.removeprefix("transformer")
    names = Names(empty_model(config))
    single = files.get(f"transformer_path{number}")
    weights = file_weights(single[0], names) if single else folder_weights(checkpoint.folder / expert)
    check_shapes(names.shapes, weights)
    if settings.shard_weights and torch.__version__ < "2.13":  # whose FSDP takes only floating-point tensors
        is_gguf = single and single[0].suffix.lower() == ".gguf"
        if settings.linear_precision == "int8" or (is_gguf and settings.linear_precision == "exact"):
            raise InputError("--shard-weights needs torch 2.13 or later for int8 or GGUF weights. fp8 ones work.")

    if settings.compile and not devices.compiles_fp8(settings.device):
        stored = (value.data.dtype for value in weights.open().values() if isinstance(value, QuantizedWeight))
        if settings.weight_dtype == "fp8" or FP8 in stored:
            raise InputError("On this GPU, --compile with fp8 weights needs torch 2.13 or later. Drop one of them.")

    paths = files.get(f"lora_path{number}", [])
    changes: dict[str, list[LoraDelta]] = defaultdict(list)
    applied = []
    for path, scale in zip(paths, getattr(settings, f"lora_scale{number}") or [1.0] * len(paths)):
        lora = read_lora(path, scale, names, expert)
        for name, more in lora.changes.items():
            changes[name] += more
        applied.append(f"{path.name} at {scale:g}")
        if lora.unused:
            notice(
                f"Not applied, of {path.name}: {len(lora.unused)} key(s) that fit nothing here: "
                f"{_kinds_of(lora.unused)}."
            )
    if "transformer_2" in checkpoint.configs and files.keys() & {"lora_path", "lora_path_2"}:
        which = "second expert (low noise)" if number else "first expert (high noise)"
        notice(
            f"The {which} gets "
            f"{', '.join(applied) or f'no LoRA; give it one with --lora-path{number}'.replace('_', '-')}."
        )
    return WeightSpec(config, weights, changes)


def _kinds_of(keys: list[str]) -> str:
    """One key for all those that differ only in their block."""
    kinds = list({re.sub(r"[0-9]+", "", key): key for key in reversed(keys)}.values())[::-1]
    return ", ".join(kinds[:8]) + (" and others" if len(keys) > len(kinds[:8]) else "")
