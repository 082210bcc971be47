"""A call under a tile mask, on any kernel: the kept tiles, and then any correction for the others."""

from collections.abc import Callable
from dataclasses import replace

from torch import Tensor

from .dense import Result
from .plan import Plan
from .portable import concatenate

Correct = Callable[[Tensor, Tensor, Tensor, Tensor, Tensor, Plan], None]
"""As `correction.correct`."""


def attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan: Plan,
    key_mean: Tensor | None,
    kernel: Callable[..., Result],
    correct: Correct,
) -> Result:
    """Sample by sample, since each has a mask of its own. An 8-bit kernel subtracts `key_mean` from the keys."""
    results: list[Result] = []
    for sample in range(len(q)):
        own = plan.of_sample(sample)
        assert own.mask is not None
        own_q = q[sample, None]
        own_k, own_v = (x[sample, None, : own.video_keys + own.longest_text] for x in (k, v))
        own_mean = None if key_mean is None else key_mean[sample, None]
        has_video = own.video_queries and own.video_keys  # a ring rank may hold no tile
        out, lse = kernel(own_q, own_k, own_v, own if has_video else replace(own, mask=None), key_mean=own_mean)
        assert lse is not None

        if own.mask.means and own.video_queries:
            mean_keys, mean_values = own.mask.means
            if own_mean is not None:
                mean_keys = mean_keys - own_mean
            correct(own_q, mean_keys.to(q.dtype), mean_values.to(q.dtype), out, lse, own)
        results.append((out, lse))
    return results[0] if len(results) == 1 else concatenate(results, dim=0)
