"""From what the user gave to full settings for one model. It refuses what cannot work, and reads no file."""

from math import sqrt

from fastvideo_cli.messages import InputError, flag, notice, times
from fastvideo_cli.models.family import Family
from fastvideo_cli.parallel import devices
from fastvideo_cli.parallel.layout import choose_layout, count_ranks
from fastvideo_cli.settings.corrections import correction
from fastvideo_cli.settings.overrides import NOT_SETTINGS, SPARSE_ONLY, Layer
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


def _default_dtypes(given: Layer, device: str) -> Layer:
    """`--dtype` speaks for every part, so it overrules all that the model's preset has for a GPU."""
    if device == "cpu":
        return {"dtype": "fp32"}
    advised = {name: value for name, value in given.get("gpu_dtypes", {}).items() if name not in given}
    if "dtype" in given or not advised:
        return {"dtype": "bf16"}
    notice(correction(advised, {"dtype": "bf16"}))
    return {"dtype": "bf16"} | advised


def resolve_machine(given: Layer) -> Layer:
    """What can be settled before the model is known."""
    if "model_path" not in given:
        raise InputError("There is no model. Give --model-path, or a preset: `--config demo` needs no download.")
    device = devices.default_device() if given.get("device", "auto") == "auto" else given["device"]
    return _default_dtypes(given, device) | given | {"device": device, "num_gpus": count_ranks(given)}


def resolve_layout(given: Layer, family: Family) -> Layer:
    guided = given.get("guidance_scale", family.defaults["guidance_scale"]) > 1
    if given.get("kv_exchange", "fresh") != "fresh" and given.get("ring_degree", 1) == 1:
        raise InputError(f"--kv-exchange {given['kv_exchange']} concerns a ring, so it needs --ring-degree above 1.")
    # Weights are divided within a guidance half, so halves would double each rank's share.
    layout = choose_layout(
        {"cfg_parallel": False} | given if given.get("shard_weights") else given, family.heads, guided
    )
    if given.get("shard_weights") and layout.sp_size == 1:
        raise InputError("--shard-weights divides the weights among the ranks of --sp-size, and that is 1.")
    if given.get("shard_weights") and given.get("offload") == "block":
        raise InputError("--shard-weights cannot be combined with --offload block. Drop one of them.")
    return given | layout._asdict()


def resolve_attention(given: Layer, family: Family) -> Layer:
    if given.get("kv_exchange", "fresh") != "fresh":
        if given["ring_degree"] == 1:
            raise InputError(
                f"--kv-exchange {given['kv_exchange']} concerns a ring, and the model was loaded without one."
            )
        given = {"warmup_steps": Parallel().warmup} | given
    elif "warmup_steps" in given:
        raise InputError("--warmup-steps would do nothing without --kv-exchange stale or frozen.")
    if given.get("cache_threshold") and family.layers < 2:
        raise InputError("--cache-threshold skips the blocks after the first, and this model has only one.")
    plain = {"attention": "dense", "attention_backend": "auto", "attention_precision": "exact"}
    if family.linear_attention and (asked := [name for name in plain if given.get(name, plain[name]) != plain[name]]):
        raise InputError(
            f"{family.name} has linear attention, so sliding tiles, backends and 8 bits do not apply. "
            f"Drop {flag(asked[0])} {given[asked[0]]}, and any window."
        )
    if given.get("attention_backend") == "sage":
        given = {"attention_precision": "int8"} | given
        if given["attention_precision"] != "int8":
            raise InputError(
                f"--attention-backend sage computes in int8. Drop --attention-precision {given['attention_precision']}."
            )
    if given.get("attention", "dense") == "dense":
        if unused := [flag(name) for name in SPARSE_ONLY if name in given]:
            raise InputError(f"{' and '.join(unused)} would do nothing with dense attention. Add --attention sta.")
        return given
    if "mask_strategy_file_path" in given:
        return {"tile": DEFAULT_TILE} | given
    if given.get("window", "auto") == "auto":
        given = {"window": "auto", "max_attention_error": DEFAULT_ATTENTION_ERROR} | given
    return {"tile": DEFAULT_TILE, "dense_steps": DEFAULT_DENSE_STEPS} | given


def shift_key(family: Family) -> str | None:
    """What the scheduler calls its flow shift, if it has a fixed one."""
    config = family.scheduler
    if config.get("use_dynamic_shifting"):
        return None
    return "flow_shift" if config.get("use_flow_sigmas") else "shift" if "shift" in config else None


