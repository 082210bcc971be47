"""8-bit attention on the portable path."""

from dataclasses import replace

import pytest
import torch

from tests.support.tile_oracle import COSINE, assert_matches, cosine, expected, held, inputs
from tile_attn.backends import attend
from tile_attn.geometry import Tiling
from tile_attn.plan import Plan
from tile_attn.quantise import mean_key

PLAN = Plan(Tiling((3, 7, 18), (2, 4, 4)), ((1, 1, 3), (9, 9, 9)), text_queries=4, text_keys=(4, 1))
each_precision = pytest.mark.parametrize("precision", ["int8", "fp8"])


@each_precision
@pytest.mark.parametrize("backend", ["reference", "sdpa"])
def test_it_rounds_yet_stays_close_even_when_the_keys_share_an_offset(backend, precision):
    q, k, v = inputs(PLAN, head_dim=64)
    wanted, _ = expected(q, k, v, PLAN)
    out = attend(q, k + 100, v, PLAN, backend, precision=precision)
    assert COSINE[precision] < cosine(out, wanted) < 1 - 1e-6


@each_precision
def test_the_backends_round_alike(precision):
    problem = *inputs(PLAN), PLAN
    results = [attend(*problem, name, precision=precision, return_lse=True) for name in ("reference", "sdpa")]
    assert_matches(*results, tolerance=1e-5 if precision == "int8" else 5e-3)


@each_precision
def test_a_large_tile_does_not_coarsen_the_others(precision):
    q, k, v = inputs(PLAN)
    before = attend(q, k, v, PLAN, "sdpa", precision=precision)
    q[:, :32] *= 1000
    assert torch.equal(attend(q, k, v, PLAN, "sdpa", precision=precision)[:, 32:], before[:, 32:])


@each_precision
@pytest.mark.parametrize("factors", [(0, 1, 1), (1, 0, 1), (0, 0, 0), (1e4, 1e4, 1e4)])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_zero_and_huge_inputs_give_finite_results(precision, factors, dtype):
    q, k, v = (x * factor for x, factor in zip(inputs(PLAN, dtype=dtype), factors))
    out = attend(q, k, v, PLAN, "sdpa", precision=precision)
    assert out.dtype == dtype and out.isfinite().all()


def test_sets_of_key_tiles_that_share_a_mean_merge_into_the_whole():
    plan = replace(PLAN, text_keys=())
    q, k, v = inputs(plan)
    options = {"precision": "int8", "return_lse": True, "key_mean": mean_key(k, plan)}
    parts = [
        attend(q, k[:, held(plan, tiles)], v[:, held(plan, tiles)], replace(plan, key_tiles=tiles), "sdpa", **options)
        for tiles in (tuple(range(7)), tuple(range(7, 20)))
    ]
    outs, lses = map(torch.stack, zip(*parts))
    whole = attend(q, k, v, plan, "sdpa", precision="int8", return_lse=True)
    assert_matches([(lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)], whole)
