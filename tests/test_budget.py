"""Windows from an error budget, the step cache, and the commands that look at the results."""

import itertools
import json
from pathlib import Path

import av
import numpy as np
import pytest
import torch
from PIL import Image

import pretend_cuda
from fastvideo_cli import VideoGenerator
from fastvideo_cli.attention.strategy import read_strategy
from fastvideo_cli.attention.window_errors import ErrorEstimator, candidates
from fastvideo_cli.outputs.video import write_mp4
from fastvideo_cli.parallel.mesh import Mesh
from oracle import (
    BASE,
    TILE,
    Masked,
    call,
    error,
    latents_of,
    ours,
    record,
    stock,
    stock_pipeline,
    window_mask,
    write_strategy,
)
from ranks import on_ranks
from tile_attn.geometry import Tiling
from variants import VARIANTS

AUTO = {"window": "auto", "max_attention_error": 0.6, "tile": TILE, "dense_steps": 1, "num_inference_steps": 7}


def test_constructed_heads_get_the_window_of_an_exhaustive_search():
    grid, tile, text = (8, 9, 10), (2, 2, 2), 3
    position = torch.cartesian_prod(*map(torch.arange, grid)).double()
    # A score of -sharpness × squared distance, per axis: local, per frame, per position, global.
    sharpness = torch.tensor([[1, 1, 1], [9, 0, 0], [0, 9, 9], [0, 0, 0]]).double()[:, None]
    q = torch.cat(
        [
            2 * position * sharpness,
            -sharpness.expand(-1, 720, -1),
            -(position**2 * sharpness).sum(-1, True),
            torch.zeros(4, 720, 1),
        ],
        -1,
    )
    k = torch.cat([position, position**2, torch.ones(720, 2)], -1).expand(4, -1, -1)
    k = torch.cat([k, torch.zeros(4, text, 8)], 1)
    v = torch.randn(4, 720 + text, 8, generator=torch.Generator().manual_seed(0)).double()
    scores = q @ k.mT
    tiling, mesh = Tiling(grid, tile), Mesh(torch.device("cpu"))
    windows = sorted(
        {tiling.clip(window) for window in itertools.product(range(1, 7), repeat=3)},
        key=lambda w: (window_mask(grid, tile, w).sum(), w),
    )
    assert tuple(windows) == candidates(tiling)
    masks = [torch.nn.functional.pad(window_mask(grid, tile, window), (0, text), value=True) for window in windows]
    outputs = torch.stack([scores.masked_fill(~mask, -torch.inf).softmax(-1) @ v for mask in masks])
    exact = (outputs - outputs[-1]).norm(dim=(2, 3)) / outputs[-1].norm(dim=(1, 2))

    order = torch.cat([tiling.order, 720 + torch.arange(text)])
    qkv = [x.transpose(0, 1)[order[: x.shape[1]]].float() for x in (q * 8**0.5, k, v)]
    estimator = ErrorEstimator(tiling, mesh)

    def estimate(sample):
        return estimator.errors(*qkv, text, *estimator.locate(sample[None]))

    assert torch.allclose(estimate(torch.arange(720)).double(), exact, atol=2e-3)
    picks = [
        [windows[n] for n in (errors <= 0.05).byte().argmax(0)] for errors in (exact, estimate(torch.arange(0, 720, 7)))
    ]
    assert picks[0] == picks[1] == [(3, 3, 3), (1, 5, 5), (4, 1, 1), (4, 5, 5)]


def test_no_budget_and_no_threshold_give_the_dense_result(model):
    settings = AUTO | {"max_attention_error": 0, "cache_threshold": 0}
    assert error(ours(model(), BASE | settings), stock(model(), num_inference_steps=7)) < 1e-4
    assert record()["attention"]["density"] == 1 and record()["approximations"] == []


def test_a_saved_strategy_is_what_the_run_used(model, fastvideo):
    result = ours(model(), BASE | AUTO | {"save_strategy": "s.json"})
    density, rows = record()["attention"]["density"], read_strategy("s.json").rows
    assert density < 0.9 and rows[1] == rows[3] != rows[4] and "within an error of 0.6" in record()["approximations"][0]
    with Masked(rows):
        assert error(result, stock(model(), num_inference_steps=7)) < 1e-4
    assert torch.equal(ours(model(), BASE | {"mask_strategy_file_path": "s.json", "num_inference_steps": 7}), result)

    assert f"Density {density:.3f}" in fastvideo("strategy", "s.json", export="flat.json", png="s.png").stdout
    assert json.loads(Path("flat.json").read_text())["6_1_2"] == list(rows[6][1][2])
    assert len(Image.open("s.png").getcolors(1 << 16)) > 3
    assert "exists" in fastvideo("strategy", "s.json", png="s.png", status=2).stderr


def test_the_density_of_a_flat_file(fastvideo):
    write_strategy("s.json", [[[(5, 6, 10)] * 2], [[(3, 3, 3), (5, 6, 10)]]])
    assert "1 dense steps. Density 0.772 over all steps, and 0.545 after" in fastvideo("strategy", "s.json").stdout


def decisions(folder, settings, layouts):
    results = []
    for layout in layouts:
        latents = ours(folder, settings | layout | {"save_strategy": "s.json"})
        results.append((latents, read_strategy("s.json").rows, record()["skipped_steps"]))
        if torch.distributed.is_initialized():
            torch.distributed.barrier()
    return results


