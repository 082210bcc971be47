"""Dense 8-bit attention rounds q and k alike on a ring of any size."""

import pytest
import torch
import torch.nn.functional as F

from bare_path import attend_whole, bare_path, random_qkv
from oracle import error
from ranks import on_ranks

# 1,000 tokens are three runs of 384, the last one short. So one member of a ring of 4 holds none.
GRID, VIDEO, HEADS = (4, 10, 25), 1000, 2
TEXT, VALID = 6, (6, 2)


def inputs():
    qkv = random_qkv(GRID, HEADS, TEXT, batch=2)
    qkv[1, :, VIDEO:] += 2  # the text moves the keys' mean
    return qkv


def rounded(x):
    """To int8, with one scale per head for each run of 384 video tokens, and one for the text."""
    runs = [*x[:VIDEO].split(384), x[VIDEO:]]
    scales = [run.abs().amax((0, 2), keepdim=True) / 127 for run in runs]
    return torch.cat([(run / scale).round() * scale for run, scale in zip(runs, scales)])


def by_definition():
    outputs = []
    for q, k, v, text in zip(*inputs().double(), VALID):
        k, v = k[: VIDEO + text], v[: VIDEO + text]
        q, k = rounded(q), rounded(k - k.mean(0))
        outputs.append(F.scaled_dot_product_attention(*(x.transpose(0, 1) for x in (q, k, v))).transpose(0, 1))
    return torch.stack(outputs)


def in_int8(ring_degrees):
    outputs = []
    for ring_degree in ring_degrees:
        path = bare_path(GRID, HEADS, ring_degree=ring_degree, attention_precision="int8")
        path.text_lengths = VALID
        outputs.append(attend_whole(path, inputs()))
    return outputs


def test_scales_are_equal_across_ring_degrees():
    # Any other scales give an error of about 1e-2.
    for output in on_ranks(4, in_int8, (1, 2, 4))[0]:
        assert error(output, by_definition()) < 2e-4


@pytest.mark.gpu
@pytest.mark.parametrize(("precision", "bound"), [("int8", 0.03), ("fp8", 0.08)])
def test_dense_runs_of_tokens_on_a_gpu(precision, bound):
    qkv = random_qkv(GRID, HEADS, TEXT, width=128).bfloat16()
    path = bare_path(GRID, HEADS, device="cuda", backend="triton", attention_precision=precision)
    exact = F.scaled_dot_product_attention(*qkv.double().transpose(2, 3)).transpose(1, 2)
    assert error(attend_whole(path, qkv.cuda()).cpu(), exact) < bound
