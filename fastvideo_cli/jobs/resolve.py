"""From what the user gave to full settings for one model. It refuses what cannot work, and reads no file."""

from math import sqrt

from fastvideo_cli.messages import InputError, flag, notice, times
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.layout import choose_layout, count_ranks
from fastvideo_cli.settings.corrections import correction
from fastvideo_cli.settings.overrides import NOT_SETTINGS, SPARSE_ONLY, Overrides
from fastvideo_cli.settings.schema import Parallel, Settings

DEFAULT_TILE = (6, 8, 8)
DEFAULT_DENSE_STEPS = "24%"
MAX_VIDEO_PIXELS = 1 << 34
DEFAULT_ATTENTION_ERROR = 0.05
MODEL_SPECIFIC = (
    "guidance_schedule",
    "guidance_scale_2",
    "boundary_ratio",
    "embedded_cfg_scale",
    "decode_timestep",
    "decode_noise_scale",
)


def _default_dtypes(overrides: Overrides, device: str) -> Overrides:
    """`--dtype` speaks for every part, so it overrules all that the model's preset has for a GPU."""
    if device == "cpu":
        return {"dtype": "fp32"}
    advised = {name: value for name, value in overrides.get("gpu_dtypes", {}).items() if name not in overrides}
    if "dtype" in overrides or not advised:
        return {"dtype": "bf16"}
    notice(correction(advised, {"dtype": "bf16"}))
    return {"dtype": "bf16"} | advised


def resolve_machine(overrides: Overrides) -> Overrides:
    """What can be settled before the model is known."""
    if "model_path" not in overrides:
        raise InputError("There is no model. Give --model-path, or a preset: `--config demo` needs no download.")
    device = devices.default_device() if overrides.get("device", "auto") == "auto" else overrides["device"]
    return _default_dtypes(overrides, device) | overrides | {"device": device, "num_gpus": count_ranks(overrides)}


def resolve_layout(overrides: Overrides, family: Family) -> Overrides:
    guided = overrides.get("guidance_scale", family.defaults["guidance_scale"]) > 1
    if overrides.get("kv_exchange", "fresh") != "fresh" and overrides.get("ring_degree", 1) == 1:
        raise InputError(
            f"--kv-exchange {overrides['kv_exchange']} concerns a ring, so it needs --ring-degree above 1."
        )
    # Weights are divided within a guidance half, so halves would double each rank's share.
    layout = choose_layout(
        {"cfg_parallel": False} | overrides if overrides.get("shard_weights") else overrides, family.heads, guided
    )
    if overrides.get("shard_weights") and layout.sp_size == 1:
        raise InputError("--shard-weights divides the weights among the ranks of --sp-size, and that is 1.")
    if overrides.get("shard_weights") and overrides.get("offload") == "block":
        raise InputError("--shard-weights cannot be combined with --offload block. Drop one of them.")
    return overrides | layout._asdict()


def resolve_attention(overrides: Overrides, family: Family) -> Overrides:
    if overrides.get("kv_exchange", "fresh") != "fresh":
        if overrides["ring_degree"] == 1:
            raise InputError(
                f"--kv-exchange {overrides['kv_exchange']} concerns a ring, and the model was loaded without one."
            )
        overrides = {"warmup_steps": Parallel().warmup} | overrides
    elif "warmup_steps" in overrides:
        raise InputError("--warmup-steps would do nothing without --kv-exchange stale or frozen.")
    if overrides.get("cache_threshold") and family.layers < 2:
        raise InputError("--cache-threshold skips the blocks after the first, and this model has only one.")
    plain = {"attention": "dense", "attention_backend": "auto", "attention_precision": "exact"}
    if family.linear_attention and (
        asked := [name for name in plain if overrides.get(name, plain[name]) != plain[name]]
    ):
        raise InputError(
            f"{family.name} has linear attention, so sliding tiles, backends and 8 bits do not apply. "
            f"Drop {flag(asked[0])} {overrides[asked[0]]}, and any window."
        )
    if overrides.get("attention_backend") == "sage":
        overrides = {"attention_precision": "int8"} | overrides
        if overrides["attention_precision"] != "int8":
            raise InputError(
                f"--attention-backend sage computes in int8. Drop --attention-precision {overrides['attention_precision']}."
            )
    if overrides.get("attention", "dense") == "dense":
        if unused := [flag(name) for name in SPARSE_ONLY if name in overrides]:
            raise InputError(f"{' and '.join(unused)} would do nothing with dense attention. Add --attention sta.")
        return overrides
    if "mask_strategy_file_path" in overrides:
        return {"tile": DEFAULT_TILE} | overrides
    if overrides.get("window", "auto") == "auto":
        overrides = {"window": "auto", "max_attention_error": DEFAULT_ATTENTION_ERROR} | overrides
    return {"tile": DEFAULT_TILE, "dense_steps": DEFAULT_DENSE_STEPS} | overrides


def shift_key(family: Family) -> str | None:
    """What the scheduler calls its flow shift, if it has a fixed one."""
    config = family.scheduler
    if config.get("use_dynamic_shifting"):
        return None
    return "flow_shift" if config.get("use_flow_sigmas") else "shift" if "shift" in config else None


def _check_scheduler(overrides: Overrides, family: Family) -> None:
    scheduler = overrides.get("scheduler")
    is_flow_matching = shift_key(family) or family.scheduler.get("use_dynamic_shifting")
    if not is_flow_matching and ("timesteps" in overrides or scheduler not in (None, "dpm")):
        asked = "--timesteps" if "timesteps" in overrides else f"--scheduler {scheduler}"
        raise InputError(f"{asked} is for flow-matching models, and this {family.name} model is not one.")
    if scheduler and scheduler not in family.schedulers:
        raise InputError(
            f"--scheduler {scheduler} does not apply to {family.name}, which takes own, {', '.join(family.schedulers)}."
        )


