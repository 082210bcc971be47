"""`fastvideo bench step`."""

import json

import pytest
import torch

from fastvideo_cli.bench.meter import in_span, operator_seconds
from tests.support.ranks import command, on_ranks


@pytest.mark.parametrize("name", ["wan-experts-i2v", "cog-5b-i2v", "hunyuan-1.5", "ltx", "sana"])
def test_bench_step_splits_the_time(fastvideo, model, name):
    size = {"height": 64, "width": 64, "num_frames": 9, "layers": 1, "repeats": 2}
    step = json.loads(fastvideo("bench", "step", model_path=model(name), **size, json=True).stdout)
    assert step["split"]["linear"] > 0 < step["stock_split"]["linear"] and step["layers"] == 1
    assert step["split"]["rest"] > 0 < step["stock_split"]["rest"]


def test_each_operator_counts_once_and_in_its_part():
    x = torch.randn(1, 1, 8, 8)
    with torch.profiler.profile() as profile:
        in_span("attention", lambda: x @ x)()
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
        torch.mm(x[0, 0], x[0, 0]).tanh()
        with torch.profiler.record_function("attention"):  # the Triton kernel's name
            x.exp()
    outermost = {event.name: event.cpu_time_total / 1e6 for event in profile.events() if not event.cpu_parent}
    attention = outermost["span of attention"] + outermost["aten::scaled_dot_product_attention"]
    wanted = {"attention": attention, "linear": outermost["aten::mm"], "sending": 0, "waiting": 0}
    assert operator_seconds(profile.events(), x.device) == pytest.approx(wanted)


def test_bench_step_counts_the_bytes_of_a_ring(model, capfd):
    flags = ["bench", "step", "--model-path", model(), "--height", "64", "--width", "64", "--num-frames", "5"]
    stdout = on_ranks(2, command, [*flags, "--guidance-scale", "1", "--ring-degree", "2", "--json"])[0]
    # Of the other rank's 16 tokens: k and v in two layers, and the output.
    assert json.loads(stdout)["bytes_received"] == 16 * (2 * 2 * 48 + 16) * 4
