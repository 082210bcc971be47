"""One video, checked and ready to make: its settings, and the files that they name."""

import hashlib
import json
import secrets
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from PIL.Image import Image

from fastvideo_cli.attention.schedule import Schedule, count_dense_steps, tiling_for
from fastvideo_cli.attention.strategy import Strategy, read_strategy
from fastvideo_cli.jobs import images
from fastvideo_cli.jobs.causal import Chunks, prompts_by_chunk
from fastvideo_cli.jobs.loras import AddedLora
from fastvideo_cli.jobs.resolve import resolve, size_at_equal_area
from fastvideo_cli.messages import InputError, flag, times, warn
from fastvideo_cli.models.family import Family
from fastvideo_cli.settings.corrections import correction
from fastvideo_cli.settings.overrides import Overrides
from fastvideo_cli.settings.schema import Settings
from fastvideo_cli.weights.fingerprints import file_version

DIGEST_LENGTH = 32
NOTICEABLE_CROP = 1.06  # a ratio of aspect ratios; more than rounding the size accounts for


class Wanted(NamedTuple):
    """How the video is handed over."""

    file: bool = True  # without one, there is no journal either
    frames: bool = False  # all together, at the end
    stream: bool = False  # as events, while it is made
    on_every_rank: bool = False  # those events come from all ranks, not only the first


@dataclass(frozen=True)
class Job:
    settings: Settings
    strategy: Strategy | None
    images: dict[str, Image]  # by the pipeline's argument names, at the video's size
    fingerprints: dict[str, str]  # of the weights and the input files
    loras: tuple[AddedLora, ...] = ()  # beside those that were merged at loading
    id: int = 0  # which its events carry
    wanted: Wanted = field(default_factory=Wanted)

    @property
    def key(self) -> str:
        """Equal for runs that make the same video."""
        identity = json.dumps([self.settings.identity(), self.fingerprints], sort_keys=True)
        return digest(identity.encode())

    def steps(self, family: Family) -> int:
        """Of all chunks together."""
        chunks = Chunks.of(self.settings, family).count if self.settings.chunk_frames else 1
        return chunks * self.settings.num_inference_steps

    def schedule(self, family: Family) -> Schedule:
        tiling = tiling_for(self.settings, family.grid(self.settings))
        return Schedule(
            self.settings, self.strategy, tiling, self.settings.num_inference_steps, family.layers, family.heads
        )


def digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:DIGEST_LENGTH]


@lru_cache(maxsize=4)
def _read_strategy(path: str, _version: object) -> tuple[Strategy, str]:
    """Cached, since a batch names one file many times. `_version` makes an edited file miss the cache."""
    strategy = read_strategy(path)
    return strategy, digest(Path(path).read_bytes())


def with_strategy(overrides: Overrides, family: Family) -> tuple[Overrides, Strategy | None, dict[str, str]]:
    """Read the strategy file. Returns `overrides` with the file's tile size, the strategy, and its fingerprint."""
    path = overrides.get("mask_strategy_file_path")
    if not path or family.linear_attention:
        return overrides, None, {}
    strategy, fingerprint = _read_strategy(path, file_version(path))
    strategy.check_fits(path, family.layers, family.heads)
    if strategy.tiling:
        tile = strategy.tiling.tile_size
        if "tile" in overrides and overrides["tile"] != tile:
            warn(f"Using --tile {','.join(map(str, tile))}, in which {path} counts its windows.")
        overrides = overrides | {"tile": tile}
    return overrides, strategy, {"strategy": fingerprint}


def draw_seed(seed: int) -> int:
    if seed == -1:
        seed = secrets.randbelow(2**31)
        warn(f"The seed is {seed}.")
    return seed


def _image_sources(overrides: Overrides, family: Family) -> dict[str, str]:
    """Each image's path or URL, by the pipeline's argument name."""
    for name, need in (("image_path", family.image), ("last_image_path", family.last_image)):
        if need == "required" and name not in overrides:
            raise InputError(f"This {family.name} model makes a video from an image. Give it with {flag(name)}.")
        if need == "never" and name in overrides:
            raise InputError(
                f"This {family.name} model would not use {flag(name)}. See `fastvideo presets` for those that do."
            )
    return {name: overrides[f"{name}_path"] for name in ("image", "last_image") if f"{name}_path" in overrides}


def _fetch_images(sources: dict[str, str], given: Mapping[str, bytes], dry: bool) -> dict[str, bytes]:
    """A dry run leaves out a URL that it cannot fetch."""
    files = {}
    for name, source in sources.items():
        try:
            files[name] = given[source] if source in given else images.fetch(source)
        except InputError as error:
            if not (dry and images.is_url(source)):
                raise
            warn(f"Not checked: the image, and a size that follows from it. {error}")
    return files


