"""`--config fast` and `fastest`: of an add-on preset's settings, take those that help this model on this device."""

from collections.abc import Iterator
from typing import NamedTuple

from fastvideo_cli.jobs.hardware import Hardware
from fastvideo_cli.messages import flag, notice
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel.capabilities import ADA, AMPERE
from fastvideo_cli.settings.overrides import Overrides, merge, uses_stale_kv
from tile_attn.triton_backend.configs import HEAD_DIMS

SPARSE_ATTENTION = ("attention", "density", "tile_score", "dense_steps")
EIGHT_BITS = ("attention_precision", "linear_precision")
GPU_ONLY = (*EIGHT_BITS, "compile", "vae_dtype")
FEWEST_STEPS_TO_CACHE = 10
NARROWEST_FOR_SLOW_MEMORY = 3072  # channels; `fastvideo plan` puts an L40S's break-even between 2240 and this


class LeftOut(NamedTuple):
    names: tuple[str, ...]
    reason: str


def apply_add_on(overrides: Overrides, family: Family, hardware: Hardware, keeps_attention: bool) -> Overrides:
    if "add_on" not in overrides:
        return overrides
    name, offered = overrides["add_on"]
    offered = _with_formats_for(hardware, offered, has_fp8_weights=overrides.get("weight_dtype") == "fp8")

    omissions = []
    obstacles = [
        *_of_device(hardware, offered),
        *_of_model_on_device(family, hardware),
        *_of_model(overrides, family, keeps_attention),
        *_of_settings(overrides, offered),
    ]
    for names, reason in obstacles:
        if dropped := {setting: offered.pop(setting) for setting in names if setting in offered}:
            omissions.append(f"{_as_flags(dropped)}, since {reason}")
    text = f"--config {name} adds {_as_flags(offered) or 'nothing'}."
    notice(f"{text} Left out: {'; '.join(omissions)}." if omissions else text)
    if hardware.compiler_problem and "compile" not in overrides:
        offered["compile"] = False  # or the default would try it, and say the same again
    return merge(overrides, {"add_on": None}, offered)


def _with_formats_for(hardware: Hardware, offered: Overrides, has_fp8_weights: bool) -> Overrides:
    """Return the offered settings with this GPU's fastest 8-bit formats in place of fp8, which is Hopper's."""
    if not hardware.is_gpu or hardware.is_hopper_or_its_successor:
        return dict(offered)
    has_fp8 = hardware.is_at_least(ADA)
    formats = {
        "linear_precision": "fp8" if has_fp8 and (has_fp8_weights or hardware.is_professional_rtx) else "int8",
        "attention_precision": "int8-fp8" if has_fp8 else "int8",
    }
    return {name: formats[name] if value == "fp8" else value for name, value in offered.items()}


def _as_flags(settings: Overrides) -> str:
    return " ".join(flag(name) if value is True else f"{flag(name)} {value}" for name, value in settings.items())


def _of_device(hardware: Hardware, offered: Overrides) -> Iterator[LeftOut]:
    if not hardware.is_gpu:
        yield LeftOut(GPU_ONLY, "these are chosen for GPUs")
    if not hardware.is_at_least(AMPERE):
        yield LeftOut((*EIGHT_BITS, "vae_dtype"), "this GPU is too old")
    if hardware.compiler_problem:
        yield LeftOut((*EIGHT_BITS, "compile"), hardware.compiler_problem)
    if offered.get("attention_precision") == "int8-fp8":
        if not hardware.is_at_least(ADA):
            yield LeftOut(("attention_precision",), "this GPU has no fp8")
        if hardware.is_hopper_or_its_successor:
            yield LeftOut(("attention_precision",), "flash-attn 4 is as fast in 16 bits on this GPU")


def _of_model_on_device(family: Family, hardware: Hardware) -> Iterator[LeftOut]:
    if hardware.is_professional_rtx and family.heads * family.head_dim < NARROWEST_FOR_SLOW_MEMORY:
        yield LeftOut(("linear_precision",), "on this GPU, rounding costs more than so narrow a model's products save")


def _of_model(overrides: Overrides, family: Family, keeps_attention: bool) -> Iterator[LeftOut]:
    if family.linear_attention:
        yield LeftOut((*SPARSE_ATTENTION, "attention_precision"), f"{family.name} has linear attention")
    if keeps_attention or overrides.get("attention") == "vsa":
        yield LeftOut(SPARSE_ATTENTION, "this checkpoint keeps the attention that it was trained with")
    if family.head_dim not in HEAD_DIMS:
        yield LeftOut(("attention_precision",), f"no 8-bit kernel takes a head size of {family.head_dim}")
    if not family.fp32_vae:
        yield LeftOut(("vae_dtype",), "this VAE does not default to fp32")
    if family.takes_control:
        yield LeftOut(("cache_threshold",), "control hints are added between the blocks")
    steps = len(overrides.get("timesteps", ())) or (family.defaults | overrides)["num_inference_steps"]
    if steps < FEWEST_STEPS_TO_CACHE or family.layers < 2:
        yield LeftOut(("cache_threshold",), "there are too few steps or blocks to skip any")


def _of_settings(overrides: Overrides, offered: Overrides) -> Iterator[LeftOut]:
    backend = overrides.get("attention_backend", "auto")
    if "chunk_frames" in overrides:
        yield LeftOut((*SPARSE_ATTENTION, "attention_precision", "cache_threshold"), "the video is causal")
    if uses_stale_kv(overrides):
        yield LeftOut(SPARSE_ATTENTION, "stale KV cannot choose tiles")
    if "save_strategy" in overrides:
        yield LeftOut(SPARSE_ATTENTION, "--save-strategy needs windows")
    if backend in ("st-attn", "sage", "flash"):
        yield LeftOut(SPARSE_ATTENTION, f"the backend {backend} may not take tile masks")
    if backend not in ("auto", "triton") or overrides.get("dtype") == "fp32":
        yield LeftOut(("attention_precision",), "it needs the Triton kernel, in bf16 or fp16")
    if overrides.get("weight_dtype") == "fp8" and offered.get("linear_precision") == "int8":
        yield LeftOut(("linear_precision",), "the weights are in fp8")
    if overrides.get("compile") is False and "compile" not in offered:
        yield LeftOut(("linear_precision",), "it is slow without --compile")
