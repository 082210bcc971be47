"""No run is lost: resuming, NaNs, dead ranks and hung ones."""

import os
import signal
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

import ranks
import tiny
from fastvideo_cli import VideoGenerator
from fastvideo_cli.cli.ranks import on_ranks as run_ranks
from fastvideo_cli.denoise.hooks import running_generation
from fastvideo_cli.engine.events import Step
from fastvideo_cli.messages import Failure, RunError, explain
from fastvideo_cli.models.wan_vae import Strips
from fastvideo_cli.outputs.target import claim
from fastvideo_cli.pool import launch
from oracle import BASE, TILE, error, latents_of, ours, record
from ranks import on_ranks
from scripts import kill_test
from variants import FAMILIES, VARIANTS

SMALL = BASE | {"height": 48, "width": 80, "num_frames": 9, "num_inference_steps": 6}


def interrupt(generator, after, **settings):
    def press_ctrl_c(*_):
        if running_generation().position.step == after:
            raise KeyboardInterrupt

    hooks = [expert.register_forward_pre_hook(press_ctrl_c) for expert in generator._engine.experts.values()]
    with pytest.raises(KeyboardInterrupt):
        latents_of(generator, **settings)
    for hook in hooks:
        hook.remove()


def interrupted(folder, settings, after):
    interrupt(VideoGenerator.from_pretrained(folder, **settings), after)


def journal():
    return sorted(Path().glob(".*.journal/*.safetensors"))


CASES = [(name, {}) for name in (*FAMILIES, "cog-5b")]
CASES += [("wan-experts", {"window": "auto", "max_attention_error": 0.6, "tile": (1, 1, 2), "dense_steps": 0})]
CASES += [("wan-experts", {"scheduler": "dmd"}), ("wan-experts", {"dtype": "bf16"})]


@pytest.mark.parametrize(("name", "more"), CASES)
def test_resuming_gives_the_same_bits(model, name, more):
    variant = VARIANTS[name]
    generator = VideoGenerator.from_pretrained(
        model(variant.model), **variant.ours() | {"num_inference_steps": 6} | more
    )
    expected, density = latents_of(generator), record()["attention"]["density"]
    interrupt(generator, 2)
    assert torch.equal(latents_of(generator), expected)
    assert (record()["resumed_steps"], record()["attention"]["density"]) == (2, density) and not list(Path().glob(".*"))


def test_resuming_on_other_ranks_and_other_settings(model):
    expected = ours(model(), SMALL)
    on_ranks(2, interrupted, model(), SMALL | {"cfg_parallel": True}, 3)
    assert error(on_ranks(3, ours, model(), SMALL)[0], expected) < 1e-4 and record()["resumed_steps"] == 3
    interrupted(model(), SMALL | {"seed": 1}, 3)
    assert torch.equal(ours(model(), SMALL), expected) and record()["resumed_steps"] == 0


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:-9] + bytes(9), lambda data: b""])
def test_a_torn_journal_loses_only_its_last_step(model, damage):
    generator = VideoGenerator.from_pretrained(model(), **SMALL)
    expected = latents_of(generator)
    interrupt(generator, 4)
    journal()[-1].write_bytes(damage(journal()[-1].read_bytes()))
    assert torch.equal(latents_of(generator), expected) and record()["resumed_steps"] == 3


def test_resuming_with_the_cache_says_that_the_result_differs(model, caplog):
    generator = VideoGenerator.from_pretrained(model(), **SMALL, cache_threshold=100)
    interrupt(generator, 2)
    latents_of(generator)
    assert "differ slightly" in caplog.text and record()["skipped_steps"]["conditional"] == [3, 4, 5]


