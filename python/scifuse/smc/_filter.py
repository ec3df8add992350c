"""A whole series in one call."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scifuse._adapters import is_traced, library_of, uncompiled
from scifuse.smc import _statistics
from scifuse.smc._backend import fetch
from scifuse.smc._inputs import Input, integer, read
from scifuse.smc._linear_gaussian import LinearGaussian
from scifuse.smc._options import progress_bar
from scifuse.smc._result import OUTPUTS, FilterResult, History
from scifuse.smc._run import DEFAULTS, BuiltInRun, Run, TracedRun, inherited_from

# Covariances and quantiles see about this many numbers of the history at a time.
_PIECE = 1 << 22


def filter(
    model: Any,
    observations: Any,
    *,
    num_particles: int | None = None,
    key: Any = None,
    inputs: Any = None,
    scheme: str | None = None,
    ess_threshold: float | None = None,
    keep: str | None = None,
    covariance: bool = False,
    quantiles: Any = None,
    expect: Callable[..., Any] | None = None,
    replicates: int | None = None,
    y_prev: Any = None,
    start: FilterResult | None = None,
    progress: bool = False,
    first_filter: int | None = None,
    common_noise: bool | None = None,
    device: Any = None,
    dtype: Any = None,
) -> FilterResult:
    """Runs a bootstrap particle filter over a series.

    Leading axes of the observations, inputs and parameters are batches of independent filters, and
    broadcast as in NumPy.

    Args:
        model: `smc.LinearGaussian`, or an instance of an `@smc.model`.
        observations: `[..., T, O]`, or `[T]` or a scalar if O is 1. NaN marks what is missing.
        num_particles: For each filter. Required, unless there is a `start`.
        key: An integer, a tensor of one, or a JAX key. By default it is drawn from the generator
            of torch, for tensors, or of NumPy. JAX arrays need one.
        inputs: `[..., T, U]`, or `[T]` if U is 1: a row for each observation, for `B` or `u`.
        scheme: "systematic" (the default), "stratified", "multinomial" or "residual".
        ess_threshold: A filter resamples when its effective sample size falls below this share of
            its particles: 0.5 by default, 1 for always and 0 for never.
        keep: "likelihood"; "summaries" (the default), which adds each step's likelihood term, mean,
            variance and effective sample size; "last", which has those for the last step alone; or
            "history", which adds every particle.
        covariance: Also computes each step's covariance matrix.
        quantiles: Levels between 0 and 1, at which to compute each step's quantiles.
        expect: For an `@smc.model`: a function of `x`, and of `t`, `u`, `y` or `model` if it names
            them. The result's `expectation` holds its weighted mean at each step.
        y_prev: `[..., O]`: the observation before the first, for a model that takes it. By default
            it is the last of `start`, or else NaN.
        replicates: Repeats the whole batch with other noise, along a new first axis.
        start: An earlier result to go on from, with the same bits as one long run. Its key and its
            other options are the defaults.
        progress: Shows a progress bar. It needs tqdm.
        first_filter, common_noise, device, dtype: As for `step`.
    """
    inherited = inherited_from(start)
    given = (
        key,
        scheme,
        ess_threshold,
        keep,
        replicates,
        first_filter,
        common_noise,
        device,
        dtype,
    )
    settings: dict[str, Any] = {
        name: inherited[name] if value is None else value
        for name, value in zip(DEFAULTS, given, strict=True)
    }
    earlier = None if start is None else start._start()
    particles = earlier and earlier[0].array
    if not isinstance(model, LinearGaussian):
        run: Run = TracedRun(
            model, settings, observations, inputs, particles, start, y_prev, expect
        )
    elif expect is None and y_prev is None:
        run = BuiltInRun(model, settings, observations, inputs, particles)
    else:
        raise TypeError("expect and y_prev are for an @smc.model, but model is smc.LinearGaussian")
    series = run.series
    run.count = _particle_count(num_particles, earlier, replicates, inherited["replicates"])
    levels = None if quantiles is None else _levels(quantiles)

    t = 0 if start is None else start.t
    bar = progress_bar(series.array.shape[-2], "step", progress)
    with bar as run.progress:
        if covariance or levels is not None:
            result = _with_statistics(run, earlier, t, bool(covariance), levels)
        else:
            result = run(series, run.controls, earlier, t, settings["keep"])
    if start is None:
        run.backend.differentiate(result, run, observations, inputs, y_prev)
    if run.backend.is_capturing():  # so that each replay of the graph refreshes them
        _ = result.log_weights, result.history, result.mean, result.variance
    return result


# A traced model's code cannot be part of a graph.
filter = uncompiled(filter, unless_first_is=LinearGaussian)


def _particle_count(
    num_particles: Any, earlier: list[Input] | None, replicates: Any, earlier_replicates: Any
) -> int:
    if earlier is None:
        if num_particles is None:
            raise TypeError("num_particles is required, unless there is a start")
        return integer("num_particles", num_particles)
    shape = tuple(earlier[0].array.shape)
    if num_particles is not None and shape[-2:-1] != (num_particles,):
        raise ValueError(f"num_particles is {num_particles}, but start.particles has shape {shape}")
    if replicates not in (None, earlier_replicates):
        raise ValueError(f"replicates is {replicates}, but start has {earlier_replicates}")
    return 0


def _levels(quantiles: Any) -> list[float]:
    levels: list[float] = np.ravel(read("quantiles", quantiles).array.tolist()).tolist()
    if not levels or not all(0 <= level <= 1 for level in levels):
        raise ValueError(f"quantiles is {quantiles!r}; expected levels between 0 and 1")
    return levels


def _with_statistics(
    run: Run, earlier: list[Input] | None, t: int, covariance: bool, levels: list[float] | None
) -> FilterResult:
    """Unless the history is kept anyway, the series runs in pieces, and only one piece's is."""
    series, controls = run.series, run.controls
    keep, length = run.settings["keep"], series.array.shape[-2]
    kept = OUTPUTS[5:9] if keep == "summaries" else ()
    parts: dict[str, list[Any]] = {name: [] for name in kept}

    def add(history: History) -> None:
        if result._angles:
            history = history._replace(
                particles=_statistics.unwrapped(*history[:2], result._angles)
            )
        if covariance:
            parts.setdefault("covariance", []).append(_statistics.covariance(*history[:2]))
        if levels is not None:
            parts.setdefault("quantiles", []).append(_statistics.quantiles(*history[:2], levels))

    def piece_length(result: FilterResult) -> int:
        if is_traced(result._outputs["log_total"]):  # each piece would be compiled again
            return max(1, length)
        return max(1, _PIECE // max(1, math.prod(result._outputs["particles"].shape)))

    if keep == "last":
        result = run(series, controls, earlier, t, keep)
        particles, log_weights = result._fetch("particles"), result._normalised()
        last = particles[..., None, :, :], log_weights[..., None, :]
        add(History(last[0][..., :length, :, :], last[1][..., :length, :], None))
    elif keep not in ("likelihood", "summaries"):
        result = run(series, controls, earlier, t, keep)
        assert result.history is not None
        particles, log_weights, _ = result.history
        for begin in range(0, max(length, 1), piece_length(result)):
            piece = slice(begin, begin + piece_length(result))
            add(History(particles[..., piece, :, :], log_weights[..., piece, :], None))
    else:
        if controls is not None and controls.array.shape[-2] != length:
            run(series, controls, earlier, t, keep)  # which names the fault
        begin, end = 0, 1
        while begin < max(length, 1):
            result = run(*run.rows(begin, end), earlier, t + begin, "history")
            add(result._history())  # type: ignore[arg-type]
            for name in kept:
                parts[name].append(fetch(result._outputs[name]))
            earlier, begin, end = result._start(), end, end + piece_length(result)
        result._outputs = {name: result._outputs[name] for name in OUTPUTS[:5]}

    time_axis = len(result._outputs["log_total"].shape)
    for name, arrays in parts.items():
        result._outputs[name] = library_of(arrays[0]).xp.concatenate(arrays, axis=time_axis)
    return result
