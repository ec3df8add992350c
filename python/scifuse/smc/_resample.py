"""Resampling alone."""

from typing import Any, NamedTuple

import numpy as np

from scifuse.smc._backend import choose, fetch
from scifuse.smc._inputs import counter, integer, read, text


class ResampleResult(NamedTuple):
    """A row of zero or invalid weights has its own indices, and a total of -inf or NaN."""

    ancestors: Any  # [..., n], int32
    log_total: Any  # [...], float64: the logarithm of the weights' sum


def resample(
    log_weights: Any,
    *,
    key: Any = None,
    uniform: Any = None,
    scheme: str = "systematic",
    num_samples: int | None = None,
    t: Any = 0,
    first_filter: Any = 0,
    common_noise: bool = False,
    device: Any = None,
    dtype: Any = None,
) -> ResampleResult:
    """Draws indices of particles in proportion to their weights.

    Args:
        log_weights: `[..., P]`. They need not be normalised.
        key: As for `step`. In a loop, give each call its own key or its own `t`.
        uniform: Draws in [0, 1] to use in place of a key: `[...]` for the systematic scheme, and
            `[..., n]` for the others. Those in a GPU's tensor or a JAX array are clamped to that
            range.
        scheme: "systematic", "stratified", "multinomial" or "residual".
        num_samples: n, by default P.
        t: With the same key, these are the draws that `filter` uses after observation t.
        first_filter, common_noise, device, dtype: As for `step`.
    """
    if key is not None and uniform is not None:
        raise ValueError("key and uniform are both given; expected at most one")
    weights = read("log_weights", log_weights)
    backend = choose((log_weights, uniform, key, t, first_filter), (weights,), device, dtype)
    draws = None
    if uniform is not None:
        given = read("uniform", uniform)
        on_host = isinstance(given.array, np.ndarray) or getattr(given.array, "is_cpu", False)
        if on_host and not ((given.array >= 0) & (given.array <= 1)).all():
            raise ValueError("uniform has a value that is not between 0 and 1")
        draws, key = backend.put(given, "float32" if given.declared == "float32" else "float64"), 0
    key_array, key = backend.key(key)
    random = (key, counter("t", t), counter("first_filter", first_filter), bool(common_noise))
    count = None if num_samples is None else integer("num_samples", num_samples)
    ancestors, total = backend.resample(
        backend.put(weights), draws, key_array, random, text("scheme", scheme), count
    )
    return ResampleResult(fetch(ancestors), fetch(total))
