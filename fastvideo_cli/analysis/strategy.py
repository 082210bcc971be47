"""What a strategy costs, in figures and as a picture."""

import io
from collections import Counter
from dataclasses import dataclass
from functools import cache

import numpy as np
from PIL import Image, ImageDraw, ImageOps

from fastvideo_cli.attention.strategy import Strategy
from fastvideo_cli.jobs.resolve import DEFAULT_TILE
from fastvideo_cli.messages import notice, times
from tile_attn.geometry import Tiling, Triple

SHOWN_WINDOWS = 10
SPARSE, DENSE = "#eef4fb", "#08306b"


@dataclass(frozen=True)
class Survey:
    strategy: Strategy
    tiling: Tiling
    densities: np.ndarray  # by step and layer
    commonest: list[tuple[Triple, float]]

    @classmethod
    def of(cls, strategy: Strategy, grid: Triple | None, tile: Triple | None) -> "Survey":
        steps, layers, heads = strategy.shape
        if grid:
            tiling = Tiling(grid, tile or (strategy.tiling.tile_size if strategy.tiling else DEFAULT_TILE))
        elif strategy.tiling or strategy.tiles:
            tiling = strategy.tiling or Tiling(strategy.tiles or DEFAULT_TILE, (1, 1, 1))
        else:
            t, h, w = map(max, zip(*{window for row in strategy.rows for windows in row for window in windows}))
            tiling = Tiling((t, h, w), (1, 1, 1))
            notice(
                f"The file does not show its grid. Assuming {times(t, h, w)} tiles, its widest extents; pass --grid "
                f"for yours."
            )
        clip, density = cache(tiling.clip), cache(tiling.density)
        rows = [
            list(map(clip, strategy.windows(step, steps, layer))) for step in range(steps) for layer in range(layers)
        ]
        densities = np.array([sum(map(density, row)) / heads for row in rows]).reshape(steps, layers)
        counts = Counter(window for row in rows for window in row)
        return cls(
            strategy,
            tiling,
            densities,
            [(window, n / counts.total()) for window, n in counts.most_common(SHOWN_WINDOWS)],
        )

    @property
    def density(self) -> float:
        return float(self.densities.mean())

    @property
    def dense_steps(self) -> int:
        return int((self.densities == 1).all(1).cumprod().sum())

    @property
    def sparse_density(self) -> float:
        return float(self.densities[self.dense_steps :].mean())


def draw(survey: Survey) -> bytes:
    """A PNG."""
    image = Image.new("RGB", (980, 520), "white")
    pen = ImageDraw.Draw(image)

    def write(x: float, y: float, text: str, anchor: str = "la") -> None:
        pen.text((x, y), text, "black", anchor=anchor, font_size=14)

    def shades(values: np.ndarray, size: tuple[int, int]) -> Image.Image:
        grey = Image.fromarray((255 * values).round().astype(np.uint8)).resize(size, Image.Resampling.NEAREST)
        return ImageOps.colorize(grey, SPARSE, DENSE)

    steps, layers = survey.densities.shape
    write(60, 16, f"Density by step and layer (mean {survey.density:.3f})")
    image.paste(shades(survey.densities.T, (560, 400)), (60, 45))
    for step in range(0, steps, -(-steps // 10)):
        write(60 + 560 * (step + 0.5) / steps, 449, str(step), "ma")
    for layer in range(0, layers, -(-layers // 10)):
        write(54, 45 + 400 * (layer + 0.5) / layers, str(layer), "rm")
    write(340, 468, "step", "ma")
    write(8, 22, "layer")
    image.paste(shades(np.linspace(0, 1, 256)[None], (140, 12)), (465, 490))
    write(459, 496, "density 0", "rm")
    write(611, 496, "1", "lm")

    write(660, 16, "Commonest windows, in tiles")
    for row, (window, share) in enumerate(survey.commonest):
        y, length = 60 + 30 * row, 160 * share / survey.commonest[0][1]
        write(660, y, " x ".join(map(str, window)), "lm")
        pen.rectangle((750, y - 9, 750 + length, y + 9), DENSE)
        write(756 + length, y, f"{share:.1%}", "lm")
    image.save(buffer := io.BytesIO(), "PNG")
    return buffer.getvalue()
