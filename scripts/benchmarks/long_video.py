"""A causal video and one ten times as long, by the command: the peak memory of each, and the time per chunk.

python scripts/benchmarks/long_video.py
"""

import json
import subprocess
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

from fastvideo_cli import VideoGenerator

CHUNK_FRAMES, FRAMES_PER_CHUNK, WINDOW_CHUNKS = 3, 12, 7
SHORT, LONG = 14, 140  # chunks
SETTINGS: dict[str, Any] = {"config": "demo", "device": "cpu", "chunk_frames": CHUNK_FRAMES}


def frames_of(chunks: int) -> int:
    return FRAMES_PER_CHUNK * chunks - 3


def peak_memory(chunks: int) -> int:
    flags = [f"--{name}={value}" for name, value in SETTINGS.items()]
    with tempfile.TemporaryDirectory() as folder:
        video = Path(folder, "video.mp4")
        command = [sys.executable, "-m", "fastvideo_cli", "generate", *flags, f"--num-frames={frames_of(chunks)}"]
        subprocess.run([*command, f"--output-path={video}"], check=True, capture_output=True)
        stages = json.loads(video.with_suffix(".json").read_bytes())["stages"]
    return max(stage["peak_memory_bytes"] for stage in stages.values())


def seconds_per_chunk(chunks: int) -> list[float]:
    with VideoGenerator.from_pretrained(**SETTINGS) as generator:
        arrivals = [time.perf_counter() for _ in generator.stream(num_frames=frames_of(chunks))]
    return [later - earlier for earlier, later in pairwise(arrivals)]


if __name__ == "__main__":
    short, long = peak_memory(SHORT), peak_memory(LONG)
    print(f"{SHORT} chunks peak at {short / 1e6:.0f} MB, and {LONG} at {long / 1e6:.0f} MB: {long / short - 1:+.1%}")
    with_full_window = seconds_per_chunk(LONG)[WINDOW_CHUNKS:]
    quarter = len(with_full_window) // 4
    medians = [median(with_full_window[start * quarter : (start + 1) * quarter]) for start in range(4)]
    print("Seconds per chunk once the window is full, by quarter:", ", ".join(f"{x:.3f}" for x in medians))
