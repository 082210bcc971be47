"""Our latents against stock diffusers', on one rank and on several."""

import pytest
import torch

from fastvideo_cli import VideoGenerator, accelerate_pipeline
from oracle import BASE, TILE, Masked, call, error, ours, random_windows, record, stock, stock_pipeline, write_strategy
from pretend_cuda import on_pretend_gpu
from ranks import on_ranks

SIZES = [
    {},  # 175 tokens
    {"height": 48, "width": 80, "num_frames": 9},  # 45
    {"height": 48, "width": 48, "num_frames": 1},  # 9
    {"height": 16, "width": 16, "num_frames": 1},  # 1, so some ranks have none
    {"guidance_scale": 1.0, "seed": 7},
]


@pytest.mark.parametrize(("name", "size"), [("wan", 1), ("wan", 2), ("wan", 3), ("wan", 4), ("wan-two-heads", 3)])
def test_dense_equals_stock_on_any_rank_count(model, name, size):
    expected = [stock(model(name), **case) for case in SIZES]
    for results in on_ranks(size, ours, model(name), BASE | {"sp_size": size}, *SIZES):
        assert max(map(error, results, expected)) < 1e-4


@pytest.mark.parametrize("size", [1, 2, 4])
def test_a_strategy_equals_stock_given_the_mask(model, size):
    windows = random_windows()
    with Masked(windows):
        expected = stock(model())
    assert error(expected, stock(model())) > 1e-2
    settings = BASE | {"mask_strategy_file_path": write_strategy("s.json", windows), "tile": TILE}
    assert error(on_ranks(size, ours, model(), settings | {"sp_size": size})[0], expected) < 1e-4


@pytest.mark.parametrize("backend", ["reference", "sdpa"])
def test_a_window_starts_after_the_dense_steps(model, backend):
    with Masked([[[window] * 3] * 2 for window in [(9, 9, 9), (1, 3, 1), (1, 3, 1)]]):
        expected = stock(model())
    settings = {"window": (1, 3, 1), "tile": TILE, "dense_steps": 1, "attention_backend": backend}
    assert error(ours(model(), BASE | settings), expected) < 1e-4
    assert record()["attention"] == {"backend": backend, "density": pytest.approx((1 + 2 * 9 / 25 * 13 / 49) / 3)}


def test_flow_shift_reaches_the_scheduler_for_one_video_only(model):
    pipe = stock_pipeline(model())
    plain = call(pipe)
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config, flow_shift=8.0)
    results = ours(model(), BASE, {"flow_shift": 8}, {})
    assert max(map(error, results, [call(pipe), plain])) < 1e-4 < error(*results)


def accelerated(folder, settings):
    pipe = stock_pipeline(folder)
    assert accelerate_pipeline(pipe, **settings) is pipe
    first = call(pipe)
    pipe.scheduler = pipe.scheduler.from_config(pipe.scheduler.config)
    return first, call(pipe), call(accelerate_pipeline(pipe, attention="dense"))


@pytest.mark.parametrize("size", [1, 2])
def test_accelerate_pipeline_serves_video_after_video(model, size):
    with Masked([[[window] * 3] * 2 for window in [(9, 9, 9), (3, 1, 1), (3, 1, 1)]]):
        sparse = stock(model())
    results = on_ranks(
        size, accelerated, model(), {"attention": "sta", "window": (3, 1, 1), "tile": TILE, "sp_size": size}
    )[-1]
    assert max(map(error, results, [sparse, sparse, stock(model())])) < 1e-4


def test_accelerating_one_pipeline_leaves_others_alone(model):
    other = stock_pipeline(model())
    before = call(other)
    call(accelerate_pipeline(stock_pipeline(model()), window=(1, 1, 1), tile=TILE))
    assert torch.equal(call(other), before)


def test_two_pretend_gpus_give_the_cpus_latents(model):
    settings = BASE | {"mask_strategy_file_path": write_strategy("s.json", random_windows()), "tile": TILE}
    result = on_ranks(2, on_pretend_gpu, model(), settings | {"sp_size": 2})[0]
    assert record()["device"] == "pretend"
    assert error(result, ours(model(), settings)) < 1e-4


def loaded_encoders(folder):
    return VideoGenerator.from_pretrained(folder)._engine.components["text_encoder"] is not None


def test_only_the_first_rank_loads_the_text_encoder(model):
    assert on_ranks(3, loaded_encoders, model()) == [True, False, False]


def test_the_python_interface_refuses_what_it_cannot_do(model):
    with pytest.raises(ValueError, match="torchrun --nproc-per-node 2"):
        VideoGenerator.from_pretrained(model(), num_gpus=2)
    with pytest.raises(ValueError, match="dtype needs another load"):
        VideoGenerator.from_pretrained(model()).generate_video("a fox", dtype="bf16")
    with pytest.raises(ValueError, match="not height"):
        accelerate_pipeline(stock_pipeline(model()), height=64)
    with pytest.raises(ValueError, match="nearest is window"):
        accelerate_pipeline(stock_pipeline(model()), windw=(3, 3, 3))


@pytest.mark.gpu
@pytest.mark.parametrize("window", [None, (1, 3, 3)])
def test_a_gpu_gives_the_cpus_demo(window):
    settings = {"window": window} if window else {"attention": "dense"}
    exact = ours("demo", settings | {"device": "cpu"})
    assert error(ours("demo", settings | {"device": "cuda", "dtype": "fp32"}), exact) < 1e-2
    assert error(ours("demo", settings | {"device": "cuda", "dtype": "bf16"}), exact) < 0.2
