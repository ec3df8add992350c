"""What the array library adds to the core's summaries: angles, covariances and quantiles."""

import math
from typing import Any

from scifuse._adapters import library_of


def unwrapped(particles: Any, log_weights: Any, angles: tuple[int, ...]) -> Any:
    """With each of these components within half a turn of its mean direction."""
    xp = library_of(particles).xp
    weights, columns = xp.exp(log_weights), [particles[..., d] for d in range(particles.shape[-1])]
    for d in angles:
        angle = xp.where(weights == 0, 0, columns[d])
        centre = xp.arctan2((weights * xp.sin(angle)).sum(-1), (weights * xp.cos(angle)).sum(-1))
        columns[d] = angle - 2 * math.pi * ((angle - centre[..., None]) / (2 * math.pi)).round()
    return xp.stack(columns, -1)


def with_angles(moments: Any, size: int, angles: tuple[int, ...], are_means: bool) -> Any:
    """The state's means or variances. Those of each angle's cosine and sine follow its own."""
    if not angles:
        return moments[..., :size]
    xp = library_of(moments).xp
    own = [moments[..., d] for d in range(size)]
    for k, d in enumerate(angles):
        cos, sin = moments[..., size + 2 * k], moments[..., size + 2 * k + 1]
        # The variances add up to 1 - R^2, and a wrapped normal's variance is -log R^2.
        own[d] = xp.arctan2(sin, cos) if are_means else -xp.log1p(-(cos + sin).clip(max=1 - 1e-7))
    return xp.stack(own, -1)


def covariance(particles: Any, log_weights: Any) -> Any:
    """`[..., D, D]` from `[..., P, D]` and `[..., P]`."""
    library = library_of(particles)
    xp = library.xp
    weights = xp.exp(library.astype(log_weights, xp.float64))[..., None]
    weights = weights / weights.sum(-2)[..., None]
    x = xp.where(weights == 0, 0, library.astype(particles, xp.float64))
    scaled = (x - library.matmul(weights.swapaxes(-1, -2), x)) * xp.sqrt(weights)
    return library.astype(library.matmul(scaled.swapaxes(-1, -2), scaled), particles.dtype)


def quantiles(particles: Any, log_weights: Any, levels: list[float]) -> Any:
    """`[..., Q, D]`: for each level, the least value whose cumulative weight reaches it."""
    library = library_of(particles)
    xp = library.xp
    columns = particles.swapaxes(-1, -2)
    order = xp.argsort(columns, -1)
    # Whole numbers, whose sums do not depend on the order of addition.
    is_wide = library.astype(order[..., :0], xp.int64).dtype.itemsize == 8  # in JAX it may not be
    unit = 2.0 ** (60 if is_wide else 30)
    weights = library.astype(xp.nan_to_num(xp.exp(log_weights)) * unit, xp.int64)
    cumulative = library.take_along(weights[..., None, :], order, -1).cumsum(-1)
    total = cumulative[..., -1:]
    marks = [
        library.astype(library.astype(total, xp.float64) * level, xp.int64) for level in levels
    ]
    ranks = xp.stack(
        [(cumulative < xp.minimum(mark.clip(min=1), total)).sum(-1) for mark in marks], -1
    )
    return library.take_along(columns, library.take_along(order, ranks, -1), -1).swapaxes(-1, -2)
