"""LoRA files, read as changes to the model's tensors."""

import json
import re
from collections import defaultdict
from dataclasses import dataclass
from math import sqrt
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from fastvideo_cli.messages import InputError
from fastvideo_cli.weights.files import check_tensor_file
from fastvideo_cli.weights.names import PREFIX, Names

ROLES = {
    "down": r"lora(_A|_down|\.down)(\.[\w-]+)?\.weight",
    "up": r"lora(_B|_up|\.up)(\.[\w-]+)?\.weight",
    "alpha": r"alpha",
    "weight": r"diff",
    "bias": r"diff_b|lora_B\.bias",
}
KEY = re.compile(r"(?P<module>.+?)\.(" + "|".join(f"(?P<{role}>{pattern})" for role, pattern in ROLES.items()) + ")")


@dataclass(frozen=True)
class LoraDelta:
    """Adds `scale * up @ down`, or `scale * up` where there is no `down`."""

    scale: float
    up: Tensor
    down: Tensor | None = None

    def factors(self, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        up = (self.scale * self.up.to(device, torch.float32)).to(dtype).flatten(1)
        if self.down is None:
            return up, torch.eye(up.shape[1], device=device, dtype=dtype)
        return up, self.down.to(device, dtype, copy=True).flatten(1)

    def add_to(self, value: Tensor) -> None:
        if self.down is None:
            value.add_(self.up.to(value), alpha=self.scale)
        else:
            value.view(len(value), -1).addmm_(*self.factors(value.device, value.dtype))

    def fits(self, shape: torch.Size) -> bool:
        if self.down is None:
            return self.up.shape == shape
        return self.up.shape[:2] == (shape[0], len(self.down)) and self.down[0].numel() == shape[1:].numel()


@dataclass(frozen=True)
class Lora:
    changes: dict[str, list[LoraDelta]]  # by the name of the model's tensor
    unused: list[str]  # keys of the file


def _stated_scale(config: dict[str, Any], module: str, rank: int) -> float:
    """diffusers and peft keep alpha in the file's metadata."""
    patterns = config.get("alpha_pattern") or {}
    alpha = next(
        (value for name, value in patterns.items() if f".{module}".endswith(f".{name}")), config.get("lora_alpha")
    )
    return 1.0 if alpha is None else alpha / (sqrt(rank) if config.get("use_rslora") else rank)


def read_lora(path: Path, scale: float, names: Names, expert: str) -> Lora:
    check_tensor_file(path)
    tensors = load_file(path)
    try:
        metadata = json.loads((safe_open(path, "pt").metadata() or {}).get("lora_adapter_metadata", "{}"))
        config = {PREFIX.sub("", name): value for name, value in metadata.items()}
    except (ValueError, AttributeError):
        raise InputError(f"The LoRA {path} has damaged metadata, so its strength is unknown.") from None
    # One file may hold a LoRA for each expert.
    other = "transformer_2." if expert == "transformer" else "transformer."
    both = all(any(key.startswith(prefix) for key in tensors) for prefix in ("transformer.", "transformer_2."))
    modules: dict[str, dict[str, str]] = defaultdict(dict)
    for key in tensors:
        if (match := KEY.fullmatch(key)) and not (both and key.startswith(other)):
            modules[match["module"]][next(role for role in ROLES if match[role])] = key

    changes: dict[str, list[LoraDelta]] = defaultdict(list)
    used: set[str] = set()

    def add(name: str, up: Tensor, down: Tensor | None, strength: float, keys: list[str]) -> None:
        placed = {own: LoraDelta(scale * strength, rows, down) for own, rows in names.place(name, up).items()}
        if placed and all(change.fits(names.shapes[own]) for own, change in placed.items()):
            for own, change in placed.items():
                changes[own].append(change)
            used.update(keys)

    for module, keys in modules.items():
        strength = 1.0
        if "up" in keys and "down" in keys and tensors[keys["down"]].ndim > 1 and (rank := len(tensors[keys["down"]])):
            stated = _stated_scale(config, module, rank)
            strength = tensors[keys["alpha"]].item() / rank if "alpha" in keys else stated
            pair = [keys[role] for role in ("up", "down", "alpha") if role in keys]
            add(f"{module}.weight", tensors[keys["up"]], tensors[keys["down"]], strength, pair)
        for leaf in keys.keys() & {"weight", "bias"}:
            add(
                f"{module}.{leaf}", tensors[keys[leaf]], None, strength if "lora_B" in keys[leaf] else 1.0, [keys[leaf]]
            )
    if not changes:
        raise InputError(
            f"No key of the LoRA {path} fits this model, by name and shape. Its first is "
            f"{min(tensors, default='missing')}. It may be made for another model or size."
        )
    return Lora(changes, sorted(tensors.keys() - used))
