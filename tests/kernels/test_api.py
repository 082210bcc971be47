import pytest
import torch

import tile_attn
from tests.support.tile_oracle import assert_matches, expected
from tile_attn import sliding_tile_attention, tile, untile
from tile_attn.geometry import Tiling
from tile_attn.plan import Plan

X = torch.zeros(2, 27, 2, 8)
CALL = {"q": X, "k": X, "v": X, "windows": [(1, 1, 1)] * 2, "grid": (2, 3, 4), "tile_size": (1, 2, 2)}


def test_five_names_are_public():
    names = ["block_sparse_attention", "paged_attention", "sliding_tile_attention", "tile", "untile"]
    assert sorted(tile_attn.__all__) == names


@pytest.mark.parametrize("grid", [(5, 7, 9), (1, 3, 5), (7, 9, 9)])
@pytest.mark.parametrize("text_length", [0, 3, [4, 0], torch.tensor([1, 2])])
def test_any_grid_and_text_equal_masked_attention(grid, text_length):
    tiling, windows = Tiling(grid, (6, 8, 8)), ((1, 1, 1), (3, 1, 2))
    # The channels are not contiguous.
    q, k, v = torch.randn(3, 2, 8, tiling.tokens + 4, 2, generator=torch.Generator().manual_seed(0)).movedim(2, -1)
    lengths = tuple(torch.as_tensor(text_length).expand(2).tolist())
    wanted, _ = expected(q, k, v, Plan(tiling, windows, text_queries=4, text_keys=lengths))
    assert_matches([sliding_tile_attention(q, k, v, windows, grid=grid, text_length=text_length)], [wanted])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"q": X[0]}, r"one shape \[B, S, heads, D\], but have \[27, 2, 8\]"),
        ({"v": X[:, :24]}, "one shape"),
        ({"k": X.half()}, "one floating-point dtype"),
        (dict.fromkeys("qkv", X.long()), "floating-point"),
        ({"k": X.to("meta")}, "one device"),
        ({"grid": (2, 4, 4)}, "S of 32 or more"),
        ({"grid": (6, 4)}, "grid must be three positive integers"),
        ({"tile_size": (1, 0, 2)}, "tile_size must be three positive integers"),
        ({"windows": (3, 3, 3)}, "each of the 2 heads"),
        ({"windows": 3}, "each of the 2 heads"),
        ({"windows": [(1, 1, 1), (1, 1.5, 1)]}, "window must be three positive integers"),
        ({"windows": [(1, 1, 1), (0, 1, 1)]}, "window must be three positive integers"),
        ({"text_length": 4}, r"must lie in 0\.\.3"),
        ({"text_length": [1, -1]}, r"must lie in 0\.\.3"),
        ({"text_length": [1, 1, 1]}, "each of the 2 samples"),
        ({"text_length": 1.5}, "must be an integer"),
        ({"backend": "cudnn"}, "Unknown attention backend 'cudnn'. Choose from: auto, reference"),
        ({"backend": "triton"}, "triton cannot run"),
        ({"precision": "int4"}, "Unknown attention precision 'int4'. Choose from: exact, int8, fp8, int8-fp8"),
    ],
)
def test_bad_input_says_what_is_wrong(change, message):
    with pytest.raises(ValueError, match=message):
        sliding_tile_attention(**CALL | change)


@pytest.mark.parametrize("reorder", [tile, untile])
def test_reordering_needs_the_whole_grid(reorder):
    with pytest.raises(ValueError, match=r"S of 24 or more, but got \[1, 23\]"):
        reorder(torch.zeros(1, 23), (2, 3, 4), (1, 2, 2))


def test_reordering_has_gradients_after_a_call_in_inference_mode():
    x = torch.ones(1, 30, requires_grad=True)
    with torch.inference_mode():
        tile(x, (2, 3, 5), (2, 2, 2))
    tile(x, (2, 3, 5), (2, 2, 2)).sum().backward()
    assert torch.equal(x.grad, torch.ones(1, 30))
