"""Runs a function for models' methods on plain arrays, as one step of a filter."""

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any, ParamSpec

import numpy as np

from scifuse._adapters import uncompiled
from scifuse.smc._inputs import Input, read
from scifuse.smc._model import Matrix, Vector, model
from scifuse.smc._run import DEFAULTS, TracedRun, equally_weighted
from scifuse.smc._trace.graph import ACTIVE

_Arguments = ParamSpec("_Arguments")
_Function = Callable[..., Any]
_SETTINGS = DEFAULTS | {"key": 0, "keep": "likelihood", "dtype": "float64", "ess_threshold": 0}
# Values in one run, so that its arrays stay in a cache or are at least quick to allocate.
_AT_ONCE = 1 << 17


def _class_of(function: _Function, **members: Any) -> Any:
    return model(type(function.__name__, (), members | {"log_likelihood": lambda self: 0.0}))


@functools.cache
def _with_parameters(function: _Function, ranks: tuple[tuple[str, int], ...], y_rank: int) -> Any:
    def initial(self: Any, y: Any) -> Any:
        return 0.0 + function(
            y if y_rank else y[0], **{name: getattr(self, name) for name, _ in ranks}
        )

    fields = {name: (float, Vector, Matrix)[rank] for name, rank in ranks}
    return _class_of(function, __annotations__=fields, initial=initial, transition=lambda _, x: x)


def _as_filters(function: _Function, given: dict[str, Any], ranks: dict[str, int]) -> Any:
    """Each value is a filter of one particle. This takes any arguments, but is not vectorised."""
    y, y_rank = given.pop("y"), ranks.get("y", 0)
    cls = _with_parameters(function, tuple((name, ranks.get(name, 0)) for name in given), y_rank)
    rows = y[..., None, :] if y_rank and y.ndim else y[..., None, None]
    run = TracedRun(cls(**given), dict(_SETTINGS), rows, None, None)
    run.count = 1
    return run(run.series, None, None, 0, "likelihood").particles[..., 0, 0]


@functools.cache
def _with_state(function: _Function, names: tuple[str, ...]) -> TracedRun:
    def transition(self: Any, x: Any) -> Any:
        value = function(**dict(zip(names, x, strict=True)))
        return (np.where(np.isnan(x[0]), 0.0, value), *x[1:])

    cls = _class_of(function, initial=lambda self: (0.5,) * len(names), transition=transition)
    return TracedRun(cls(), dict(_SETTINGS), [math.nan], None, None)


def _as_particles(function: _Function, arrays: dict[str, Any]) -> Any:
    """Each value is a particle, whose state is the arguments. They must be NumPy's."""
    try:
        shape = np.broadcast_shapes(*(array.shape for array in arrays.values()))
    except ValueError:
        shapes = ", ".join(f"{name} {array.shape}" for name, array in arrays.items())
        raise ValueError(f"the arguments' shapes do not broadcast: {shapes}") from None
    run, values = _with_state(function, tuple(arrays)), np.empty(shape)
    access: Any = [["writeonly"], *[["readonly"]] * len(arrays)]
    pieces = np.nditer(
        [values, *arrays.values()],
        ["buffered", "external_loop", "zerosize_ok"],
        access,
        op_dtypes=[np.float64] * (1 + len(arrays)),
        casting="same_kind",
        buffersize=min(_AT_ONCE, values.size),
    )
    with pieces:
        for out, *columns in pieces:
            start = equally_weighted(Input("particles", np.array(columns).T, None))
            out[...] = run(run.series, None, start, 1, "likelihood").particles[:, 0]
    return values


def also_on_arrays(
    **ranks: int,
) -> Callable[[Callable[_Arguments, Any]], Callable[_Arguments, Any]]:
    """For function(y, ...). `ranks` counts the own axes of the arguments that have any."""

    def decorate(function: Callable[_Arguments, Any]) -> Callable[_Arguments, Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def run(*args: _Arguments.args, **options: _Arguments.kwargs) -> Any:
            if ACTIVE.get() is not None:
                return function(*args, **options)
            bound = signature.bind(*args, **options).arguments
            if bound.get("unnamed"):
                return function(*args, **options)  # which says how to name them
            given = {name: read(name, own).array for name, own in bound.items() if own is not None}
            if not ranks and all(type(own) is np.ndarray for own in given.values()):
                return _as_particles(function, given)[()]
            values = _as_filters(function, given, ranks)
            return values[()] if isinstance(values, np.ndarray) else values

        return uncompiled(run)

    return decorate
