"""PSNR against dense attention, by the work saved, for fixed windows, `auto`, the step cache and 8-bit attention.

    python scripts/benchmarks/quality.py --plot docs/quality.svg
    python scripts/benchmarks/quality.py --config wan2.1-t2v-1.3b --prompts prompts.txt --windows 3,3,3 3,5,5

PSNR is of the decoded frames before H.264, averaged over the prompts.
"""

import argparse
import json
from itertools import product
from pathlib import Path
from statistics import fmean
from typing import Any

import torch

from fastvideo_cli import VideoGenerator
from fastvideo_cli.attention.window_errors import candidates
from fastvideo_cli.engine.components import assemble
from fastvideo_cli.engine.decode import to_bytes
from tile_attn.backends import choose_backend

DEMO_PROMPTS = [
    f"{scene} drifting {way}" for scene, way in product(("clouds", "lava", "waves", "aurora"), ("left", "up", "down"))
]
Point = tuple[str, str, float, float]  # method, setting, share of the work that is left, PSNR


@torch.no_grad()
def run(generator: VideoGenerator, settings: dict[str, Any]) -> tuple[torch.Tensor, float]:
    """The frames, and the share of dense self-attention that was computed."""
    engine, job = generator._engine, generator._model.job(settings)
    family, device = engine.family, engine.mesh.device
    pipe = assemble(engine.components, family, with_image=False)
    embeddings = engine.mesh.replica.run_on_rank0(lambda: engine._encode(pipe, job.settings), device)
    backend = choose_backend("auto", device, pipe.transformer.dtype, family.head_dim, job.settings.attention_precision)
    latents = engine.denoiser.run(pipe, job, embeddings, backend, engine._free_memory())
    calls = job.settings.num_inference_steps * (1 + job.settings.guided)
    skipped = sum(map(len, engine.denoiser.cache.skipped.values())) / calls * (1 - 1 / family.layers)
    frames = to_bytes(family.decode(pipe.vae, family.vae_input(pipe, latents, job.settings))).cpu()
    return frames, engine.denoiser.path.schedule.density() * (1 - skipped)


def psnr(videos: list[torch.Tensor], exact: list[torch.Tensor]) -> float:
    errors = [(frames.float() - wanted).square().mean() for frames, wanted in zip(videos, exact)]
    return fmean(10 * torch.log10(255**2 / error.clamp(min=1e-3)).item() for error in errors)


def plot(points: list[Point], path: str) -> None:
    import matplotlib.pyplot as plt

    figure, axes = plt.subplots(figsize=(7, 4.2), layout="constrained")
    for method in dict.fromkeys(point[0] for point in points):
        own = [point for point in points if point[0] == method]
        style = "x" if method == "fixed window" else "s" if method == "8-bit attention" else "o-"
        axes.plot([100 * (1 - work) for *_, work, _ in own], [psnr for *_, psnr in own], style, label=method)
        for _, label, work, psnr in own:
            axes.annotate(label, (100 * (1 - work), psnr), (4, 3), textcoords="offset points", fontsize=7)
    axes.set(xlabel="self-attention work saved (%)", ylabel="PSNR against dense (dB)")
    axes.legend()
    axes.grid(alpha=0.3)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--config", action="append")
    parser.add_argument("--prompts", help="a file with one per line")
    parser.add_argument("--windows", nargs="*", help="default: every window of the grid")
    parser.add_argument("--plot", help="needs matplotlib")
    options = parser.parse_args()
    generator = VideoGenerator.from_pretrained(config=options.config or "demo")
    prompts = Path(options.prompts).read_text().splitlines() if options.prompts else DEMO_PROMPTS
    tiling = generator._model.job({"prompt": "a", "attention": "sta"}).schedule(generator._model.family).tiling
    windows = [tuple(map(int, text.split(","))) for text in options.windows or ()] or candidates(tiling)[:-1]
    dense = {"attention": "dense"}
    trials: list[tuple[str, str, dict[str, Any]]] = [
        *(("auto", f"E={e}", {"max_attention_error": e}) for e in (0.02, 0.05, 0.1)),
        *(("fixed window", ",".join(map(str, w)), {"window": w}) for w in windows),
        *(("step cache", str(x), dense | {"cache_threshold": x}) for x in (0.1, 0.2)),
        *(("8-bit attention", p, dense | {"attention_precision": p}) for p in ("int8", "fp8")),
    ]
    videos = [{"prompt": prompt, "seed": 100 + number} for number, prompt in enumerate(prompts)]
    exact, points = [run(generator, video | dense)[0] for video in videos], list[Point]()
    for method, label, settings in trials:
        results = [run(generator, video | settings) for video in videos]
        work = fmean(work for _, work in results)
        points.append((method, label, work, psnr([frames for frames, _ in results], exact)))
        print(json.dumps(points[-1]), flush=True)
    if options.plot:
        plot(points, options.plot)


if __name__ == "__main__":
    main()
