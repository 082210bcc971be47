"""Any tile mask on the portable backends, and both public functions' gradients."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

from tests.support.tile_oracle import (
    COSINE,
    assert_matches,
    cosine,
    examples,
    expected,
    inputs,
    masked,
    plans,
    tile_numbers,
    video_mask,
)
from tile_attn import block_sparse_attention, gathered, sliding_tile_attention
from tile_attn.backends import attend
from tile_attn.geometry import Tiling
from tile_attn.mask import tile_means
from tile_attn.plan import Plan

GRID, TILE = (3, 5, 7), (2, 2, 3)
TILING = Tiling(GRID, TILE)
NUMBERS = tile_numbers(TILING)


def random_qkv(text=0, dtype=torch.float32):
    return torch.randn(3, 2, 105 + text, 3, 16, generator=torch.Generator().manual_seed(0), dtype=dtype).unbind()


def random_mask(batch=2, heads=3):
    mask = torch.rand(batch, heads, 18, 18, generator=torch.Generator().manual_seed(1)) < 0.3
    mask[:, :, 4] = False
    return mask


def definition(q, k, v, video, text_lengths=(0, 0)):
    """`video` is a mask of tokens. It is differentiable."""
    text = q.shape[1] - 105
    seen = F.pad(video.expand(2, 3, -1, -1), (0, text, 0, text), value=True)
    seen = seen & (torch.arange(105 + text) < 105 + torch.tensor(text_lengths).view(2, 1, 1, 1))
    scores = torch.einsum("bqhd,bkhd->bhqk", q.double(), k.double()) / 4
    return torch.einsum("bhqk,bkhd->bqhd", scores.masked_fill(~seen, -1e9).softmax(-1) * seen, v.double())


def of_tokens(mask):
    return mask[:, :, NUMBERS][..., NUMBERS]


@examples(80)
@given(plans(tiles=(3, 3, 4)), st.booleans(), st.sampled_from(["sdpa", "reference"]))
def test_a_mask_equals_its_definition_with_and_without_the_correction(plan, with_means, backend):
    plan = masked(plan, with_means=with_means)
    q, k, v = inputs(plan)
    assert_matches(attend(q, k, v, plan, backend, return_lse=True), expected(q, k, v, plan))


@pytest.mark.parametrize("shape", [(2, 3), (1, 3), (2, 1), (1, 1)])
@pytest.mark.parametrize(("text", "lengths"), [(0, (0, 0)), (4, (4, 0))])
@pytest.mark.parametrize("keys_at_once", [1, 1 << 14])
def test_the_public_function_broadcasts_sees_text_and_gives_zeros(monkeypatch, shape, text, lengths, keys_at_once):
    monkeypatch.setattr(gathered, "KEYS_AT_ONCE_ON_CPU", keys_at_once)
    q, k, v = random_qkv(text)
    mask = random_mask(*shape)
    out = block_sparse_attention(q, k, v, mask, grid=GRID, tile_size=TILE, text_length=lengths)
    assert_matches([out], [definition(q, k, v, of_tokens(mask), lengths)])
    assert not out[1, :105][NUMBERS == 4].any()


@pytest.mark.parametrize("value", [False, True])
def test_an_empty_mask_and_a_full_one(value):
    q, k, v = random_qkv()
    mask = torch.full((1, 1, 18, 18), value)
    assert_matches([block_sparse_attention(q, k, v, mask, GRID, TILE)], [definition(q, k, v, of_tokens(mask))])


def test_a_skipped_tile_is_neither_read_nor_computed():
    q, k, v = random_qkv()
    mask = random_mask()
    mask[..., [0, 7]] = False
    wanted = definition(q, k, v, of_tokens(mask))
    k[:, NUMBERS == 0] = v[:, NUMBERS == 7] = torch.nan
    assert_matches([block_sparse_attention(q, k, v, mask, GRID, TILE)], [wanted])

    kernel = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    count = {kernel: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v)}
    with FlopCounterMode(display=False, custom_mapping=count) as counter:
        block_sparse_attention(q, k, v, torch.eye(35, dtype=torch.bool)[None, None], GRID, (3, 1, 1))
    assert counter.get_total_flops() == 4 * 16 * 2 * 3 * 105 * 3


@pytest.mark.parametrize("precision", ["int8", "fp8", "int8-fp8"])
def test_8_bits_take_the_keys_mean_from_the_tiles_means_too(precision):
    plan = masked(Plan(TILING, ((1, 1, 1),) * 2, text_queries=3, text_keys=(3, 1)), with_means=True)
    q, k, v = inputs(plan)
    k += 5
    plan.mask.means[0].add_(5)
    assert cosine(attend(q, k, v, plan, "sdpa", precision=precision), expected(q, k, v, plan)[0]) > COSINE[precision]


def test_means_count_only_a_tiles_own_tokens():
    k = random_qkv(text=2)[1]
    wanted = torch.stack([k[:, :105][:, tile == NUMBERS].mean(1) for tile in range(18)], 1)
    assert_matches([tile_means(k, TILING)], [wanted])


@pytest.mark.parametrize(
    ("mask", "message"),
    [
        (torch.ones(1, 1, 18, 18), "boolean tensor, but is torch.float32"),
        ([[True]], "but is list"),
        (torch.ones(18, 18, dtype=torch.bool), r"must be \[2 or 1, 3 or 1, 18, 18\]"),
        (torch.ones(1, 2, 18, 18, dtype=torch.bool), r"but is \[1, 2, 18, 18\]"),
        (torch.ones(1, 1, 105, 105, dtype=torch.bool), r"has \(2, 3, 3\) tiles"),
    ],
)
def test_a_bad_mask_is_refused(mask, message):
    with pytest.raises(ValueError, match=message):
        block_sparse_attention(*random_qkv(), mask, GRID, TILE)


WINDOWS = [(1, 1, 1), (1, 3, 1), (9, 9, 9)]
CALLS = {
    "windows": (sliding_tile_attention, WINDOWS, torch.stack([video_mask(GRID, TILE, w) for w in WINDOWS])[None]),
    "mask": (block_sparse_attention, random_mask(), of_tokens(random_mask())),
}


@pytest.mark.parametrize("kind", CALLS)
@pytest.mark.parametrize(("text", "lengths"), [(0, (0, 0)), (4, (3, 0))])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float64, 1e-12), (torch.float32, 2e-5), (torch.bfloat16, 0.2)])
def test_gradients_equal_the_definitions(kind, text, lengths, dtype, tolerance):
    function, pattern, video = CALLS[kind]
    qkv = [x.requires_grad_() for x in random_qkv(text, dtype)]
    weights = random_qkv(text, dtype)[0].flip(1)
    out = function(*qkv, pattern, GRID, TILE, lengths)
    with torch.no_grad():
        assert torch.equal(out, function(*qkv, pattern, GRID, TILE, lengths))
    wanted = torch.autograd.grad(definition(*qkv, video, lengths), qkv, weights.double())
    assert_matches(torch.autograd.grad(out.mul_(1), qkv, weights), wanted, tolerance)


@pytest.mark.parametrize("kind", CALLS)
def test_another_backend_runs_forward_and_refuses_backward(kind):
    function, pattern, video = CALLS[kind]
    q, k, v = random_qkv()
    out = function(q, k.requires_grad_(), v, pattern, GRID, TILE, backend="reference")
    assert_matches([out], [definition(q, k, v, video)])
    with pytest.raises(RuntimeError, match='pass backend="sdpa"'):
        out.sum().backward()
