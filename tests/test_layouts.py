"""Every exact layout gives one rank's video."""

import functools
import json
import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import collectives
import pretend_cuda
import tiny
from fastvideo_cli import VideoGenerator
from fastvideo_cli.attention.blocks import ring_tiles
from fastvideo_cli.attention.ring import LocalKV
from fastvideo_cli.parallel.layout import choose_layout
from fastvideo_cli.parallel.mesh import Group
from oracle import BASE, TILE, error, latents_of, ours, random_windows, stock, write_strategy
from ranks import on_ranks
from tile_attn.geometry import Tiling
from variants import VARIANTS


def layout(ulysses=1, ring=1, halves=False, **more):
    return {"sp_size": ulysses * ring, "ring_degree": ring, "cfg_parallel": halves, **more}


LAYOUTS = {
    2: [layout(2), layout(ring=2), layout(halves=True), layout(2, shard_weights=True)],
    3: [layout(3), layout(ring=3)],
    4: [
        layout(4),
        layout(ring=4),
        layout(2, 2),
        layout(2, halves=True),
        layout(ring=2, halves=True, shard_weights=True),
    ],
    8: [layout(2, 2, halves=True)],
}


def cases(name):
    """A model's settings, and its dense and sparse videos."""
    settings = VARIANTS[name].ours() if name in VARIANTS else BASE
    heads = 11 if name == "wan-many-heads" else 3
    sparse = {"mask_strategy_file_path": write_strategy(f"{heads}.json", random_windows(heads=heads)), "tile": TILE}
    return settings, [{}] if name == "sana" else [{}, sparse]


@pytest.fixture(scope="module")
def alone(model):
    @functools.cache
    def latents(name):
        settings, videos = cases(name)
        return ours(model(VARIANTS[name].model if name in VARIANTS else name), settings, *videos)

    return latents


def in_each(layouts, folder, settings, videos):
    return [ours(folder, settings | one, *videos) for one in layouts]


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("wan", 2),
        ("wan", 3),
        ("wan", 4),
        ("wan", 8),
        ("hunyuan", 2),
        ("hunyuan", 3),
        ("hunyuan", 4),
        ("wan-many-heads", 2),
    ]
    + [(name, 2) for name in ("wan-experts-i2v", "wan-i2v", "cog-1.5-i2v", "hunyuan-1.5", "ltx-image")]
    + [("sana", 2), ("sana", 4)],
)
def test_every_layout_equals_one_rank(model, alone, name, size):
    expected, folder = alone(name), model(VARIANTS[name].model if name in VARIANTS else name)
    for one, results in zip(LAYOUTS[size], on_ranks(size, in_each, LAYOUTS[size], folder, *cases(name))[0]):
        assert max(map(error, results, expected)) < 1e-4, one


def late_on_pretend_gpus(layouts, *args):
    pretend_cuda.install()
    seen = collectives.watch(late=True)
    return in_each([one | {"device": "cuda", "dtype": "fp32"} for one in layouts], *args), seen


@pytest.mark.parametrize("name", ["wan-many-heads", "hunyuan", "sana"])
def test_exchanges_survive_nccls_rules(model, alone, name):
    layouts = [layout(2, halves=True), layout(2, 2), layout(ring=4, kv_exchange="stale", warmup_steps=3)]
    ranks = on_ranks(4, late_on_pretend_gpus, layouts, model(name), *cases(name))
    collectives.assert_same_order([seen for _, seen in ranks])
    for results in ranks[0][0]:
        assert max(map(error, results, alone(name))) < 1e-4


def test_a_ring_shares_one_key_mean_in_8_bits(model):
    settings = VARIANTS["hunyuan"].ours() | {"window": (9, 9, 9), "tile": TILE}  # so that both members hold tiles
    exact, rounded = ours(model("hunyuan"), settings, {}, {"attention_precision": "int8"})
    ring = on_ranks(2, ours, model("hunyuan"), settings | layout(ring=2, attention_precision="int8"))[0]
    assert error(ring, exact) > 1e-5 and error(ring, rounded) < 0.3 * error(rounded, exact)