@pytest.mark.parametrize(("name", "threshold"), [("wan-experts", 0.5), ("hunyuan", 0.7), ("cog-5b", 0.95)])
def test_every_layout_takes_the_same_windows_and_skips(model, name, threshold):
    settings = (
        VARIANTS[name].ours() | AUTO | {"cache_threshold": threshold, "num_inference_steps": 10, "tile": (1, 1, 2)}
    )
    ((expected, windows, skipped),) = decisions(model(name), settings, [{}])
    assert 0 < len(skipped["conditional"]) < 7 and record()["attention"]["density"] < 1
    layouts = [{"sp_size": 4}, {"sp_size": 4, "ring_degree": 2}, {"ring_degree": 2, "cfg_parallel": True}]
    for latents, *others in on_ranks(4, decisions, model(name), settings, layouts)[0]:
        assert others == [windows, skipped] and error(latents, expected) < 1e-4


def test_choosing_and_caching_run_on_pretend_gpus(model):
    settings = VARIANTS["hunyuan"].ours() | AUTO | {"cache_threshold": 0.3}
    assert (
        error(
            on_ranks(2, pretend_cuda.on_pretend_gpu, model("hunyuan"), settings | {"sp_size": 2})[0],
            ours(model("hunyuan"), settings),
        )
        < 1e-4
    )


def test_the_cache_follows_its_definition(model):
    pipe, threshold, state, skipped, calls = stock_pipeline(model()), 0.3, {}, [], itertools.count()
    first, last = pipe.transformer.blocks
    first.register_forward_hook(lambda _, args, output: state.update(residual=output - args[0]))

    def second(_, args, output):
        step, branch = divmod(next(calls), 2)
        old, rest = state.get(branch, (None, None))
        if old is not None and (state["residual"] - old).abs().mean() < threshold * old.abs().mean():
            skipped.append(step) if branch == 0 else None
            return args[0] + rest
        state[branch] = state["residual"], output - args[0]

    last.register_forward_hook(second)
    expected = call(pipe, num_inference_steps=10)
    assert error(ours(model(), BASE | {"cache_threshold": threshold, "num_inference_steps": 10}), expected) < 1e-4
    assert record()["skipped_steps"]["conditional"] == skipped and 0 < len(skipped) < 9


def block_calls(folder, settings):
    generator, calls = VideoGenerator.from_pretrained(folder, **settings), []
    for name in ("transformer", "transformer_2"):
        generator._engine.components[name].blocks[1].ffn.register_forward_hook(lambda *_, name=name: calls.append(name))
    return [(latents_of(generator), record()["skipped_steps"]) for _ in range(2)], calls


def test_each_expert_computes_its_first_step_in_every_video(model):
    settings = BASE | {"cache_threshold": 100, "num_inference_steps": 4, "sp_size": 2}
    for (first, second), calls in on_ranks(2, block_calls, model("wan-experts"), settings)[:1]:
        assert calls == (["transformer"] * 2 + ["transformer_2"] * 2) * 2
        assert first[1] == second[1] == {"conditional": [1, 3], "unconditional": [1, 3]} and torch.equal(
            first[0], second[0]
        )


@pytest.mark.parametrize("name", ["hunyuan-1.5", "ltx-image", "sana"])
def test_the_cache_works_with_a_family(model, name):
    variant = VARIANTS[name]
    exact, cached = ours(model(variant.model), variant.ours(), {}, {"cache_threshold": 100})
    assert (
        record()["skipped_steps"] == {"conditional": [1, 2], "unconditional": [1, 2]}
        and 1e-4 < error(cached, exact) < 1
    )


def test_compare_gives_psnr_and_the_worst_frame(fastvideo):
    frames = (
        torch.randint(60, 190, (4, 1, 1, 3), generator=torch.Generator().manual_seed(0)).expand(4, 32, 48, 3).byte()
    )
    noise = torch.randint(0, 2, frames.shape[1:]) * torch.tensor([4, 4, 40, 4]).view(4, 1, 1, 1)
    write_mp4(Path("a.mp4"), frames, 8, 1), write_mp4(Path("b.mp4"), frames + noise.byte(), 8, 1)
    planes = [
        np.stack([frame.to_ndarray() for frame in av.open(name).decode(video=0)]).astype(float)
        for name in ("a.mp4", "b.mp4")
    ]
    result = json.loads(fastvideo("compare", "a.mp4", "b.mp4", json=True, side_by_side="both.mp4").stdout)
    assert result["psnr"] == pytest.approx(10 * np.log10(255**2 / np.mean((planes[0] - planes[1]) ** 2)), abs=0.01)
    assert result["worst_psnr_frame"] == result["worst_ssim_frame"] == 3 and result["worst_ssim"] < result["ssim"] < 1
    assert next(av.open("both.mp4").decode(video=0)).width == 96
    assert "infinite" in fastvideo("compare", "a.mp4", "a.mp4").stdout
    assert "32 × 96" in fastvideo("compare", "a.mp4", "both.mp4", status=2).stderr
    assert "cannot be read" in fastvideo("compare", "a.mp4", "none.mp4", status=2).stderr


def test_compare_shows_what_differs_between_records(fastvideo, model):
    for seed in (1, 2):
        fastvideo("generate", model_path=model(), **BASE | {"num_frames": 1}, seed=seed, output_path=f"{seed}.mp4")
    differences = json.loads(fastvideo("compare", "1.mp4", "2.mp4", json=True).stdout)["differences"]
    assert differences["seed"] == [1, 2] and "seconds.denoise" in differences and "height" not in differences
