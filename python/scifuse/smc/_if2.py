"""Maximum likelihood by iterated filtering (Ionides, Nguyen, Atchade, Stoev and King, 2015).

Each particle carries its own parameters, after its state, and they take a random walk that shrinks
from pass to pass. A panel's series are filtered in turn, and each resamples only the shared
parameters and its own (Wheeler, Abkemeier and Ionides, 2025).
"""

import dataclasses
import warnings
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import numpy as np

from scifuse._adapters import type_name, uncompiled
from scifuse.smc._as_traced import as_traced
from scifuse.smc._bound import Walk
from scifuse.smc._filter import filter
from scifuse.smc._inputs import Input, at_least, read
from scifuse.smc._linear_gaussian import LinearGaussian
from scifuse.smc._model import parameters_of
from scifuse.smc._options import check_options, progress_bar, seed_of
from scifuse.smc._resample import resample
from scifuse.smc._run import DEFAULTS, TracedRun, equally_weighted
from scifuse.smc._trace.request import Walker
from scifuse.smc._unknowns import Unknowns, check_panel, on_host


class If2Result(NamedTuple):
    """Each search is independent of the others. One whose filter fails skips that pass."""

    model: Any  # with the estimates; its first batch axis is the searches
    estimates: dict[str, Any]  # [searches, ...]
    trace: dict[str, Any]  # [searches, iterations + 1, ...], from the start
    log_likelihood: Any  # [searches, iterations], with the parameters on their walk


class _Series:
    """One series of a panel: its model, its data, and the coordinates that it moves."""

    def __init__(
        self,
        unknowns: Unknowns,
        data: dict[str, Any],
        panel: tuple[int, ...],
        index: tuple[int, ...],
    ) -> None:
        def own(array: Any, rank: int) -> Any:
            """Its part of an array whose last `rank` axes are not the panel's."""
            axes = array.shape[: max(array.ndim - rank, 0)]
            return array[
                tuple(
                    i if n > 1 else 0
                    for i, n in zip(index[len(panel) - len(axes) :], axes, strict=True)
                )
            ]

        model = unknowns.model
        model = as_traced(model) if isinstance(model, LinearGaussian) else model
        given = parameters_of(model)
        pairs = zip(given.fields, given.arrays, strict=True)
        batched = {
            f.name: own(array, len(f.shape)) for f, array in pairs if array.ndim > len(f.shape)
        }
        self.model = dataclasses.replace(model, **batched)
        self.data = {
            name: None
            if value is None
            else own(read(name, value).array, 1 if name == "y_prev" else 2)
            for name, value in data.items()
        }
        places = [
            own(np.arange(unknowns.size)[u.place].reshape(u.first.shape), u.rank)
            for u in unknowns.each
        ]
        self.columns = np.concatenate([np.ravel(place) for place in places])


def _one_pass(
    series: _Series, walk: Walk, z: Any, settings: dict[str, Any], rng: np.random.Generator
) -> tuple[Any, Any]:
    """From the coordinates `[searches, P, K]`, those after resampling, and the log-likelihoods."""
    y, inputs, y_prev = series.data.values()
    first, main = (
        TracedRun(
            series.model,
            settings | {"key": rng.integers(2**63)},
            y,
            inputs,
            None,
            y_prev=y_prev,
            purpose=purpose,
            walk=walk,
        )
        for purpose in ("restart", "filter")
    )
    # The first states depend on each particle's parameters, so a step of their own draws them.
    first.starts_before_data = True
    head = first.rows(0, 1)
    particles = np.concatenate([np.zeros((*z.shape[:2], main.bound.trace.columns.size)), z], -1)
    particles = first(
        *head, equally_weighted(Input("particles", particles, None)), 0, "likelihood"
    )._outputs["particles"]
    result = main(
        main.series,
        main.controls,
        equally_weighted(Input("particles", particles, None)),
        0,
        "likelihood",
    )
    chosen = resample(on_host(result.log_weights), key=rng.integers(2**63)).ancestors
    moved = on_host(result._raw("particles")[..., -z.shape[-1] :])
    return np.take_along_axis(moved, chosen[..., None], 1), on_host(result.log_likelihood)


