"""Estimates the gradient of the log-likelihood, by a filter whose particles carry their scores."""

import math
from collections.abc import Collection
from typing import Any

import numpy as np

from scifuse import _core
from scifuse._adapters import library_of
from scifuse.smc._as_traced import as_traced
from scifuse.smc._linear_gaussian import COVARIANCES, RANKS, LinearGaussian
from scifuse.smc._model import parameters_of
from scifuse.smc._run import TracedRun
from scifuse.smc._trace.request import Gradient
from scifuse.smc._trace.values import Shape

# Numbers in one run. More would share its draws, but no longer fit a GPU's registers.
_TOGETHER = 16
_MOST = 256


def _own_shape(model: Any, name: str) -> Shape:
    if not isinstance(model, LinearGaussian):
        return next(field.shape for field in parameters_of(model).fields if field.name == name)
    return tuple(getattr(model, name).shape[-RANKS[name] - (name in model.time_varying) :])


def scores(
    model: Any,
    names: Collection[str],
    data: tuple[Any, Any, Any],
    settings: dict[str, Any],
    size: tuple[int, int],
    *,
    holding: bool,
) -> dict[str, Any]:
    """For each named parameter, `[..., *its own axes]`: one gradient for each filter.

    Args:
        data: The call's observations, inputs and y_prev.
        settings: Those of its result.
        size: The number of particles, and of the state's components.
        holding: Holds the outcomes of normal draws fixed. That is quicker and, for chaotic models,
            steadier, but gives NaN where such a draw has no spread. Try it first.
    """
    built_in = isinstance(model, LinearGaussian)
    shapes = {name: _own_shape(model, name) for name in names}
    if (total := sum(map(math.prod, shapes.values()))) > _MOST:
        raise NotImplementedError(
            f"the gradient is asked for {total} numbers, in {', '.join(names)}; "
            f"expected at most {_MOST} for each filter"
        )
    # Where each of a parameter's entries is read from, in the flattened array.
    places = {name: np.arange(math.prod(shape)).reshape(shape) for name, shape in shapes.items()}
    mirrored = COVARIANCES.keys() & names if built_in else set()
    places |= {name: np.maximum(places[name], places[name].swapaxes(-1, -2)) for name in mirrored}
    entries = [(name, int(place)) for name in names for place in np.unique(places[name])]

    traced = as_traced(model) if built_in else model
    together = min(_TOGETHER, max(1, (_core.MAX_COMPONENTS - size[1]) // (size[1] + 1)))
    found: dict[tuple[str, int], Any] = {}
    for first in range(0, len(entries), together):
        own = tuple(entries[first : first + together])
        means = _run(traced, Gradient(own, holding), data, settings, size[0])
        found |= {entry: means[..., k - len(own)] for k, entry in enumerate(own)}

    gradients = {}
    for name, place in places.items():
        shares = np.bincount(place.ravel())
        parts = [found[name, int(k)] / int(shares[k]) for k in place.flat]
        stacked = library_of(parts[0]).xp.stack(parts, -1)
        gradients[name] = stacked.reshape((*stacked.shape[:-1], *place.shape))
    return gradients


def _run(model: Any, gradient: Gradient, data: Any, settings: Any, count: int) -> Any:
    """The mean of each column after the last observation."""
    observations, inputs, y_prev = data
    run = TracedRun(
        model, dict(settings), observations, inputs, None, y_prev=y_prev, purpose=gradient
    )
    run.count, length = count, run.series.array.shape[-2]

    def rows(begin: int, end: int) -> tuple[Any, Any]:
        return run.series.rows(begin, end), run.controls and run.controls.rows(begin, end)

    earlier = run(*rows(0, length - 1), None, 0, "likelihood")._start() if length > 1 else None
    last = run(*rows(max(length - 1, 0), length), earlier, max(length - 1, 0), "summaries")
    return last._raw("mean").sum(-2)  # over one step, or none
