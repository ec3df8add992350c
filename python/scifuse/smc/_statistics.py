"""Covariances and quantiles of weighted particles, by the array library's products and sorts."""

from typing import Any

from scifuse._adapters import library_of


def covariance(particles: Any, log_weights: Any) -> Any:
    """`[..., D, D]` from `[..., P, D]` and `[..., P]`."""
    library = library_of(particles)
    xp = library.xp
    weights = xp.exp(library.astype(log_weights, xp.float64))[..., None]
    weights = weights / weights.sum(-2)[..., None]
    x = xp.where(weights == 0, 0, library.astype(particles, xp.float64))
    scaled = (x - weights.swapaxes(-1, -2) @ x) * xp.sqrt(weights)
    return library.astype(scaled.swapaxes(-1, -2) @ scaled, particles.dtype)


def quantiles(particles: Any, log_weights: Any, levels: list[float]) -> Any:
    """`[..., Q, D]`: for each level, the least value whose cumulative weight reaches it."""
    library = library_of(particles)
    xp = library.xp
    columns = particles.swapaxes(-1, -2)
    order = xp.argsort(columns, -1)
    # Whole numbers, whose sums do not depend on the order of addition.
    weights = library.astype(xp.nan_to_num(xp.exp(log_weights)) * 2.0**60, xp.int64)
    cumulative = library.take_along(weights[..., None, :], order, -1).cumsum(-1)
    total = cumulative[..., -1:]
    marks = [
        library.astype(library.astype(total, xp.float64) * level, xp.int64) for level in levels
    ]
    ranks = xp.stack(
        [(cumulative < xp.minimum(mark.clip(min=1), total)).sum(-1) for mark in marks], -1
    )
    return library.take_along(columns, library.take_along(order, ranks, -1), -1).swapaxes(-1, -2)
