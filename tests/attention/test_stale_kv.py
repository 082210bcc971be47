"""`--kv-exchange stale` and `frozen`, against the method stated in one process on the stock pipeline."""

import itertools

import pytest
import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from fastvideo_cli import VideoGenerator
from fastvideo_cli.attention.blocks import ring_tiles
from fastvideo_cli.parallel import devices
from tests.support import collectives
from tests.support.oracle import (
    BASE,
    GRID,
    TILE,
    error,
    ours,
    random_windows,
    record,
    stock,
    window_mask,
    write_strategy,
)
from tests.support.ranks import on_ranks
from tests.support.stale_oracle import stale_on_one_rank
from tests.support.variants import VARIANTS
from tile_attn.geometry import Tiling

STEPS = {"num_inference_steps": 5}
DENSE = [[[(9, 9, 9)] * 3] * 2] * 5


class Statement(TorchFunctionMode):
    """A query sees its own ring rank's keys of this step, and the others' of the step that `source` names."""

    def __init__(self, owner, windows, source):
        super().__init__()
        self.same, self.windows, self.source, self.past = owner[:, None] == owner, windows, source, {}
        self.calls = itertools.product(range(5), range(2), range(2))

    def __torch_function__(self, function, types, args=(), kwargs=None):
        if function is not F.scaled_dot_product_attention or args or kwargs["key"].shape[2] != len(self.same):
            return function(*args, **kwargs or {})
        step, branch, layer = next(self.calls)
        fresh = self.past[step, branch, layer] = kwargs["key"], kwargs["value"]
        k, v = (torch.cat(pair, dim=2) for pair in zip(fresh, self.past[self.source(step), branch, layer]))
        mask = torch.stack([window_mask(GRID, TILE, window) for window in self.windows[step][layer]])
        return function(kwargs["query"], k, v, torch.cat([mask & self.same, mask & ~self.same], dim=-1))


def owners(sparse):
    if not sparse:
        return torch.arange(175) // 88
    tile = torch.cartesian_prod(*map(torch.arange, GRID)) // 2 @ torch.tensor([12, 4, 1])
    return torch.isin(tile, torch.tensor(ring_tiles(Tiling(GRID, TILE), 2)[1]))


def late(*args):
    collectives.watch(late=True)
    return ours(*args)


@pytest.mark.parametrize("ranks", [2, 4])
@pytest.mark.slow
def test_stale_kv_follows_the_method(model, ranks):
    windows = random_windows(steps=5)
    sparse = {"mask_strategy_file_path": write_strategy("s.json", windows), "tile": TILE}
    sources = {"stale": lambda step: step - (step >= 2), "frozen": lambda step: min(step, 1)}
    videos, expected = [{"kv_exchange": "frozen", "warmup_steps": 5}], [stock(model(), **STEPS)]
    for mode, is_sparse in itertools.product(sources, (False, True)):
        videos.append({"kv_exchange": mode, "warmup_steps": 2} | (sparse if is_sparse else {}))
        with Statement(owners(is_sparse), windows if is_sparse else DENSE, sources[mode]):
            expected.append(stock(model(), **STEPS))
    results = on_ranks(ranks, late, model(), BASE | STEPS | {"sp_size": ranks, "ring_degree": 2}, *videos)[0]
    assert max(map(error, results, expected)) < 1e-4
    assert min(error(expected[0], expected[1]), error(expected[1], expected[3])) > 1e-2


@pytest.mark.parametrize("sparse", [False, True])
def test_the_oracle_for_pairs_of_options_states_the_same_method(model, sparse):
    windows = random_windows(steps=5) if sparse else DENSE
    strategy = {"mask_strategy_file_path": write_strategy("s.json", windows), "tile": TILE} if sparse else {}
    with Statement(owners(sparse), windows, lambda step: step - (step >= 2)):
        expected = stock(model(), **STEPS)
    with stale_on_one_rank(warmup_steps=2):
        assert error(ours(model(), BASE | STEPS | strategy), expected) < 1e-4


def test_a_new_expert_gets_fresh_keys(model):
    # At this shift the steps' noise levels are 1, 0.92, 0.82, 0.67 and 0.43, so the second expert starts at step 3.
    with Statement(owners(False), DENSE, lambda step: 0 if step < 3 else 3):
        expected = stock(model("wan-experts"), **STEPS)
    settings = BASE | STEPS | {"ring_degree": 2, "kv_exchange": "frozen", "warmup_steps": 1}
    assert error(on_ranks(2, ours, model("wan-experts"), settings)[0], expected) < 1e-4


def exchanges_per_video(folder, settings, *videos):
    seen, generator, results = collectives.watch(), VideoGenerator.from_pretrained(folder, **settings), []
    for video in videos:
        seen.clear()
        generator.generate_video(output_path="video.mp4", overwrite=True, **video)
        results.append(len(seen))
    return results


def test_frozen_stops_exchanging_and_a_record_keeps_the_ring(model, fastvideo):
    frozen = {"kv_exchange": "frozen", "warmup_steps": 1}
    videos = [frozen | {"num_inference_steps": steps} for steps in (2, 5)]
    short, long = on_ranks(2, exchanges_per_video, model(), BASE | {"ring_degree": 2}, *videos)[0]
    assert long - short == 3 * 2  # only the gather of each call's result
    assert record()["settings"]["kv_exchange"] == "frozen"
    assert '"ring_degree": 2' in fastvideo("generate", config="video.json", dry_run=True).stdout


def test_linear_attention_takes_old_states(model):
    settings = VARIANTS["sana"].ours() | {"num_inference_steps": 4, "ring_degree": 2}
    videos = [{}, *({"kv_exchange": mode, "warmup_steps": n} for mode in ("stale", "frozen") for n in (1, 3, 4))]
    exact, stale, last_stale, warm, frozen, last_frozen, _ = on_ranks(2, late, model("sana"), settings, *videos)[0]
    assert error(warm, exact) < 1e-6 and torch.equal(last_stale, last_frozen)
    assert 1e-4 < error(last_stale, exact) < error(stale, exact) < 1 and error(stale, frozen) > 1e-4


def with_little_memory(folder):
    devices.free_memory = lambda device: 2 * 2 * 87 * 48 * 2 * 4  # branches, layers, tokens, width, k and v, bytes
    with pytest.raises(ValueError, match="would keep") as caught:
        ours(folder, BASE | {"ring_degree": 2, "kv_exchange": "stale", "warmup_steps": 1})
    return bool(caught)


def test_buffers_that_cannot_fit_are_refused(model):
    assert on_ranks(2, with_little_memory, model()) == [True, True]
