"""One video, checked and ready to make: its settings, and the files that they name."""

import hashlib
import json
import os
import secrets
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from PIL.Image import Image

from fastvideo_cli.attention.schedule import Schedule, count_dense_steps, tiling_for
from fastvideo_cli.attention.strategy import Strategy, read_strategy
from fastvideo_cli.jobs import images
from fastvideo_cli.jobs.resolve import resolve, size_at_equal_area
from fastvideo_cli.messages import InputError, flag, times, warn
from fastvideo_cli.models.family import Family
from fastvideo_cli.settings.corrections import correction
from fastvideo_cli.settings.overrides import Overrides
from fastvideo_cli.settings.schema import Settings

NOTICEABLE_CROP = 1.06  # more than rounding a size accounts for


@dataclass(frozen=True)
class Job:
    settings: Settings
    strategy: Strategy | None
    images: dict[str, Image]  # by the pipeline's names, at the video's size
    fingerprints: dict[str, str]

    @property
    def key(self) -> str:
        """Equal for runs that make the same video."""
        return digest(json.dumps([self.settings.identity(), self.fingerprints], sort_keys=True).encode())

    def schedule(self, family: Family) -> Schedule:
        tiling = tiling_for(self.settings, family.grid(self.settings))
        return Schedule(
            self.settings, self.strategy, tiling, self.settings.num_inference_steps, family.layers, family.heads
        )


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:32]


@lru_cache(maxsize=4)
def _read_strategy(path: str, _version: object) -> tuple[Strategy, str]:
    """A batch names one file many times."""
    return read_strategy(path), digest(Path(path).read_bytes())


def with_strategy(overrides: Overrides, family: Family) -> tuple[Overrides, Strategy | None, dict[str, str]]:
    """The settings with the file's own tile, if it has one; the strategy; and its fingerprint."""
    if not (path := overrides.get("mask_strategy_file_path")) or family.linear_attention:
        return overrides, None, {}
    status = os.stat(path) if os.path.exists(path) else None
    strategy, fingerprint = _read_strategy(path, status and (status.st_ino, status.st_ctime_ns, status.st_size))
    strategy.check_fits(path, family.layers, family.heads)
    if strategy.tiling:
        if overrides.get("tile", tile := strategy.tiling.tile_size) != tile:
            warn(f"Using --tile {','.join(map(str, tile))}, in which {path} counts its windows.")
        overrides = overrides | {"tile": tile}
    return overrides, strategy, {"strategy": fingerprint}


def draw_seed(seed: int) -> int:
    if seed == -1:
        seed = secrets.randbelow(2**31)
        warn(f"The seed is {seed}.")
    return seed


def _image_sources(overrides: Overrides, family: Family) -> dict[str, str]:
    for name, need in (("image_path", family.image), ("last_image_path", family.last_image)):
        if need == "required" and name not in overrides:
            raise InputError(f"This {family.name} model makes a video from an image. Give it with {flag(name)}.")
        if need == "never" and name in overrides:
            raise InputError(
                f"This {family.name} model would not use {flag(name)}. See `fastvideo presets` for those that do."
            )
    return {name: overrides[f"{name}_path"] for name in ("image", "last_image") if f"{name}_path" in overrides}


def _fetch(source: str, dry: bool) -> bytes | None:
    try:
        return images.fetch(source)
    except InputError as error:
        if not (dry and images.is_url(source)):
            raise
        warn(f"Not checked: the image, and a size that follows from it. {error}")
        return None


def prepare(overrides: Overrides, family: Family, weights: dict[str, str], dry: bool = False) -> Job:
    """`weights` holds the fingerprints of what the model is loaded from. A `dry` job does without the network."""
    if not overrides.get("prompt", "").strip():
        raise InputError("There is no prompt. Say what the video shows with --prompt.")
    overrides, strategy, strategy_print = with_strategy(overrides, family)
    if "seed" in overrides:
        overrides = overrides | {"seed": draw_seed(overrides["seed"])}
    sources = _image_sources(overrides, family)
    files = {name: data for name, source in sources.items() if (data := _fetch(source, dry)) is not None}
    pictures = {name: images.open_image(data, sources[name]) for name, data in files.items()}
    aspect = pictures["image"].width / pictures["image"].height if "image" in pictures else None
    settings = resolve(overrides, family, aspect)
    if "last_image" in pictures and settings.num_frames == 1:
        raise InputError("--last-image-path needs more than one frame.")
    fitted = {name: images.fit(picture, settings.height, settings.width) for name, picture in pictures.items()}
    job = Job(
        settings, strategy, fitted, weights | strategy_print | {name: digest(data) for name, data in files.items()}
    )

    for name, picture in pictures.items():
        change = picture.width / picture.height * settings.height / settings.width
        if max(change, 1 / change) > NOTICEABLE_CROP:
            warn(f"{sources[name]} is cropped at its centre, to height {settings.height} and width {settings.width}.")
    _announce_corrections(settings, overrides, family, aspect)
    _give_notices(job, overrides, family)
    return job


def _announce_corrections(settings: Settings, overrides: Overrides, family: Family, aspect: float | None) -> None:
    corrected = [name for name in family.corrected_defaults(settings.dtype) if name not in overrides]
    former = {name: Settings.model_fields[name].default for name in corrected}
    height, width = size_at_equal_area(overrides, family, aspect)
    if (height, width) != (settings.height, settings.width):
        former |= {"height": height, "width": width}
    if former:
        warn(correction({name: getattr(settings, name) for name in former}, former))


def _give_notices(job: Job, overrides: Overrides, family: Family) -> None:
    settings, steps = job.settings, job.settings.num_inference_steps
    size_rule = "that size" if family.fixed_size else f"a multiple of {family.size_multiple}"
    for name, rule in (("height", size_rule), ("width", size_rule), ("num_frames", f"{family.compression[0]}k + 1")):
        if (used := getattr(settings, name)) != overrides.get(name, used):
            warn(f"Using {flag(name)} {used}, not {overrides[name]}: this model needs {rule}.")
    for advice in family.advice(settings):
        warn(advice)
    for name, fingerprint in job.fingerprints.items():
        if overrides.get("recorded_inputs", {}).get(name, fingerprint) != fingerprint:
            warn(
                f"The {name.replace('_', ' ')} is not the one that the record was made with, so the video will differ."
            )
    if settings.negative_prompt and not settings.guided:
        warn("The negative prompt has no effect, since --guidance-scale is not above 1.")
    if settings.guidance_schedule == "dynamic" and not settings.guided:
        warn("--guidance-schedule has no effect, since --guidance-scale is not above 1.")
    if settings.attention == "sta" and count_dense_steps(settings.dense_steps, steps) >= steps:
        warn(f"--dense-steps covers all {steps} steps, so attention is dense throughout.")
    elif isinstance(settings.window, tuple) and (tiling := job.schedule(family).tiling).density(settings.window) == 1:
        warn(f"The window covers all {times(*tiling.tiles)} tiles, so attention is dense. Try a smaller --tile.")
