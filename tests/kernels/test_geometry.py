from itertools import product

import pytest
import torch
from attn_gym.masks.sta import generate_sta_mask_mod_3d
from hypothesis import given

from tests.support.tile_oracle import examples, plan_mask, plans, tile_positions, triples, video_mask
from tile_attn import sliding_tile_attention, tile, untile
from tile_attn.geometry import Tiling
from tile_attn.plan import Plan


@examples(25)
@given(triples((5, 7, 9)), triples((3, 4, 4)))
def test_tile_lists_tiles_and_their_tokens_in_raster_order_and_untile_undoes_it(grid, size):
    raster = list(product(*map(range, grid)))
    text = [(-1, -1, -1), (-2, -2, -2)]
    wanted = sorted(raster, key=lambda token: ([x // edge for x, edge in zip(token, size)], token))
    x = torch.tensor([raster + text])
    assert tile(x, grid, size).tolist() == [[list(token) for token in wanted + text]]
    assert torch.equal(untile(tile(x, grid, size), grid, size), x)


@examples(25)
@given(triples((5, 7, 9)), triples((3, 3, 3)), triples((6, 6, 6)), triples((6, 6, 6)))
def test_a_tiling_describes_the_mask(grid, size, window, other):
    tiling, mask = Tiling(grid, size), video_mask(grid, size, window)
    _, tile_of, counts = tile_positions(grid, size).unique(dim=0, return_inverse=True, return_counts=True)
    assert tiling.tile_tokens == tuple(counts.tolist())
    assert torch.equal(tiling.seen(window)[tile_of][:, tile_of], mask)
    assert tiling.density(window) == pytest.approx(mask.double().mean().item())
    assert (tiling.clip(window) == tiling.clip(other)) == torch.equal(mask, video_mask(grid, size, other))
    assert (tiling.clip(window) == tiling.tiles) == bool(mask.all())


@examples(25)
@given(plans())
def test_a_plan_counts_its_pairs(plan):
    mask = plan_mask(plan, len(plan.text_keys) or 1, plan.video_keys + plan.longest_text)
    assert plan.pairs == mask.sum((1, 2, 3)).max()


@pytest.mark.parametrize("window", [(1, 1, 1), (3, 3, 3), (1, 3, 5), (3, 1, 3)])
def test_it_agrees_with_attention_gym(window):
    grid, size, tokens, text = (8, 8, 15), (2, 2, 3), 960, 5
    mask_mod = generate_sta_mask_mod_3d(grid, tuple(w * edge for w, edge in zip(window, size)), size, text)
    index = torch.arange(tokens + text + 2)
    q, k, v = torch.randn(3, 1, 1, len(index), 8, generator=torch.Generator().manual_seed(0))
    wanted = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask_mod(0, 0, index[:, None], index[None]))
    got = sliding_tile_attention(*(x.transpose(1, 2) for x in (q, k, v)), [window], grid, size, text)
    torch.testing.assert_close(got.transpose(1, 2), wanted, atol=1e-5, rtol=0)


def test_geometry_stays_on_the_cpu_under_another_default_device():
    with torch.device("meta"):
        tiling = Tiling((3, 11, 13), (2, 5, 3))
        assert tiling.order.is_cpu and tiling.seen((1, 1, 3)).is_cpu
        assert Plan(tiling, ((1, 1, 3),), query_tiles=(0, 1)).pairs == 2 * 30 * 90


@pytest.mark.parametrize("tiles", [(1, 0), (0, 0), (-1,), (4,)])
def test_tile_numbers_must_ascend_within_the_grid(tiles):
    with pytest.raises(ValueError, match=r"ascend and lie in 0\.\.3"):
        _ = Plan(Tiling((1, 2, 2), (1, 1, 1)), ((1, 1, 1),), key_tiles=tiles).pairs