@uncompiled
def if2(
    model: Any,
    observations: Any,
    *,
    step_sizes: Mapping[str, float],
    num_particles: int,
    transforms: Mapping[str, Any] | None = None,
    initial_values: Collection[str] = (),
    num_iterations: int = 100,
    cooling: float = 0.5,
    num_searches: int = 1,
    key: Any = None,
    progress: bool = False,
    **options: Any,
) -> If2Result:
    """Searches for the parameters of highest likelihood. It needs no transition density.

    A batch of series is a panel, as in `pmmh`. Ctrl-C returns the passes so far.

    Args:
        model: Searches start at its values.
        observations: As for `filter`.
        step_sizes: For each parameter to fit, the standard deviation of its step at each
            observation, on the scale of its transform. On a log scale, 0.02 is usual.
        num_particles: For each search.
        transforms: By parameter: "log", "logit", "simplex", `(low, high)` or, by default, None.
        initial_values: The parameters that only set the first state. They step once in each pass.
        num_iterations: Passes over the data.
        cooling: The factor by which steps shrink over 50 passes.
        num_searches: Independent searches, which run as one batch.
        key, progress, options: As for `pmmh`, but `ess_threshold` is 1 by default.
    """
    check_options(options)
    once = {initial_values} if isinstance(initial_values, str) else set(initial_values)
    if others := (once | (transforms or {}).keys()) - step_sizes.keys():
        raise ValueError(f"{min(others)!r} is named, but step_sizes has no entry for it")
    if not (0 < cooling <= 1 and all(0 <= size < np.inf for size in step_sizes.values())):
        raise ValueError(
            f"cooling is {cooling} and step_sizes {step_sizes}; "
            "expected a number above 0 and at most 1, and sizes that are not negative"
        )
    unknowns = Unknowns(model, dict.fromkeys(step_sizes) | dict(transforms or {}))
    searches, passes = (
        at_least("num_searches", num_searches, 1),
        at_least("num_iterations", num_iterations, 0),
    )
    count = at_least("num_particles", num_particles, 1)

    # The given model checks the call, shows the panel's shape, and sets the type. An empty
    # batch checks the number of particles, before they take any memory.
    trial = filter(model, observations, num_particles=1, key=0, keep="likelihood", **options)
    filter(
        model, observations, num_particles=count, replicates=0, key=0, keep="likelihood", **options
    )
    if trial.t == 0:
        raise ValueError("observations is empty; expected at least one")
    data = {
        "observations": observations,
        **{name: options.pop(name, None) for name in ("inputs", "y_prev")},
    }
    settings = (
        DEFAULTS | {"ess_threshold": 1} | {name: x for name, x in options.items() if x is not None}
    )
    settings |= {"keep": "likelihood", "dtype": type_name(trial.particles.dtype)}
    shape = tuple(trial.log_likelihood.shape)
    check_panel(observations, shape)
    panel = [_Series(unknowns, data, shape, index) for index in np.ndindex(shape)]
    walkers = tuple(
        Walker(
            u.name, u.transform.value, u.first.shape[u.first.ndim - u.rank :], u.name not in once
        )
        for u in unknowns.each
    )
    sizes = np.concatenate([np.full(u.first.size, step_sizes[u.name]) for u in unknowns.each])

    rng = np.random.default_rng(seed_of(key))
    z = np.tile(unknowns.first(), (searches, count, 1))
    done = [(z[:, 0].copy(), np.zeros(searches))]
    try:
        with progress_bar(passes, "pass", progress) as report:
            for turn in range(passes):
                total = np.zeros(searches)
                for series in panel:
                    steps = sizes[series.columns] * cooling ** (turn / 50)
                    before = z[..., series.columns]
                    shaken = before + steps * rng.standard_normal(before.shape)
                    after, likelihood = _one_pass(
                        series, Walk(walkers, steps), shaken, settings, rng
                    )
                    z[..., series.columns] = np.where(
                        np.isfinite(likelihood)[:, None, None], after, before
                    )
                    total += likelihood
                done.append((z.mean(1), total))
                if report:
                    report(1)
    except KeyboardInterrupt:
        warnings.warn(f"if2 was interrupted after {len(done) - 1} passes", stacklevel=3)
    means, totals = (np.stack(column, 1) for column in zip(*done, strict=True))
    if len(done) > 1 and not np.isfinite(totals[:, 1:]).any():
        raise ValueError(
            "the filter failed in every pass; check the model, the transforms and the step sizes"
        )
    if skipped := int((~np.isfinite(totals)).sum()):
        warnings.warn(
            f"if2 skipped {skipped} of {totals[:, 1:].size} passes, whose filters failed; a "
            "parameter with bounds needs an entry in transforms",
            stacklevel=3,
        )
    estimates = unknowns.values(means[:, -1])
    return If2Result(
        unknowns.batch_of(estimates, len(shape)), estimates, unknowns.values(means), totals[:, 1:]
    )
