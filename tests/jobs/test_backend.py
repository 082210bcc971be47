"""The choice of an attention backend for a job."""

import json

import pytest

from fastvideo_cli.jobs import backend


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