def test_after_a_failed_decode_the_same_command_only_decodes(fastvideo, model, monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    with monkeypatch.context() as patch:
        patch.setattr(Strips, "decode", fail)
        result = fastvideo("generate", model_path=model(), **SMALL, status=1)
    assert "smallest tiles" in result.stderr and not list(Path("outputs").glob("*.mp4"))
    video = fastvideo("generate", model_path=model(), **SMALL).stdout.strip()
    assert record(video)["resumed_steps"] == 6 and len(os.listdir("outputs")) == 2


def test_a_nan_stops_the_run_at_its_step(model):
    generator = VideoGenerator.from_pretrained(model(), **SMALL, attention_precision="int8")

    def spoil(_block, _args, output):
        position = running_generation().position
        return output * torch.nan if (position.step, position.branch) == (1, 1) else output

    generator._engine.components["transformer"].blocks[1].register_forward_hook(spoil)
    with pytest.raises(RunError, match=r"Step 2 of 6 gave NaN.*8-bit"):
        latents_of(generator)
    assert len(journal()) == 1 and not Path("video.mp4").exists()


def test_two_runs_share_a_folder(model):
    generator = VideoGenerator.from_pretrained(model(), **SMALL)
    job = generator._engine.model.job({})
    with claim(job.settings, job.key) as held:
        with pytest.raises(RunError, match="Another run is making"):
            generator.generate_video()
        assert generator.generate_video(guidance_scale=2) == str(held.video).replace(".mp4", "-2.mp4")


@pytest.mark.parametrize("size", [1, 2])
def test_killed_runs_end_with_the_same_latents(model, size):
    flags = tiny.flags(SMALL | {"model_path": model(), "window": "auto", "tile": TILE})
    assert kill_test.survives(flags, size, kills=3)[0] == 3


def misbehave(how):
    rank = torch.distributed.get_rank()
    if how == "slow":
        time.sleep(3 * rank)
        return 0
    if rank == 1:
        {"raise": lambda: 1 / 0, "exit": partial(os._exit, 7)}.get(
            how, lambda: os.kill(os.getpid(), getattr(signal, how))
        )()
    time.sleep(600)


@pytest.fixture
def quick_workers(monkeypatch):
    monkeypatch.setattr(launch.multiprocessing, "get_context", lambda _: ranks.CONTEXT)


@pytest.mark.parametrize(
    ("how", "message"),
    [
        ("raise", "Rank 1: ZeroDivisionError"),
        ("exit", "Rank 1 exited with status 7"),
        ("SIGKILL", "Rank 1 was killed by SIGKILL"),
        ("SIGSTOP", "A rank hangs"),
    ],
)
def test_a_rank_that_fails_ends_all(quick_workers, how, message):
    with pytest.raises(Failure, match=message):
        run_ranks(partial(misbehave, how), 3, "cpu", timeout=3)
    assert not launch.multiprocessing.active_children()


def test_a_slow_rank_is_no_hang(quick_workers):
    assert run_ranks(partial(misbehave, "slow"), 2, "cpu", timeout=2) == 0


def hang_in_a_step(folder):
    generator = VideoGenerator.from_pretrained(folder, **SMALL, sp_size=2, timeout=1)
    if torch.distributed.get_rank():
        generator._engine.components["transformer"].blocks[1].register_forward_hook(lambda *_: time.sleep(600))
    return latents_of(generator)


def hang_between_steps(folder):
    engine = VideoGenerator.from_pretrained(folder, **SMALL, sp_size=2, timeout=1)._engine
    engine.run(engine.model.job({}), lambda event: isinstance(event, Step) and time.sleep(600))


@pytest.mark.parametrize("hang", [hang_in_a_step, hang_between_steps])
def test_a_rank_stuck_in_a_step_times_the_others_out(quick_workers, model, hang):
    with pytest.raises(Failure, match="--timeout"):
        run_ranks(partial(hang, model()), 2, "cpu")


def test_an_exchange_that_another_ones_timeout_closed_is_a_hang_too():
    assert "--timeout" in explain(RuntimeError("Application timeout caused pair closure")).text


def test_killing_the_parent_ends_its_workers_and_keeps_the_steps(model):
    settings = SMALL | {"num_inference_steps": 300, "sp_size": 2, "output_path": "video.mp4"}
    parent = subprocess.Popen(
        [sys.executable, "-m", "fastvideo_cli", "generate", *tiny.flags(settings | {"model_path": model()})]
    )
    while len(journal()) < 2:
        assert parent.poll() is None
        time.sleep(0.05)
    workers = psutil.Process(parent.pid).children()
    parent.kill(), parent.wait()
    _, alive = psutil.wait_procs(workers, timeout=10)
    assert len(workers) >= 2 and all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    assert not Path("video.mp4").exists() and load_file(journal()[0]).keys() == {"0", "1"}