def _resolve_sampling(overrides: Overrides, family: Family) -> Overrides:
    for name in MODEL_SPECIFIC:
        unused = Settings.model_fields[name].default  # as every record of another model holds it
        if overrides.get(name, unused) != unused and name not in family.defaults:
            raise InputError(f"{flag(name)} does not apply to this {family.name} model.")
    if overrides.get("scheduler") == "own":
        overrides = {name: value for name, value in overrides.items() if name != "scheduler"}
    values = family.defaults | overrides
    if values.get("guidance_scale_2") not in (None, 1, values["guidance_scale"]) and values["guidance_scale"] <= 1:
        raise InputError(
            "--guidance-scale-2 needs --guidance-scale above 1: the pipeline guides both experts or neither."
        )
    _check_scheduler(overrides, family)
    if timesteps := overrides.get("timesteps"):
        if "flow_shift" in overrides or overrides.get("num_inference_steps", len(timesteps)) != len(timesteps):
            raise InputError(
                f"--timesteps fixes {len(timesteps)} steps, so --flow-shift or another --num-inference-steps has no "
                f"meaning."
            )
        unipc = family.scheduler["_class_name"].startswith("UniPC")
        return {"scheduler": "unipc" if unipc else "euler"} | values | {"num_inference_steps": len(timesteps)}
    if key := shift_key(family):
        values.setdefault("flow_shift", family.scheduler.get(key))
    elif "flow_shift" in values:
        raise InputError(
            f"--flow-shift does not apply: this model's {family.scheduler['_class_name']} has no fixed shift."
        )
    return values


def _check_weights(overrides: Overrides, family: Family) -> None:
    if overrides.get("weight_dtype") == "fp8" and overrides.get("linear_precision") == "int8":
        raise InputError("--linear-precision int8 holds the weights in int8, so drop --weight-dtype fp8.")
    for name in ("lora_path_2", "transformer_path_2"):
        if overrides.get(name) and "transformer_2" not in family.configs:
            raise InputError(f"{flag(name)} is for a second expert, and this model has one transformer.")
    for paths, scales in (("lora_path", "lora_scale"), ("lora_path_2", "lora_scale_2")):
        if scales in overrides and len(overrides[scales]) != len(overrides.get(paths, ())):
            raise InputError(
                f"There are {len(overrides.get(paths, ()))} of {flag(paths)} and {len(overrides[scales])} of {flag(scales)}. "
                f"Give each LoRA a scale, or none."
            )


def _nearest(value: float, multiple: int) -> int:
    return int(value / multiple + 0.5) * multiple


def _default_size(overrides: Overrides, family: Family) -> tuple[int, int]:
    return overrides.get("preset_size") or (family.defaults["height"], family.defaults["width"])


def size_at_equal_area(overrides: Overrides, family: Family, aspect: float | None) -> tuple[int, int]:
    """The sides that are given, and the others from the default size and the image's `aspect`, width over height."""
    if family.fixed_size:
        return family.fixed_size
    height: float
    width: float
    height, width = _default_size(overrides, family)
    if aspect:
        height = overrides.get("height") or (
            overrides["width"] / aspect if "width" in overrides else sqrt(height * width / aspect)
        )
        width = height * aspect
    sizes: list[float] = [overrides.get("height") or height, overrides.get("width") or width]
    height, width = (max(family.size_multiple, _nearest(size, family.size_multiple)) for size in sizes)
    return height, width


def _size_at_short_side(overrides: Overrides, family: Family, aspect: float) -> tuple[int, int]:
    short, longest = sorted(_default_size(overrides, family))
    long = min(longest, _nearest(short * max(aspect, 1 / aspect), family.size_multiple))
    return (short, long) if aspect >= 1 else (long, short)


def _resolve_size(overrides: Overrides, family: Family, aspect: float | None) -> Overrides:
    if aspect and family.keeps_short_side and not overrides.keys() & {"height", "width"}:
        height, width = _size_at_short_side(overrides, family, aspect)
    else:
        height, width = size_at_equal_area(overrides, family, aspect)
    frames = _nearest(overrides.get("num_frames", family.defaults["num_frames"]) - 1, family.compression[0]) + 1
    if height * width * frames > MAX_VIDEO_PIXELS or max(height, width) > 8192:
        raise InputError(
            f"{times(height, width, frames)} is over the limits: 8192 pixels a side, and {MAX_VIDEO_PIXELS:,} in all."
        )
    return {"height": height, "width": width, "num_frames": frames}


def resolve(overrides: Overrides, family: Family, aspect: float | None = None) -> Settings:
    """`overrides` has been through `resolve_machine` and `resolve_layout`."""
    _check_weights(overrides, family)
    overrides = family.corrected_defaults(overrides.get("dtype", "")) | overrides
    values = _resolve_sampling(resolve_attention(overrides, family), family) | _resolve_size(overrides, family, aspect)
    settings = Settings(**{name: value for name, value in values.items() if name not in NOT_SETTINGS})
    if any(size > limit for size, limit in zip(family.grid(settings), family.largest_grid)):
        raise InputError(
            f"This size needs {times(*family.grid(settings))} tokens (time, height, width), and the model's "
            f"positions cover {times(*family.largest_grid)}."
        )
    family.check(settings)
    return settings