def _check_scheduler(given: Layer, family: Family) -> None:
    scheduler = given.get("scheduler")
    is_flow_matching = shift_key(family) or family.scheduler.get("use_dynamic_shifting")
    if not is_flow_matching and ("timesteps" in given or scheduler not in (None, "dpm")):
        asked = "--timesteps" if "timesteps" in given else f"--scheduler {scheduler}"
        raise InputError(f"{asked} is for flow-matching models, and this {family.name} model is not one.")
    if scheduler and scheduler not in family.schedulers:
        raise InputError(
            f"--scheduler {scheduler} does not apply to {family.name}, which takes own, {', '.join(family.schedulers)}."
        )


def _resolve_sampling(given: Layer, family: Family) -> Layer:
    for name in MODEL_SPECIFIC:
        unused = Settings.model_fields[name].default  # as every record of another model holds it
        if given.get(name, unused) != unused and name not in family.defaults:
            raise InputError(f"{flag(name)} does not apply to this {family.name} model.")
    if given.get("scheduler") == "own":
        given = {name: value for name, value in given.items() if name != "scheduler"}
    values = family.defaults | given
    if values.get("guidance_scale_2") not in (None, 1, values["guidance_scale"]) and values["guidance_scale"] <= 1:
        raise InputError(
            "--guidance-scale-2 needs --guidance-scale above 1: the pipeline guides both experts or neither."
        )
    _check_scheduler(given, family)
    if timesteps := given.get("timesteps"):
        if "flow_shift" in given or given.get("num_inference_steps", len(timesteps)) != len(timesteps):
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


def _check_weights(given: Layer, family: Family) -> None:
    if given.get("weight_dtype") == "fp8" and given.get("linear_precision") == "int8":
        raise InputError("--linear-precision int8 holds the weights in int8, so drop --weight-dtype fp8.")
    for name in ("lora_path_2", "transformer_path_2"):
        if given.get(name) and "transformer_2" not in family.configs:
            raise InputError(f"{flag(name)} is for a second expert, and this model has one transformer.")
    for paths, scales in (("lora_path", "lora_scale"), ("lora_path_2", "lora_scale_2")):
        if scales in given and len(given[scales]) != len(given.get(paths, ())):
            raise InputError(
                f"There are {len(given.get(paths, ()))} of {flag(paths)} and {len(given[scales])} of {flag(scales)}. "
                f"Give each LoRA a scale, or none."
            )


def _nearest(value: float, multiple: int) -> int:
    return int(value / multiple + 0.5) * multiple


def _default_size(given: Layer, family: Family) -> tuple[int, int]:
    return given.get("preset_size") or (family.defaults["height"], family.defaults["width"])


def size_at_equal_area(given: Layer, family: Family, aspect: float | None) -> tuple[int, int]:
    """The sides that are given, and the others from the default size and the image's `aspect`, width over height."""
    if family.fixed_size:
        return family.fixed_size
    height: float
    width: float
    height, width = _default_size(given, family)
    if aspect:
        height = given.get("height") or (given["width"] / aspect if "width" in given else sqrt(height * width / aspect))
        width = height * aspect
    sizes: list[float] = [given.get("height") or height, given.get("width") or width]
    height, width = (max(family.size_multiple, _nearest(size, family.size_multiple)) for size in sizes)
    return height, width


def _size_at_short_side(given: Layer, family: Family, aspect: float) -> tuple[int, int]:
    short, longest = sorted(_default_size(given, family))
    long = min(longest, _nearest(short * max(aspect, 1 / aspect), family.size_multiple))
    return (short, long) if aspect >= 1 else (long, short)


def _resolve_size(given: Layer, family: Family, aspect: float | None) -> Layer:
    if aspect and family.keeps_short_side and not given.keys() & {"height", "width"}:
        height, width = _size_at_short_side(given, family, aspect)
    else:
        height, width = size_at_equal_area(given, family, aspect)
    frames = _nearest(given.get("num_frames", family.defaults["num_frames"]) - 1, family.compression[0]) + 1
    if height * width * frames > MAX_VIDEO_PIXELS or max(height, width) > 8192:
        raise InputError(
            f"{times(height, width, frames)} is over the limits: 8192 pixels a side, and {MAX_VIDEO_PIXELS:,} in all."
        )
    return {"height": height, "width": width, "num_frames": frames}


def resolve(given: Layer, family: Family, aspect: float | None = None) -> Settings:
    """`given` has been through `resolve_machine` and `resolve_layout`."""
    _check_weights(given, family)
    given = family.corrected_defaults(given.get("dtype", "")) | given
    values = _resolve_sampling(resolve_attention(given, family), family) | _resolve_size(given, family, aspect)
    settings = Settings(**{name: value for name, value in values.items() if name not in NOT_SETTINGS})
    if any(size > limit for size, limit in zip(family.grid(settings), family.largest_grid)):
        raise InputError(
            f"This size needs {times(*family.grid(settings))} tokens (time, height, width), and the model's "
            f"positions cover {times(*family.largest_grid)}."
        )
    family.check(settings)
    return settings
