"""Runs a function for models' methods on plain arrays, as a batch of one-particle filters."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from scifuse._adapters import uncompiled
from scifuse.smc._inputs import read
from scifuse.smc._model import Matrix, Vector, model
from scifuse.smc._run import DEFAULTS, TracedRun
from scifuse.smc._trace.graph import ACTIVE

_Arguments = ParamSpec("_Arguments")


@functools.cache
def _model_of(function: Callable[..., Any], ranks: tuple[tuple[str, int], ...], y_rank: int) -> Any:
    def initial(self: Any, y: Any) -> Any:
        return 0.0 + function(
            y if y_rank else y[0], **{name: getattr(self, name) for name, _ in ranks}
        )

    members = {
        "__annotations__": {name: (float, Vector, Matrix)[rank] for name, rank in ranks},
        "initial": initial,
        "transition": lambda self, x: x,
        "log_likelihood": lambda self: 0.0,
    }
    return model(type(function.__name__, (), members))


def also_on_arrays(
    **ranks: int,
) -> Callable[[Callable[_Arguments, Any]], Callable[_Arguments, Any]]:
    """For function(y, ...). `ranks` counts the own axes of the arguments that have any."""

    def decorate(function: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
        @functools.wraps(function)
        def run(*args: _Arguments.args, **options: _Arguments.kwargs) -> Any:
            if ACTIVE.get() is not None:
                return function(*args, **options)
            bound = inspect.signature(function).bind(*args, **options).arguments
            if bound.get("unnamed"):
                return function(*args, **options)  # which says how to name them
            given = {name: value for name, value in bound.items() if value is not None}
            y, y_rank = read("y", given.pop("y")).array, ranks.get("y", 0)
            cls = _model_of(function, tuple((name, ranks.get(name, 0)) for name in given), y_rank)
            rows = y[..., None, :] if y_rank and y.ndim else y[..., None, None]
            settings = DEFAULTS | {"key": 0, "keep": "likelihood", "dtype": "float64"}
            call = TracedRun(cls(**given), settings, rows, None, None)
            call.count = 1
            values = call(call.series, None, None, 0, "likelihood").particles[..., 0, 0]
            return values[()] if isinstance(values, np.ndarray) else values

        return uncompiled(run)

    return decorate
