"""Estimates the gradient of the log-likelihood, by a filter whose particles carry their scores.

Normal draws can be held (_trace/anchors.py) or pass derivatives on. Holding is quicker, and
steadier for chaotic models, but noisy where a draw is narrow. Each filter tries both, briefly.
"""

import copy
import functools
import math
from collections.abc import Callable, Collection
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
_TRIAL_PARTICLES, _TRIAL_STEPS = 128, 16
# A way is given up if its scores have this many times the other's variance.
_NOISIER = 16

# when(filters, compute, otherwise) gives compute(), or may give `otherwise` if no filter is true.
When = Callable[[Any, Callable[[], Any], Any], Any]


def when_any(filters: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    return compute() if filters.any() else otherwise


def _own_shape(model: Any, name: str) -> Shape:
    if not isinstance(model, LinearGaussian):
        return next(field.shape for field in parameters_of(model).fields if field.name == name)
    return tuple(getattr(model, name).shape[-RANKS[name] - (name in model.time_varying) :])


class _Estimator:
    """Its arrays are `[..., entries]`."""

    def __init__(
        self, model: Any, entries: list[tuple[str, int]], data: Any, settings: Any, size: Any
    ) -> None:
        self.model, self.data, self.settings, self.count = model, data, settings, size[0]
        together = min(_TOGETHER, max(1, (_core.MAX_COMPONENTS - size[1]) // (size[1] + 1)))
        self.groups = [tuple(entries[k : k + together]) for k in range(0, len(entries), together)]
        self.runs: dict[Gradient, TracedRun] = {}

    def _run(self, purpose: Gradient) -> TracedRun:
        """A trial's is copied for the whole run, which a GPU is waiting for."""
        if purpose not in self.runs:
            observations, inputs, y_prev = self.data
            settings = dict(self.settings)
            self.runs[purpose] = TracedRun(
                self.model, settings, observations, inputs, None, y_prev=y_prev, purpose=purpose
            )
        return copy.copy(self.runs[purpose])

    def _last(self, moment: str, holding: bool, count: int, steps: float = math.inf) -> Any:
        """That moment of the particles' scores, after the last step."""
        parts = []
        for group in self.groups:
            run = self._run(Gradient(group, holding))
            run.count, end = count, int(min(steps, run.series.array.shape[-2]))
            last = run(*run.rows(0, end), None, 0, "last")
            parts.append(last._raw(moment)[..., -len(group) :].sum(-2))
        return library_of(parts[0]).xp.concatenate(parts, axis=-1) if parts[1:] else parts[0]

    def _whole(self, holding: bool) -> Any:
        return self._last("mean", holding, self.count)

    def __call__(self, log_likelihood: Any, when: When) -> Any:
        trials = {}
        for holding in (False, True):
            try:
                trials[holding] = self._last("variance", holding, _TRIAL_PARTICLES, _TRIAL_STEPS)
            except NotImplementedError:
                if holding and not trials:
                    raise
        if len(trials) == 1:
            return self._whole(*trials)

        passed, held = trials.values()
        xp = library_of(held).xp
        can_pass = xp.isfinite(passed).all(-1) & ~(passed > _NOISIER * held).any(-1)
        must_pass = can_pass & ~(held <= _NOISIER * passed).all(-1)
        passes = can_pass & must_pass.any()  # so that most batches need only one run
        alive = xp.isfinite(log_likelihood)

        def hold() -> Any:
            found = self._whole(True)
            return found, alive & (passes | ~xp.isfinite(found).all(-1))

        found, again = when(~passes, hold, (held * math.nan, alive))
        return when(again, lambda: xp.where(again[..., None], self._whole(False), found), found)


@functools.cache
def _entries(shape: Shape, mirrored: bool) -> tuple[list[int], list[int], list[int]]:
    """The places in a flattened parameter that are read, which of them each entry is read from, and
    how many entries share each. A mirrored one is read below its diagonal."""
    places = np.arange(math.prod(shape)).reshape(shape)
    if mirrored:
        places = np.maximum(places, places.swapaxes(-1, -2))
    read, index, shares = np.unique(places.ravel(), return_inverse=True, return_counts=True)
    return read.tolist(), index.tolist(), shares.tolist()


def scores(
    model: Any,
    names: Collection[str],
    data: tuple[Any, Any, Any],
    settings: dict[str, Any],
    size: tuple[int, int],
    log_likelihood: Any,
    gradient: Any,
    when: When = when_any,
) -> dict[str, Any]:
    """For each named parameter, `[..., *its own axes]`: each filter's score times its `gradient`.

    Args:
        data: The call's observations, inputs and y_prev.
        settings: Those of its result.
        size: The number of particles, and of the state's components.
    """
    built_in = isinstance(model, LinearGaussian)
    shapes = {name: _own_shape(model, name) for name in names}
    if (total := sum(map(math.prod, shapes.values()))) > _MOST:
        raise NotImplementedError(
            f"the gradient is asked for {total} numbers, in {', '.join(names)}; "
            f"expected at most {_MOST} for each filter"
        )
    layouts = {n: _entries(shape, built_in and n in COVARIANCES) for n, shape in shapes.items()}
    entries = [(name, place) for name, (read, _, _) in layouts.items() for place in read]

    xp, batch = library_of(log_likelihood).xp, tuple(log_likelihood.shape)
    found = log_likelihood[..., None][..., :0]
    if entries:
        estimator = _Estimator(
            as_traced(model) if built_in else model, entries, data, settings, size
        )
        found = estimator(log_likelihood, when)
        # A filter whose gradient is 0 may have failed, and so be left out of the loss.
        weight = xp.where(xp.isfinite(log_likelihood), gradient, math.nan)[..., None]
        found = xp.where((gradient == 0)[..., None], 0, weight * found)

    gradients, first = {}, 0
    for name, (read, index, shares) in layouts.items():
        own = found[..., first : first + len(read)]
        if len(read) < len(index):
            own = xp.stack([own[..., k] / shares[k] for k in index], -1)
        gradients[name], first = own.reshape((*batch, *shapes[name])), first + len(read)
    return gradients
