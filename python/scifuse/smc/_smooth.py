"""Trajectories given the whole series, drawn backwards through a filter's history.

A path starts from its particle's own ancestor, and tries a few others in Metropolis steps (Dau and
Chopin, 2023). That costs the same for any number of particles, and needs no bound on the density.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from scifuse._adapters import is_traced, library_of, uncompiled
from scifuse.smc import _statistics
from scifuse.smc._bound import joined
from scifuse.smc._filter import filter
from scifuse.smc._inputs import Input, at_least, read
from scifuse.smc._linear_gaussian import LinearGaussian
from scifuse.smc._options import check_options, seed_of
from scifuse.smc._resample import resample
from scifuse.smc._result import FilterResult
from scifuse.smc._run import BuiltInRun, TracedRun, equally_weighted

# More tries make paths less alike where transitions are narrow, at a cost in proportion.
_TRIES = 3

# (t, states before [..., n, D], states at t [..., n, D]) -> [..., n], less any constant
Density = Callable[[int, Any, Any], Any]


class SmoothResult(NamedTuple):
    """Those of a filter that failed are NaN."""

    mean: Any  # [..., T, D]
    variance: Any  # [..., T, D]
    paths: Any  # [..., paths, T, D]
    log_likelihood: Any  # [...]
    method: str  # "backward", or "ancestors" for a model with no transition density


@uncompiled
def smooth(
    model: Any,
    observations: Any,
    *,
    num_particles: int,
    num_paths: int | None = None,
    key: Any = None,
    replicates: int | None = None,
    **options: Any,
) -> SmoothResult:
    """Draws trajectories of the state, given all the observations.

    It keeps every particle of every step. Without a transition density, paths follow their
    particles' ancestors, and so coincide at early times unless there are many particles.

    Args:
        model, observations, num_particles, replicates: As for `filter`.
        num_paths: As many as particles, by default. The means and variances are theirs.
        key: An integer or a JAX key. By default it is drawn from NumPy's generator.
        options: For `filter`: `inputs`, `device`, `dtype`, `scheme`, `ess_threshold` or `y_prev`.
    """
    check_options(options)
    count = at_least("num_paths", num_particles if num_paths is None else num_paths, 1)
    _refuse_traced(key)
    seed = seed_of(key)
    result = filter(
        model,
        observations,
        num_particles=num_particles,
        key=seed,
        replicates=replicates,
        keep="history",
        **options,
    )
    _refuse_traced(result.log_likelihood)
    if result.t == 0:
        raise ValueError("observations is empty; expected at least one")
    make = _built_in_density if isinstance(model, LinearGaussian) else _traced_density
    density = make(model, observations, result, options)

    paths = _draw_paths(result, count, density, np.random.default_rng(seed))  # [..., T, paths, D]
    library = library_of(paths)
    xp = library.xp
    paths = xp.where((result.failed_at >= 0)[..., None, None, None], math.nan, paths)
    wide = library.astype(paths, xp.float64)
    if result._angles:
        wide = _statistics.unwrapped(wide, 0 * wide[..., 0], result._angles)
    mean = wide.mean(-2)
    variance = ((wide - mean[..., None, :]) ** 2).mean(-2)
    mean, variance = (library.astype(moment, paths.dtype) for moment in (mean, variance))
    method = "ancestors" if density is None else "backward"
    return SmoothResult(mean, variance, paths.swapaxes(-2, -3), result.log_likelihood, method)


def _refuse_traced(value: Any) -> None:
    if is_traced(value):
        raise TypeError("smc.smooth loops in Python; call it outside jax.jit, vmap and grad")


def _draw_paths(result: FilterResult, count: int, density: Density | None, rng: Any) -> Any:
    assert result.history is not None
    particles, log_weights, ancestors = result.history
    library = library_of(particles)
    xp = library.xp

    def drawn(t: int, n: int) -> Any:
        chosen = resample(
            log_weights[..., t, :], key=rng.integers(2**63), scheme="multinomial", num_samples=n
        )
        return chosen.ancestors.clip(max=particles.shape[-2] - 1)  # a failed filter's count up

    def states(t: int, index: Any) -> Any:
        return library.take_along(particles[..., t, :, :], index[..., None], -2)

    index = drawn(result.t - 1, count)
    found = [states(result.t - 1, index)]
    for t in range(result.t - 1, 0, -1):
        index = library.take_along(ancestors[..., t, :], index, -1)
        if density is not None:
            tried = xp.concatenate([index, drawn(t - 1, _TRIES * count)], axis=-1)
            scores = density(
                t, states(t - 1, tried), xp.concatenate([found[-1]] * (1 + _TRIES), axis=-2)
            )
            thresholds = xp.asarray(
                -rng.standard_exponential(tuple(tried.shape)), device=tried.device
            )
            score = scores[..., :count]
            for first in range(count, tried.shape[-1], count):
                own = (..., slice(first, first + count))
                with np.errstate(invalid="ignore"):
                    accepted = thresholds[own] < scores[own] - score
                index, score = (
                    xp.where(accepted, tried[own], index),
                    xp.where(accepted, scores[own], score),
                )
        found.append(states(t - 1, index))
    return xp.stack(found[::-1], -3)


def _traced_density(
    model: Any, observations: Any, result: FilterResult, options: Any
) -> Density | None:
    """One step of a filter whose particles are the pairs of states, and that writes the density."""
    settings = result._settings | {"ess_threshold": 0, "keep": "likelihood", "replicates": None}
    run = TracedRun(
        model, settings, observations, options.get("inputs"), result.particles, purpose="score"
    )
    if not run.bound.trace.columns.extra:
        return None

    def density(t: int, before: Any, after: Any) -> Any:
        pairs = joined(
            run.backend, Input("particles", before, None), Input("particles", after, None), -1
        )
        run.previous = run.series.rows(t - 1, t).array
        rows = run.rows(t, t + 1)
        return run(*rows, equally_weighted(pairs), t, "likelihood")._raw("particles")[..., 0]

    return density


def _built_in_density(
    model: Any, observations: Any, result: FilterResult, options: Any
) -> Density | None:
    run = BuiltInRun(
        model, dict(result._settings), observations, options.get("inputs"), result.particles
    )
    library = library_of(result.particles)
    xp = library.xp

    def given(name: str, value: Any) -> Any:
        return None if value is None else run.backend.beside(read(name, value), result.particles)

    A, Q, B, offset = (
        given(name, getattr(model, name)) for name in ("A", "Q", "B", "state_offset")
    )
    inputs = given("inputs", run.controls)
    # As correlations, so that the components' units do not decide what is singular.
    deviations = xp.sqrt(Q.diagonal(0, -2, -1))
    if not (deviations > 0).all():
        return None
    variances, axes = xp.linalg.eigh(Q / deviations[..., None] / deviations[..., None, :])
    if not (variances > 1e3 * xp.finfo(Q.dtype).eps).all():
        return None
    whitener = axes / deviations[..., None] / xp.sqrt(variances)[..., None, :]

    def density(t: int, before: Any, after: Any) -> Any:
        def now(name: str, array: Any, rank: int) -> Any:
            return array[(..., t, *[slice(None)] * rank)] if name in model.time_varying else array

        noise = after - library.matmul(before, now("A", A, 2).swapaxes(-1, -2))
        if B is not None:
            pushed = library.matmul(inputs[..., t : t + 1, :], now("B", B, 2).swapaxes(-1, -2))
            noise = noise - pushed
        if offset is not None:
            noise = noise - now("state_offset", offset, 1)[..., None, :]
        return -0.5 * (library.matmul(noise, now("Q", whitener, 2)) ** 2).sum(-1)

    return density