def prepare(
    overrides: Overrides,
    family: Family,
    weights: dict[str, str],
    dry: bool = False,
    given_images: Mapping[str, bytes] | None = None,
) -> Job:
    """`weights` holds the fingerprints of what the model is loaded from. A `dry` job does without the network.

    `given_images` are files in memory, by the names that `overrides` has in place of their paths.
    """
    if not overrides.get("prompt", "").strip():
        raise InputError("There is no prompt. Say what the video shows with --prompt.")
    overrides, strategy, strategy_fingerprint = with_strategy(overrides, family)
    if "seed" in overrides:
        overrides = overrides | {"seed": draw_seed(overrides["seed"])}

    sources = _image_sources(overrides, family)
    image_files = _fetch_images(sources, given_images or {}, dry)
    originals = {name: images.open_image(data, sources[name]) for name, data in image_files.items()}
    aspect = _aspect(originals["image"]) if "image" in originals else None
    settings = resolve(overrides, family, aspect)
    if "last_image" in originals and settings.num_frames == 1:
        raise InputError("--last-image-path needs more than one frame.")
    if settings.prompt_at and prompts_by_chunk(settings, family)[0] != settings.prompt:
        warn("--prompt-at 0 takes the place of --prompt.")
    fitted = {name: images.fit(image, settings.height, settings.width) for name, image in originals.items()}
    image_fingerprints = {name: digest(data) for name, data in image_files.items()}
    job = Job(settings, strategy, fitted, fingerprints=weights | strategy_fingerprint | image_fingerprints)

    for name, image in originals.items():
        _warn_if_cropped(image, sources[name], settings)
    _announce_corrections(settings, overrides, family, aspect)
    _warn_of_adjusted_size(settings, overrides, family)
    for advice in family.advice(settings):
        warn(advice)
    _warn_of_changed_inputs(job.fingerprints, recorded=overrides.get("recorded_inputs", {}))
    _warn_of_unused_guidance(settings, overrides)
    _warn_if_dense_after_all(job, family)
    return job


def _aspect(image: Image) -> float:
    return image.width / image.height


def _warn_if_cropped(image: Image, source: str, settings: Settings) -> None:
    mismatch = _aspect(image) * settings.height / settings.width
    if max(mismatch, 1 / mismatch) > NOTICEABLE_CROP:
        warn(f"{source} is cropped at its centre, to height {settings.height} and width {settings.width}.")


def _announce_corrections(settings: Settings, overrides: Overrides, family: Family, aspect: float | None) -> None:
    """Give notice of the defaults in use that the first release chose differently."""
    corrected = [name for name in family.corrected_defaults(settings.dtype) if name not in overrides]
    former = {name: Settings.model_fields[name].default for name in corrected}
    former_height, former_width = size_at_equal_area(overrides, family, aspect)
    if (former_height, former_width) != (settings.height, settings.width):
        former |= {"height": former_height, "width": former_width}
    if former:
        current = {name: getattr(settings, name) for name in former}
        warn(correction(current, former))


def _warn_of_adjusted_size(settings: Settings, overrides: Overrides, family: Family) -> None:
    side_rule = "that size" if family.fixed_size else f"a multiple of {family.size_multiple}"
    frames_rule = str(family.frame_counts)
    if settings.chunk_frames:
        compression = family.compression[0]
        frames_rule = f"whole chunks, which make {compression * settings.chunk_frames}k − {compression - 1}"
    rules = {"height": side_rule, "width": side_rule, "num_frames": frames_rule}
    for name, rule in rules.items():
        used = getattr(settings, name)
        if name in overrides and overrides[name] != used:
            warn(f"Using {flag(name)} {used}, not {overrides[name]}: this model needs {rule}.")


def _warn_of_changed_inputs(fingerprints: dict[str, str], recorded: dict[str, str]) -> None:
    for name, fingerprint in fingerprints.items():
        if name in recorded and recorded[name] != fingerprint:
            label = name.replace("_", " ")
            warn(f"The {label} is not the one that the record was made with, so the video will differ.")


def _warn_of_unused_guidance(settings: Settings, overrides: Overrides) -> None:
    if settings.guided:
        return
    if overrides.get("negative_prompt"):
        warn("The negative prompt has no effect, since --guidance-scale is not above 1.")
    if settings.guidance_schedule == "dynamic":
        warn("--guidance-schedule has no effect, since --guidance-scale is not above 1.")


def _warn_if_dense_after_all(job: Job, family: Family) -> None:
    settings = job.settings
    steps = settings.num_inference_steps
    if settings.attention != "dense" and count_dense_steps(settings.dense_steps, steps) >= steps:
        warn(f"--dense-steps covers all {steps} steps, so attention is dense throughout.")
    elif isinstance(settings.window, tuple):
        tiling = job.schedule(family).tiling
        if tiling.density(settings.window) == 1:
            warn(f"The window covers all {times(*tiling.tiles)} tiles, so attention is dense. Try a smaller --tile.")
    elif settings.density and settings.density < 1 and job.schedule(family).selection(steps - 1) is None:
        tiles = job.schedule(family).tiling.tiles
        warn(f"--density keeps all {times(*tiles)} tiles, so attention is dense. Try a smaller --tile.")
