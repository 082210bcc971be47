"""Which layout a number of GPUs gets."""

import json

import pytest

from fastvideo_cli.parallel.layout import choose_layout


@pytest.mark.parametrize(
    ("given", "heads", "guided", "per_node", "expected"),
    [
        ({"num_gpus": 8}, 40, True, 8, (4, 1, True)),
        ({"num_gpus": 8}, 24, False, 8, (8, 1, False)),
        ({"num_gpus": 8}, 12, False, 8, (8, 2, False)),
        ({"num_gpus": 7}, 12, True, 7, (7, 7, False)),
        ({"sp_size": 8}, 12, True, 8, (8, 1, False)),
        ({"sp_size": 16}, 48, True, 8, (16, 2, False)),
        ({"num_gpus": 4, "ring_degree": 2}, 12, True, 4, (4, 2, False)),
    ],
)
def test_the_choice_of_layout(monkeypatch, given, heads, guided, per_node, expected):
    monkeypatch.setattr("fastvideo_cli.parallel.layout.local_ranks", lambda ranks: per_node)
    chosen = choose_layout(given, heads, guided)
    assert (chosen.sp_size, chosen.ring_degree, chosen.cfg_parallel) == expected


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"num_gpus": 4, "ring_degree": 3}, "--num-gpus 4 --sp-size 2 --ring-degree 2 --cfg-parallel"),
        ({"cfg_parallel": True, "guidance_scale": 1}, "needs a second guidance branch"),
        ({"num_gpus": 2, "kv_exchange": "stale"}, "needs --ring-degree"),
        ({"warmup_steps": 2}, "would do nothing"),
        ({"shard_weights": True, "dp_size": 2}, "that is 1"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(fastvideo, model, settings, message):
    assert message in fastvideo("generate", model_path=model(), prompt="a fox", **settings, status=2).stderr


def test_the_chosen_layout_is_said(fastvideo, model):
    result = fastvideo("generate", model_path=model(), prompt="a fox", num_gpus=6, dry_run=True)
    assert "--sp-size 3 --ring-degree 1 --cfg-parallel" in result.stderr and json.loads(result.stdout)["cfg_parallel"]
