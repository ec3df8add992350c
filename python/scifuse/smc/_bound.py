"""A user's model, traced for one call, with its arrays as the core takes them."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from scifuse._adapters import first_jax_array, first_tensor, library_of
from scifuse.smc._backend import Backend, fetch
from scifuse.smc._inputs import REALS, Input
from scifuse.smc._model import parameters_of
from scifuse.smc._trace.programs import compiled
from scifuse.smc._trace.request import Gradient, Request, Walker
from scifuse.smc._trace.values import Shape


class Walk(NamedTuple):
    """The parameters that each particle has its own of, and their coordinates' step sizes."""

    walkers: tuple[Walker, ...]
    steps: Any


class Bound:
    """It sets the backend's type, which is float64 for a model with counts."""

    def __init__(
        self,
        model: Any,
        backend: Backend,
        observation: Shape,
        inputs: Shape | None,
        purpose: str | Gradient,
        expect: Callable[..., Any] | None = None,
        walk: Walk | None = None,
    ) -> None:
        self.backend, self._parameters = backend, parameters_of(model)
        fields, settings = self._parameters.fields, self._parameters.settings
        self._steps = Input("step_sizes", walk.steps, None) if walk else None
        request = Request(
            type(model),
            fields,
            settings,
            backend.real,
            observation,
            inputs,
            purpose,
            expect,
            walk.walkers if walk else (),
        )
        self._compiled = compiled(request)
        self.trace = self._compiled.trace
        backend.real = self.trace.real

    def put(self, given: Input | None) -> Any:
        """The model's code reads either floating type, so nothing is rounded on the way."""
        return given and self.backend.put(
            given, given.declared if given.declared in REALS else "float64"
        )

    def arrays(self, previous: Input | None) -> tuple[Any, ...]:
        """`previous` is `[..., T, O]`, if the model uses it."""
        own, constants = self._parameters, self.trace.constants
        values = self._kept(own.converted, own.inputs)
        tables = self._kept(
            self._compiled.constants, [Input("a table", c, None) for c in constants]
        )
        return (
            self._compiled.program,
            self.put(previous) if previous else math.nan,
            *[
                self.put(given) if v is None else v
                for given, v in zip(own.inputs, values, strict=True)
            ],
            *([self.put(self._steps)] if self._steps else []),
            *tables,
        )

    def _kept(self, converted: dict[Any, Any], inputs: list[Input]) -> Any:
        """What is on the host is converted once. Other arrays are left as None."""
        place = self.backend.place
        if place in converted:
            return converted[place]
        values = [
            None
            if not isinstance(given.array, np.ndarray)
            else self.put(given)
            if given.array.ndim
            else float(given.array)
            for given in inputs
        ]
        if all(map(self.backend.lasts, values)):
            converted[place] = values
        return values


def joined(backend: Backend, first: Input, second: Input, axis: int) -> Input:
    """Along one of their last two axes. Their other axes broadcast."""
    tensors = first_tensor((first.array, second.array)) is not None
    pair = [
        backend.put(given, "float64") if tensors else fetch(given.array)
        for given in (first, second)
    ]
    xp, shapes = (
        library_of(pair[first_jax_array(pair[1:]) is not None]).xp,
        [list(array.shape) for array in pair],
    )
    sizes = [shape[axis] for shape in shapes]
    for shape in shapes:
        shape[axis] = 1
    try:
        common = list(np.broadcast_shapes(*map(tuple, shapes)))
    except ValueError:
        raise ValueError(
            f"{first.name} has shape {tuple(pair[0].shape)}, which does not fit that of "
            f"{second.name}, {tuple(pair[1].shape)}"
        ) from None
    parts = []
    for array, size in zip(pair, sizes, strict=True):
        common[axis] = size
        parts.append(xp.broadcast_to(array, tuple(common)))
    return Input(first.name, xp.concatenate(parts, axis=axis), None)
