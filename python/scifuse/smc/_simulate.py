"""Draws from a model. The paths are the particles of a filter that observes nothing."""

import math
from typing import Any, NamedTuple

import numpy as np

from scifuse._adapters import library_of, uncompiled
from scifuse.smc._bound import joined
from scifuse.smc._inputs import Input, at_least, read, rows_of
from scifuse.smc._linear_gaussian import RANKS, LinearGaussian
from scifuse.smc._result import FilterResult
from scifuse.smc._run import DEFAULTS, BuiltInRun, Run, TracedRun, equally_weighted, inherited_from

# Other keys give unrelated streams. With the caller's own, a filter that was given the same key
# would have the true path among its particles.
_PATH_KEY, _NOISE_KEY = 0x5851_F42D_4C95_7F2D, 0x1405_7B7E_F767_814F


class Simulation(NamedTuple):
    """The axis of paths is there if `num_paths` was given."""

    states: Any  # [..., paths, T, D]
    observations: Any  # [..., paths, T, O]


@uncompiled
def simulate(
    model: Any,
    length: int,
    *,
    num_paths: int | None = None,
    key: Any = None,
    inputs: Any = None,
    start: FilterResult | None = None,
    y_prev: Any = None,
    device: Any = None,
    dtype: Any = None,
) -> Simulation:
    """Draws states and observations.

    Args:
        model: `smc.LinearGaussian`, or an `@smc.model` that has the method `observe`.
        length: The number of observations.
        num_paths: Independent paths for each filter of the batch. By default, one and no axis.
        start: A filter's result, to forecast from. Each path begins at a draw from its particles.
        inputs: `[..., length, U]`, or `[length]`.
        key, y_prev, device, dtype: As for `filter`.
    """
    inherited = inherited_from(start)
    length = at_least("length", length, 0)
    paths = 1 if num_paths is None else at_least("num_paths", num_paths, 1)
    settings = DEFAULTS | {"key": key, "ess_threshold": 0, "keep": "history"}
    settings["device"] = inherited["device"] if device is None else device
    settings["dtype"] = inherited["dtype"] if dtype is None else dtype
    particles = start and start._outputs["particles"]

    run: Run
    if isinstance(model, LinearGaussian):
        run = BuiltInRun(
            model, settings, _unobserved(length, model.C.shape[-2:-1]), inputs, particles
        )
    else:
        if not hasattr(model, "observe") and hasattr(model, "transition"):
            raise TypeError(f"{type(model).__name__} has no method observe, which simulate needs")
        size = (start and start._observed) or 1
        nothing = _unobserved(
            length, (size,) * (size > 1) if y_prev is None else np.shape(y_prev)[-1:]
        )
        run = TracedRun(
            model, settings, nothing, inputs, particles, start, y_prev, purpose="simulate"
        )

    run.count, run.key, t, earlier = paths, run.backend.other_key(run.key, _PATH_KEY), 0, None
    if start is not None:
        t, earlier = start.t, _beginning(run, start.sample(paths, key=settings["key"]))
    history = run(run.series, run.controls, earlier, t, "history")._raw("all_particles")
    if isinstance(run, TracedRun):
        state = run.bound.trace.columns.size
        both = history[..., :state], history[..., state:]
    else:
        both = history, _observe(run, history, t)
    return Simulation(*(x[..., 0, :] if num_paths is None else x.swapaxes(-2, -3) for x in both))


def _unobserved(length: int, shape: Any) -> Any:
    """Missing observations, which do not decide the type."""
    return Input("observations", np.broadcast_to(math.nan, (length, *shape)), None)


def _beginning(run: Run, particles: Any) -> list[Input]:
    first = read("start.particles", particles)
    if isinstance(run, TracedRun) and "y_prev" in run.bound.trace.uses:
        first = joined(run.backend, first, Input("y_prev", run.previous, None), -1)
        first = first._replace(name="particles")
    return equally_weighted(first)


def _observe(run: Run, states: Any, t: Any) -> Any:
    """The built-in model's observations of `[..., T, paths, D]`."""
    model, (*batch, length, paths, _) = run.model, states.shape
    size = model.C.shape[-2]
    zeros, eye = np.zeros((size, size)), np.eye(size)
    white = LinearGaussian(A=zeros, C=eye, Q=eye, R=eye, starts_before_data=True)
    nothing = run.series._replace(array=np.broadcast_to(math.nan, (*batch, length, size)))
    noise = BuiltInRun(white, run.settings, nothing, None, states)
    noise.key = run.backend.other_key(run.key, _NOISE_KEY)
    earlier = equally_weighted(read("noise", np.zeros((paths, size))))
    z = noise(nothing, None, earlier, t, "history")._raw("all_particles")

    def over_time(name: str) -> Any:
        array = run.backend.beside(read(name, getattr(model, name)), states)
        if name in model.time_varying:
            return rows_of(array, t, length, RANKS[name])
        return array[(..., None, *[slice(None)] * RANKS[name])]

    library = library_of(states)
    C, root = over_time("C"), library.xp.linalg.cholesky(over_time("R"))
    y = library.matmul(states, C.swapaxes(-1, -2)) + library.matmul(z, root.swapaxes(-1, -2))
    return (
        y if model.observation_offset is None else y + over_time("observation_offset")[..., None, :]
    )
