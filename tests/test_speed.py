"""What makes a step fast, checked by counting; and the commands that measure it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

import pretend_cuda
from fastvideo_cli import VideoGenerator
from fastvideo_cli.bench.meter import in_span, operator_seconds
from fastvideo_cli.jobs import backend
from fastvideo_cli.parallel import devices
from oracle import BASE, TILE, error, latents_of, random_windows, stock, write_strategy
from ranks import command, on_ranks


def test_fusing_keeps_one_copy_of_the_weights(model):
    transformer = VideoGenerator.from_pretrained(model())._engine.components["transformer"]
    stored = load_file(f"{model()}/transformer/diffusion_pytorch_model.safetensors")
    assert transformer.blocks[0].attn1.to_qkv.out_features == 3 * 48
    assert sum(x.numel() for x in transformer.parameters()) == sum(x.numel() for x in stored.values())


@pytest.mark.parametrize(("free", "calls"), [(1 << 40, 2), (1000, 6)])
def test_the_prompts_keys_are_computed_once_per_branch_where_memory_allows(model, monkeypatch, free, calls):
    generator, seen = VideoGenerator.from_pretrained(model(), **BASE), []
    generator._engine.components["transformer"].blocks[1].attn2.to_k.layer.register_forward_hook(
        lambda *_: seen.append(1)
    )
    monkeypatch.setattr(devices, "free_memory", lambda device: free)
    for prompt in ("a fox", "a cat"):
        assert error(latents_of(generator, prompt=prompt), stock(model(), prompt=prompt)) < 1e-4
    assert len(seen) == 2 * calls


class Syncs(TorchDispatchMode):
    """Notes what would make the host wait for a GPU, or copy to it, while `inside`."""

    inside = False

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        moves = (
            op is torch.ops.aten._to_copy.default and kwargs.get("device", args[0].device).type != args[0].device.type
        )
        host_index = op is torch.ops.aten.index.Tensor and any(x is not None and not x.is_cuda for x in args[1])
        if self.inside and (moves or host_index or op.__name__.startswith(("_local_scalar", "nonzero"))):
            self.seen.append(str(op))
        return op(*args, **kwargs or {})


def syncs_in_a_second_video(folder, settings):
    pretend_cuda.install()
    generator, syncs = VideoGenerator.from_pretrained(folder, device="cuda", dtype="fp32", **settings), Syncs()
    latents_of(generator)
    for block in generator._engine.components["transformer"].blocks:
        block.register_forward_pre_hook(lambda *_: setattr(syncs, "inside", True))
        block.register_forward_hook(lambda *_: setattr(syncs, "inside", False))
    with syncs:
        latents_of(generator)
    return syncs.seen


def test_a_block_never_waits_for_the_host(model):
    sparse = {"mask_strategy_file_path": write_strategy("s.json", random_windows()), "tile": TILE, "ring_degree": 2}
    assert on_ranks(2, syncs_in_a_second_video, model(), BASE | sparse) == [[], []]


def test_a_trace_shows_the_stages(fastvideo, model):
    fastvideo("generate", model_path=model(), **BASE | {"num_frames": 1}, trace="trace.json")
    assert {"denoise", "decode"} <= {
        event.get("name") for event in json.loads(Path("trace.json").read_text())["traceEvents"]
    }


def test_bench_attention_checks_and_times_each_backend(fastvideo):
    problem = {
        "grid": "4,6,10",
        "tile": "2,2,2",
        "window": "1,1,3",
        "heads": 2,
        "head_dim": 64,
        "backend": ["sdpa", "flash"],
    }
    result = json.loads(fastvideo("bench", "attention", **problem, json=True).stdout)
    rows = {row["name"]: row for row in result["rows"]}
    assert result["density"] == pytest.approx(1 / 2 * 1 / 3 * 3 / 5)
    assert rows["sdpa"]["error"] < 1e-2 and rows["sdpa"]["share_of_ideal"] > 0 and rows["flash"]["skipped"]
    assert "Not run: flash" in fastvideo("bench", "attention", **problem).stdout
    assert "either --grid" in fastvideo("bench", "attention", status=2).stderr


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


def timed_work(fastvideo, monkeypatch, **settings):
    seen = []
    monkeypatch.setattr(backend, "choose_backend", lambda *arguments: seen.append(arguments[-1]) or "sdpa")
    fastvideo("generate", prompt="a fox", **settings, dry_run=True)
    return seen[0]


def test_backends_are_timed_on_the_jobs_grid_text_heads_and_windows(fastvideo, monkeypatch):
    work = timed_work(fastvideo, monkeypatch, config="hunyuan-sta", sp_size=8)
    assert {(plan.tiling.grid, plan.text_keys, len(plan.windows)) for plan in work} == {((30, 48, 80), (256,), 1)}
    assert len(work) == 24 and len({plan.windows for plan in work}) > 1

    (plan,) = timed_work(fastvideo, monkeypatch, config="wan2.1-t2v-1.3b", window="1,3,5", ring_degree=2)
    assert plan.windows == ((1, 3, 5),) * 12 and plan.video_queries == pytest.approx(21 * 30 * 52 / 2, rel=0.05)
    assert all(plan.dense for plan in timed_work(fastvideo, monkeypatch, config="wan2.1-t2v-1.3b"))


def test_sage_implies_int8_and_avoids_a_ring(fastvideo):
    settings = {"config": "wan2.1-t2v-1.3b", "prompt": "a fox", "attention_backend": "sage", "dry_run": True}
    resolved = json.loads(fastvideo("generate", **settings, device="cuda:64", num_gpus=16).stdout)
    assert (resolved["attention_precision"], resolved["ring_degree"]) == ("int8", 1)
    assert "computes in int8" in fastvideo("generate", **settings, attention_precision="fp8", status=2).stderr
    assert "--ring-degree" in fastvideo("generate", **settings, ring_degree=2, status=2).stderr


def test_bench_step_counts_the_bytes_of_a_ring(model, capfd):
    flags = ["bench", "step", "--model-path", model(), "--height", "64", "--width", "64", "--num-frames", "5"]
    stdout = on_ranks(2, command, [*flags, "--guidance-scale", "1", "--ring-degree", "2", "--json"])[0]
    # Of the other rank's 16 tokens: k and v in two layers, and the output.
    assert json.loads(stdout)["bytes_received"] == 16 * (2 * 2 * 48 + 16) * 4


def test_doctor_reports_backends_and_an_exchange():
    report, other = on_ranks(2, command, ["doctor", "--device", "cpu"])
    assert "sdpa       usable" in report and "st-attn    not usable" in report and torch.__version__ in report
    assert "passed on 2 ranks over gloo" in report and not other
