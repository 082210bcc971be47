"""8-bit attention on the portable path."""

from dataclasses import replace

import pytest
import torch

from tests.support.tile_oracle import COSINE, assert_matches, cosine, expected, held, inputs
from tile_attn import block_sparse_attention, sliding_tile_attention
from tile_attn.backends import attend
from tile_attn.geometry import Tiling
from tile_attn.plan import Plan
from tile_attn.quantise import mean_key
from tile_attn.trials import relative_error

PLAN = Plan(Tiling((3, 7, 18), (2, 4, 4)), ((1, 1, 3), (9, 9, 9)), text_queries=4, text_keys=(4, 1))
each_precision = pytest.mark.parametrize("precision", ["int8", "fp8", "int8-fp8"])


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


def test_int8_fp8_has_the_scores_of_int8_and_an_error_between_the_others():
    q, k, v = inputs(PLAN, head_dim=64)
    wanted, _ = expected(q, k, v, PLAN)
    results = [attend(q, k, v, PLAN, "sdpa", precision=name, return_lse=True) for name in ("int8", "int8-fp8", "fp8")]
    int8, mixed, fp8 = (relative_error(out, wanted) for out, _ in results)
    assert 2 * int8 < mixed < 0.8 * fp8
    assert_matches([results[1][1]], [results[0][1]])


@each_precision
def test_the_public_functions_round_windows_and_masks_alike_and_have_no_backward(precision):
    q, k, v = (x[:, : PLAN.video_keys + 4] for x in inputs(PLAN, head_dim=64))
    options = {"grid": (3, 7, 18), "tile_size": (2, 4, 4), "text_length": PLAN.text_keys, "precision": precision}
    mask = torch.stack([PLAN.tiling.seen(window) for window in PLAN.windows])[None]
    windowed = sliding_tile_attention(q.requires_grad_(), k, v, PLAN.windows, **options)
    assert COSINE[precision] < cosine(windowed, expected(q, k, v, PLAN)[0]) < 1 - 1e-6
    assert_matches([block_sparse_attention(q, k, v, mask, **options)], [windowed], 5e-3)
    with pytest.raises(RuntimeError, match=f"in {precision} has no backward pass"):
        windowed.sum().backward()


def test_a_mask_refuses_an_unknown_precision():
    q = torch.zeros(1, 4, 1, 8)
    with pytest.raises(ValueError, match="Unknown attention precision 'int4'"):
        block_sparse_attention(q, q, q, torch.ones(1, 1, 1, 1, dtype=torch.bool), (1, 2, 2), precision="int4")


def merged_halves(q, k, v, plan, precision):
    options = {"precision": precision, "return_lse": True, "key_mean": mean_key(k, plan)}
    parts = [
        attend(q, k[:, held(plan, tiles)], v[:, held(plan, tiles)], replace(plan, key_tiles=tiles), "sdpa", **options)
        for tiles in (tuple(range(7)), tuple(range(7, 20)))
    ]
    outs, lses = map(torch.stack, zip(*parts))
    return (lses.softmax(0)[..., None] * outs).sum(0), lses.logsumexp(0)


def test_sets_of_key_tiles_that_share_a_mean_merge_into_the_whole():
    plan = replace(PLAN, text_keys=())
    q, k, v = inputs(plan)
    whole = attend(q, k, v, plan, "sdpa", precision="int8", return_lse=True)
    assert_matches(merged_halves(q, k, v, plan, "int8"), whole)


def test_a_ring_in_int8_fp8_is_as_close_as_one_rank():
    """Each set of keys has its own scales for v and its own peak for the probabilities, so the bits differ."""
    plan = replace(PLAN, text_keys=())
    q, k, v = inputs(plan)
    wanted, _ = expected(q, k, v, plan)
    whole = attend(q, k, v, plan, "sdpa", precision="int8-fp8")
    out, _ = merged_halves(q, k, v, plan, "int8-fp8")
    assert relative_error(out, wanted) < 1.1 * relative_error(whole, wanted)
