"""Calls the core for a series, or for a piece of one, with either kind of model."""

import math
import numbers
from collections.abc import Callable
from typing import Any

import numpy as np

from scifuse._adapters import library_of
from scifuse.smc._backend import Backend, choose, fetch
from scifuse.smc._bound import Bound, Walk, joined
from scifuse.smc._inputs import Input, counter, integer, read, text
from scifuse.smc._linear_gaussian import NAMES, LinearGaussian
from scifuse.smc._model import parameters_of
from scifuse.smc._result import OUTPUTS, FilterResult
from scifuse.smc._trace.request import Gradient
from scifuse.smc._trace.values import Shape

# The options that a continued run inherits.
DEFAULTS: dict[str, Any] = {
    "key": None,
    "scheme": "systematic",
    "ess_threshold": 0.5,
    "keep": "summaries",
    "replicates": None,
    "first_filter": 0,
    "common_noise": False,
    "device": None,
    "dtype": None,
}


def inherited_from(start: FilterResult | None) -> dict[str, Any]:
    if start is not None and not isinstance(start, FilterResult):
        raise TypeError(f"start is a {type(start).__name__}; expected the result of smc.filter")
    return DEFAULTS if start is None else start._settings


class Run:
    """`series` and `controls` are the whole call's, as `[..., T, n]`."""

    series: Input
    controls: Input | None
    progress: Callable[[int], Any] | None = None
    count = 0  # of particles, unless there is a start

    def __init__(
        self, model: Any, settings: dict[str, Any], values: tuple[Any, ...], inputs: Any
    ) -> None:
        """`values` choose the array library, and `inputs` the type."""
        self.model, self.settings = model, settings
        self.starts_before_data = bool(getattr(model, "starts_before_data", False))
        self.backend: Backend = choose(
            (*values, settings["key"], settings["first_filter"]),
            inputs,
            settings["device"],
            settings["dtype"],
        )
        self.key = key_array, number = self.backend.key(settings["key"])
        settings["key"] = number if key_array is None else key_array
        settings["dtype"] = self.backend.real
        if not isinstance(settings["ess_threshold"], int | float | numbers.Real):
            raise TypeError(f"ess_threshold is {settings['ess_threshold']!r}; expected a number")

    def __call__(
        self, series: Input, controls: Input | None, earlier: list[Input] | None, t: int, keep: str
    ) -> FilterResult:
        raise NotImplementedError

    def rows(self, begin: int, end: int) -> tuple[Input, Input | None]:
        return self.series.rows(begin, end), self.controls and self.controls.rows(begin, end)

    def _call(
        self,
        core: Any,
        data: tuple[Any, Any],
        arrays: tuple[Any, ...],
        earlier: list[Input] | None,
        t: int,
        keep: str,
        varying: int = 0,
    ) -> FilterResult:
        settings, put = self.settings, self.backend.put
        start = earlier and (
            put(earlier[0]),
            put(earlier[1]),
            put(earlier[2], "float64"),
            put(earlier[3], "int64"),
        )
        replicates = None if start else settings["replicates"]
        outputs = core(
            data,
            arrays,
            start,
            self.key[0],
            (
                self.key[1],
                counter("t", t),
                counter("first_filter", settings["first_filter"]),
                bool(settings["common_noise"]),
            ),
            varying,
            self.starts_before_data,
            self.count,
            None if replicates is None else integer("replicates", replicates),
            text("scheme", settings["scheme"]),
            float(settings["ess_threshold"]),
            text("keep", keep),
            self.progress,
        )
        return FilterResult(
            dict(zip(OUTPUTS, outputs, strict=False)), settings, t + data[0].shape[-2]
        )


class BuiltInRun(Run):
    def __init__(
        self,
        model: LinearGaussian,
        settings: dict[str, Any],
        observations: Any,
        inputs: Any,
        particles: Any,
    ) -> None:
        self.series = _as_series("observations", observations, model.C, -2, "O")
        self.controls = None if inputs is None else _as_series("inputs", inputs, model.B, -1, "U")
        values = (observations, inputs, particles, *model._arrays)
        super().__init__(model, settings, values, (self.series, self.controls, *model._inputs))

    def __call__(
        self, series: Input, controls: Input | None, earlier: list[Input] | None, t: int, keep: str
    ) -> FilterResult:
        backend = self.backend
        data = (backend.put(series), backend.put(controls))
        names = self.model.time_varying
        varying = sum([1 << NAMES.index(name) for name in set(names)]) if names else 0
        return self._call(
            backend.filter, data, backend.parameters(self.model), earlier, t, keep, varying
        )


