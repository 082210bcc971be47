"""Our latents against stock diffusers', on one rank and on several."""

import json
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from fastvideo_cli import VideoGenerator
from fastvideo_cli.engine import engine
from fastvideo_cli.messages import InputError
from tests.support.oracle import (
    BASE,
    TILE,
    error,
    ours,
    ours_decoded,
    random_windows,
    record,
    stock,
    write_strategy,
)
from tests.support.pretend_cuda import on_pretend_gpu
from tests.support.ranks import on_ranks
from tests.support.variants import VARIANTS

SIZES = [
    {},  # 175 tokens
    {"height": 48, "width": 80, "num_frames": 9},  # 45
    {"height": 48, "width": 48, "num_frames": 1},  # 9
    {"height": 16, "width": 16, "num_frames": 1},  # 1, so some ranks have none
    {"guidance_scale": 1.0, "seed": 7},
]
MANY_RANKS = [pytest.param(*case, marks=pytest.mark.slow) for case in [("wan", 3), ("wan", 4), ("wan-two-heads", 3)]]


@pytest.mark.parametrize(("name", "size"), [("wan", 1), ("wan", 2), *MANY_RANKS])
def test_dense_equals_stock_on_any_rank_count(model, name, size):
    expected = [stock(model(name), **case) for case in SIZES]
    for results in on_ranks(size, ours_decoded, model(name), BASE | {"sp_size": size}, *SIZES):
        assert max(map(error, results, expected)) < 1e-4


@pytest.mark.slow
def test_two_pretend_gpus_give_the_cpus_latents(model):
    settings = BASE | {"mask_strategy_file_path": write_strategy("s.json", random_windows()), "tile": TILE}
    result = on_ranks(2, on_pretend_gpu, model(), settings | {"sp_size": 2})[0]
    assert record()["device"] == "pretend"
    assert error(result, ours(model(), settings)) < 1e-4


def loaded_encoders(folder):
    return VideoGenerator.from_pretrained(folder)._engine.components["text_encoder"] is not None


def test_only_the_first_rank_loads_the_text_encoder(model):
    assert on_ranks(3, loaded_encoders, model()) == [True, False, False]


def test_a_trace_shows_the_stages(fastvideo, model):
    fastvideo("generate", model_path=model(), **BASE | {"num_frames": 1}, trace="trace.json")
    assert {"denoise", "decode"} <= {
        event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]
    }


def encoder_calls(folder, settings):
    generator, calls = VideoGenerator.from_pretrained(folder, **settings), []
    components = generator._engine.components
    for name, module in [
        ("text", components["text_encoder"]),
        ("image", components["image_encoder"]),
        ("vae", components["vae"].quant_conv),
    ]:
        if module:
            module.register_forward_hook(lambda *_, name=name: calls.append(name))
    for prompt in ("a fox", "a cat", "a red cat"):
        generator.generate_video(prompt, guidance_scale=1)
    return calls


def test_encoders_run_once_per_prompt_on_one_rank(model):
    calls = on_ranks(4, encoder_calls, model("wan-i2v"), VARIANTS["wan-i2v"].ours())
    assert calls == [["text", "image", "vae"] * 3, [], [], []]


def refused_on_the_second_rank(folder):
    generator = VideoGenerator.from_pretrained(folder, **BASE, sp_size=2)
    if torch.distributed.get_rank() == 1:
        engine.backend_for = Mock(side_effect=InputError("too old a GPU"))
    with pytest.raises(InputError) as caught:
        generator.generate_video()
    return str(caught.value)


def test_a_backend_that_one_rank_refuses_is_refused_on_all(model):
    assert on_ranks(2, refused_on_the_second_rank, model(), timeout=60) == ["too old a GPU"] * 2
