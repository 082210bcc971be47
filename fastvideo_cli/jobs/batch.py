"""From a batch's rows to its videos: their seeds and names, and what is left to make."""

import os
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

from fastvideo_cli.jobs.job import Job, draw_seed
from fastvideo_cli.jobs.model import Model
from fastvideo_cli.messages import InputError
from fastvideo_cli.outputs.names import templated_name
from fastvideo_cli.outputs.target import EXTRAS, find_target, named_file
from fastvideo_cli.settings.overrides import Overrides
from fastvideo_cli.settings.rows import MAX_ROWS, Row
from fastvideo_cli.settings.schema import Attention
from fastvideo_cli.weights.spec import FILE_SETTINGS

ERRORS_SHOWN = 50


def count_videos(rows: list[Row], overrides: Overrides) -> int:
    count = sum(row.overrides.get("num_videos_per_prompt") or overrides.get("num_videos_per_prompt", 1) for row in rows)
    if count > MAX_ROWS:
        raise InputError(f"The batch has {count:,} videos, and the limit is {MAX_ROWS:,}.")
    return count


def expand(rows: Iterable[Row], model: Model) -> Iterator[Row]:
    """A row per video, with its seed, and its name if there is a template."""
    settings, made = model.settings, Counter[str]()
    seed = draw_seed(settings.seed)
    for place, layer, error in rows:
        first = draw_seed(layer["seed"]) if "seed" in layer else seed
        prompt = layer.get("prompt") or settings.prompt or ""
        folder = layer.get("output_path") or settings.output_path
        template = layer.get("output_name") or settings.output_name
        for offset in range(1 if error else layer.get("num_videos_per_prompt") or settings.num_videos_per_prompt):
            own: Overrides = {"seed": (first + offset) % 2**63}
            if template and not folder.lower().endswith(".mp4"):
                own["output_path"] = os.path.join(folder, templated_name(template, prompt, own["seed"], made[prompt]))
                made[prompt] += 1
            elif template and ("output_name" in layer or "output_path" not in layer):
                error = f"{place}{': ' * bool(place)}--output-name needs a folder for --output-path, not {folder}."
            yield Row(place, layer | own, error)


def in_place(row: Row, text: str) -> str:
    return f"{row.place}: {text}" if row.place and not text.startswith(row.place) else text


@dataclass
class Checked:
    samples: dict[object, Job] = field(default_factory=dict)  # the first job of each kind of attention
    finished: list[Path] = field(default_factory=list)
    pending: list[Row] = field(default_factory=list)
    repeated: int = 0  # rows that ask for a video that an earlier one makes


def check(rows: Iterable[Row], model: Model) -> Checked:
    """Every row, before anything loads. All errors are reported together."""
    result, errors, keys = Checked(), list[str](), set[str]()
    names: dict[str, str] = {}
    for row in rows:
        try:
            if row.error:
                raise InputError(row.error)
            job = model.job(row.overrides)
            settings, named = job.settings, named_file(job.settings.output_path)
            for path in filter(None, (named, *(getattr(settings, name) for name in EXTRAS))):
                name = unicodedata.normalize("NFC", str(path)).casefold()
                if name in names:
                    raise InputError(
                        f"{path} is also written by {names[name]}, at least on a disk that ignores case. Give each "
                        "video its own name: a folder as --output-path, or {index} or {seed} in --output-name."
                    )
                names[name] = row.place or "another video"
            # A dry run may lack a fingerprint, and then cannot tell whose an existing file is.
            inputs = {
                name.replace("_path", "")
                for name in (*FILE_SETTINGS, "image_path", "last_image_path")
                if getattr(settings, name)
            }
            known = (
                settings
                if {"model", *inputs} <= job.fingerprints.keys()
                else settings.model_copy(update={"overwrite": True})
            )
            video, finished = find_target(known, key := job.key)
        except InputError as error:
            errors.append(in_place(row, str(error)))
            continue
        result.samples.setdefault(
            (model.family.grid(settings), *(getattr(settings, n) for n in Attention.model_fields)), job
        )
        if not named and f"{key}{video}" in keys:
            result.repeated += 1
        elif finished:
            result.finished.append(video)
        else:
            result.pending.append(row)
        keys.add(f"{key}{video}")
    if errors := list(dict.fromkeys(errors)):
        more = [f"And {len(errors) - ERRORS_SHOWN} more."] * (len(errors) > ERRORS_SHOWN)
        raise InputError("\n".join(errors[:ERRORS_SHOWN] + more))
    return result