class TracedRun(Run):
    """It carries the last observation from piece to piece, for a model that takes `y_prev`."""

    def __init__(
        self,
        model: Any,
        settings: dict[str, Any],
        observations: Any,
        inputs: Any,
        particles: Any,
        start: FilterResult | None = None,
        y_prev: Any = None,
        expect: Any = None,
        purpose: str | Gradient | None = None,
        walk: Walk | None = None,
    ) -> None:
        own = parameters_of(model)
        self.series, observation = _as_rows("observations", observations)
        self.controls, control = (None, None) if inputs is None else _as_rows("inputs", inputs)
        values = (observations, inputs, particles, y_prev, *own.arrays)
        super().__init__(model, settings, values, (self.series, self.controls, *own.inputs))

        size = self.series.array.shape[-1]
        if start is not None and start._observed not in (None, size) and purpose is None:
            raise ValueError(
                f"observations has shape {tuple(np.shape(observations))}, but those before had "
                f"O = {start._observed}; expected [..., T, O], so pass one row as y[None]"
            )
        self.previous = None if start is None else start._previous
        if y_prev is not None:
            given = read("y_prev", y_prev)
            self.previous = (given.array if given.array.ndim else given.array.reshape(1))[
                ..., None, :
            ]
        summarises = settings["keep"] != "likelihood"
        if expect is not None and not (summarises and callable(expect)):
            raise ValueError(
                f"expect is {expect!r} and keep {settings['keep']!r}; "
                "expected a function, with summaries"
            )
        if getattr(expect, "__self__", None) is model:
            expect = expect.__func__
        purpose = purpose or ("summarise" if summarises else "filter")
        self.bound = Bound(model, self.backend, observation, control, purpose, expect, walk)
        settings["dtype"] = self.backend.real
        if start is not None and "particles" not in vars(start):
            before = start._size()[1]
            if before != self.bound.trace.columns.size:
                raise ValueError(
                    f"start has D = {before}, "
                    f"but the model's state has D = {self.bound.trace.columns.size}"
                )
        if self.previous is None and "y_prev" in self.bound.trace.uses:
            if start is not None and start.t > 0:
                raise ValueError("y_prev is required, since start's model did not take it")
            self.previous = np.broadcast_to(math.nan, (1, size))

    def __call__(
        self, series: Input, controls: Input | None, earlier: list[Input] | None, t: int, keep: str
    ) -> FilterResult:
        bound, previous = self.bound, None
        if "y_prev" in bound.trace.uses:
            previous = joined(self.backend, Input("y_prev", self.previous, None), series, -2)
            last = previous.array[..., -1:, :]
            self.previous = last + library_of(last).xp.zeros_like(last)  # a copy, to free the rest
        if earlier:
            earlier = [self._with_columns(earlier[0]), *earlier[1:]]
        data = (bound.put(series), bound.put(controls))
        result = self._call(
            self.backend.traced_filter, data, bound.arrays(previous), earlier, t, keep
        )
        result._columns, result._angles = tuple(bound.trace.columns), bound.trace.angles  # type: ignore[assignment]
        result._observed, result._previous = (
            series.array.shape[-1],
            self.previous if previous else None,
        )
        return result

    def _with_columns(self, particles: Input) -> Input:
        """The core's particles also have columns for what the model reports."""
        columns, shape = self.bound.trace.columns, tuple(particles.array.shape)
        own = particles.name == "particles"  # the core's, not the user's
        if own and shape[-1] == columns.total:
            return particles
        if own:
            particles = particles._replace(array=fetch(particles.array)[..., : columns.size])
        elif len(shape) < 2 or shape[-1] != columns.size:
            raise ValueError(
                f"start.particles has shape {shape}; expected [..., P, {columns.size}]"
            )
        if columns.total == columns.size:
            return particles
        spare = Input("its columns", np.broadcast_to(0.0, (1, columns.total - columns.size)), None)
        return joined(self.backend, particles, spare, -1)


def equally_weighted(particles: Input) -> list[Input]:
    """What a run starts from, if it has these particles and no past."""
    rest = np.zeros(particles.array.shape[-2]), np.zeros(()), np.full((), -1)
    return [particles, *(Input("start", array, None) for array in rest)]


def _as_rows(name: str, value: Any) -> tuple[Input, Shape]:
    """`value` as `[..., T, n]`, and the shape in which a model sees each row."""
    given = read(name, value)
    shape = tuple(given.array.shape)
    if len(shape) >= 2:
        return given, shape[-1:]
    return given._replace(array=given.array.reshape(math.prod(shape), 1)), ()


def _as_series(name: str, value: Any, matrix: Any, axis: int, letter: str) -> Input:
    """`value` with an axis of components, of which `matrix` gives the number."""
    given = read(name, value)
    shape = tuple(given.array.shape)
    size = matrix.shape[axis] if matrix is not None and matrix.ndim >= 2 else 1
    if size == 1 and len(shape) < 2:
        return given._replace(array=given.array.reshape(math.prod(shape), 1))
    if len(shape) < 2:
        raise ValueError(
            f"{name} has shape {shape}, which could be one row, {(1, *shape)}, or a series of "
            f"single values, {(*shape, 1)}; expected [..., T, {letter}] with {letter} = {size}"
        )
    if size == 1 and shape[-1] != 1 and matrix is not None:
        raise ValueError(
            f"{name} has shape {shape}, which could be {shape[-2]} rows of {shape[-1]} components, "
            f"or series of {shape[-1]} single values; the model has {letter} = 1, so for those "
            f"pass {name}[..., None], of shape {(*shape, 1)}"
        )
    return given