def bytes_received(rows):
    seen, axis, tiling = (
        collectives.watch(),
        Group.of(torch.distributed.process_group.WORLD),
        Tiling((30, 48, 80), (6, 8, 8)),
    )
    tokens, totals = tiling.count_tokens(ring_tiles(tiling, axis.size)[axis.rank]), []
    for windows in rows:
        keys = torch.zeros(1, tokens, len(windows), 1)
        for chunk in LocalKV(keys, keys, tiling, axis).exchange(windows):
            chunk.handle()
        totals.append(sum(size for _, size in seen) / len(windows))
        seen.clear()
    return totals


def test_a_sparse_ring_moves_a_quarter_of_the_bytes():
    dense, local, mixed = map(
        sum, zip(*on_ranks(8, bytes_received, [((5, 6, 10),), ((3, 3, 3),), ((5, 6, 10), (3, 3, 3))]))
    )
    assert dense == 7 * 30 * 48 * 80 * 2 * 4
    assert local <= 0.25 * dense and mixed == (dense + local) / 2


def share_held(folder):
    generator = VideoGenerator.from_pretrained(folder, shard_weights=True, **BASE)
    latents_of(generator)
    weights = list(generator._engine.components["transformer"].parameters())
    return sum(getattr(x, "_local_tensor", x).numel() for x in weights) / sum(x.numel() for x in weights)


def test_four_ranks_hold_about_a_quarter_of_the_weights(model):
    assert max(on_ranks(4, share_held, model())) < 0.35


def encoder_calls(folder, settings):
    generator, calls = VideoGenerator.from_pretrained(folder, **settings), []
    parts = generator._engine.components
    for name, module in [
        ("text", parts["text_encoder"]),
        ("image", parts["image_encoder"]),
        ("vae", parts["vae"].quant_conv),
    ]:
        if module:
            module.register_forward_hook(lambda *_, name=name: calls.append(name))
    for prompt in ("a fox", "a cat", "a red cat"):
        generator.generate_video(prompt, guidance_scale=1)
    return calls


def test_encoders_run_once_per_prompt_on_one_rank(model):
    calls = on_ranks(4, encoder_calls, model("wan-i2v"), VARIANTS["wan-i2v"].ours())
    assert calls == [["text", "image", "vae"] * 3, [], [], []]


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
        ({"shard_weights": True}, "that is 1"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(fastvideo, model, settings, message):
    assert message in fastvideo("generate", model_path=model(), prompt="a fox", **settings, status=2).stderr


def test_the_chosen_layout_is_said(fastvideo, model):
    result = fastvideo("generate", model_path=model(), prompt="a fox", num_gpus=6, dry_run=True)
    assert "--sp-size 3 --ring-degree 1 --cfg-parallel" in result.stderr and json.loads(result.stdout)["cfg_parallel"]


def with_own_seed(folder):
    with pytest.raises(ValueError, match="Ranks 0 and 1 differ: --seed is 0 and 1") as caught:
        VideoGenerator.from_pretrained(folder, seed=torch.distributed.get_rank())
    return bool(caught)


def test_ranks_that_differ_stop(model):
    assert on_ranks(2, with_own_seed, model()) == [True, True]


def test_two_nodes_without_a_shared_disk(model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    script = Path(__file__).parents[1] / "scripts/torchrun_nodes.sh"
    env = os.environ | {"NODES": "2", "GPUS": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port)}
    env["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{env['PATH']}"
    flags = tiny.flags(BASE | {"model_path": model(), "sp_size": 2, "save_latents": "l.safetensors"})
    nodes = []
    for node in "01":
        os.mkdir(node)
        nodes.append(subprocess.Popen([script, *flags], cwd=node, env=env | {"NODE_RANK": node}))
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert error(load_file("0/l.safetensors")["latents"], stock(model())) < 1e-4 and not os.listdir("1")
