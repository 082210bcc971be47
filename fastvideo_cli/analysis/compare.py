"""How two videos differ: in their pixels, by FFmpeg's psnr and ssim filters, and in their records."""

from collections.abc import Iterator
from fractions import Fraction
from itertools import zip_longest
from math import log10
from pathlib import Path
from statistics import fmean
from typing import Any

import av
import torch

from fastvideo_cli.messages import InputError, times
from fastvideo_cli.outputs.files import atomic
from fastvideo_cli.outputs.record import read_record
from fastvideo_cli.outputs.video import write_mp4


def _frames(path: Path) -> Iterator[av.VideoFrame]:
    try:
        with path.open("rb") as file, av.open(file, "r", format="mp4") as container:
            yield from container.decode(video=0)
    except (OSError, av.FFmpegError, IndexError) as error:
        raise InputError(
            f"{path} cannot be read as an mp4 video: {getattr(error, 'strerror', 'it has none')}."
        ) from None


def _pairs(first: Path, second: Path) -> Iterator[tuple[av.VideoFrame, av.VideoFrame]]:
    for count, (a, b) in enumerate(zip_longest(_frames(first), _frames(second))):
        if a is None or b is None:
            raise InputError(f"{second if a else first} ends after {count} frames, and the other video goes on.")
        if (a.height, a.width) != (b.height, b.width):
            raise InputError(f"{first} is {times(a.height, a.width)}, and {second} is {times(b.height, b.width)}.")
        yield a, b


def _score(name: str, key: str, pair: tuple[av.VideoFrame, av.VideoFrame]) -> float:
    graph = av.filter.Graph()
    frames = [frame.reformat(format="yuv420p") for frame in pair]
    sources = [graph.add_buffer(width=x.width, height=x.height, format=x.format, time_base=Fraction(1)) for x in frames]
    metric, sink = graph.add(name), graph.add("buffersink")
    for index, source in enumerate(sources):
        source.link_to(metric, 0, index)
    metric.link_to(sink)
    graph.configure()
    for source, frame in zip(sources, frames):
        frame.pts = 0
        source.push(frame)
        source.push(None)
    return float(sink.pull().metadata[f"lavfi.{name}.{key}"])


def measure(first: Path, second: Path) -> dict[str, Any]:
    """Over the Y, U and V planes. A PSNR of None is infinite, and frames count from 1."""
    scores = [(_score("psnr", "mse_avg", pair), _score("ssim", "All", pair)) for pair in _pairs(first, second)]
    if not scores:
        raise InputError(f"{first} has no frames.")
    errors, similarities = zip(*scores)

    def psnr(error: float) -> float | None:
        return 10 * log10(255**2 / error) if error else None

    return {
        "frames": len(scores),
        "psnr": psnr(fmean(errors)),
        "worst_psnr": psnr(max(errors)),
        "worst_psnr_frame": errors.index(max(errors)) + 1,
        "ssim": fmean(similarities),
        "worst_ssim": min(similarities),
        "worst_ssim_frame": similarities.index(min(similarities)) + 1,
    }


def compare_records(first: Path, second: Path) -> dict[str, tuple[Any, Any]] | None:
    """What differs, and the times. None unless both videos have a record."""

    def facts(record: dict[str, Any]) -> dict[str, Any]:
        groups = {name: record.get(name, {}) for name in ("attention", "fingerprints", "versions", "skipped_steps")}
        found = {f"{group}.{name}": value for group, values in groups.items() for name, value in values.items()}
        seconds = {f"seconds.{name}": stage["seconds"] for name, stage in record.get("stages", {}).items()}
        return record["settings"] | {"output_path": None, "device": record.get("device")} | found | seconds

    if not all(records := [read_record(first), read_record(second)]):
        return None
    a, b = map(facts, records)
    return {
        name: (a.get(name), b.get(name)) for name in a | b if a.get(name) != b.get(name) or name.startswith("seconds.")
    }


def write_side_by_side(first: Path, second: Path, path: Path) -> None:
    with av.open(str(first.absolute())) as container:
        fps = round(container.streams.video[0].average_rate or 16)
    pairs = ([torch.from_numpy(frame.to_ndarray(format="rgb24")) for frame in pair] for pair in _pairs(first, second))
    with atomic(path) as partial:
        write_mp4(partial, torch.stack([torch.cat(pair, dim=1) for pair in pairs]), fps, crf=14)
