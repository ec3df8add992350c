"""Users' own models: the decorator, and what it keeps of a model's parameters."""

import dataclasses
import functools
import typing
from typing import Annotated, Any, TypeAlias, TypeVar

import numpy as np

from scifuse._adapters import numpy as numpy_adapter
from scifuse._adapters import trees, uncompiled
from scifuse.smc._inputs import Input, read
from scifuse.smc._trace.graph import Kind
from scifuse.smc._trace.request import Field

Vector: TypeAlias = Annotated[Any, "scifuse", 1]
Matrix: TypeAlias = Annotated[Any, "scifuse", 2]

_DATA = {
    float: (Kind.REAL, 0),
    int: (Kind.COUNT, 0),
    Vector: (Kind.REAL, 1),
    Matrix: (Kind.REAL, 2),
}
_KEPT = "_scifuse_parameters"
_Class = TypeVar("_Class", bound=type)


class Parameters:
    """A model's fields: those that are data, and the settings, which are compiled in."""

    def __init__(self, model: Any, types: dict[str, str | None]) -> None:
        self.inputs: list[Input] = []
        fields, settings = [], []
        for name, declared in model._scifuse.items():
            value = getattr(model, name)
            if declared is None:
                if not (isinstance(value, int | str | np.bool_ | None) or callable(value)):
                    raise TypeError(f"{name} is {value!r}; expected one bool, string or function")
                settings.append((name, value))
                continue
            kind, rank = declared
            given = _read(name, value, kind, rank)
            self.inputs.append(given._replace(declared=types.get(name, given.declared)))
            shape = tuple(given.array.shape)
            fields.append(Field(name, kind, shape[len(shape) - rank :]))
            if shape:
                object.__setattr__(model, name, given.array)
        self.fields, self.settings = tuple(fields), tuple(settings)
        self.arrays = tuple(given.array for given in self.inputs)
        # Host parameters as the core takes them, by device.
        self.converted: dict[Any, Any] = {}


def _read(name: str, value: Any, kind: Kind, rank: int) -> Input:
    _, array, declared = read(name, value)
    if array.ndim < rank:
        axes = "[..., n]" if rank == 1 else "[..., m, n]"
        raise ValueError(f"{name} has shape {tuple(array.shape)}; expected {axes}")
    if not isinstance(array, np.ndarray):
        if kind == Kind.COUNT and (declared or "float" in str(array.dtype)):
            raise TypeError(f"{name} has type {array.dtype}; expected integers, as it is an int")
        return Input(name, array, declared)
    if kind == Kind.COUNT and not np.all((array == np.floor(array)) & (abs(array) < 2**53)):
        raise ValueError(f"{name} is {value!r}; expected whole numbers below 2^53, as it is an int")
    return Input(name, numpy_adapter.snapshot(array), declared if kind == Kind.REAL else None)


def _declaration(cls: type, name: str, annotation: Any) -> tuple[Kind, int] | None:
    if annotation in _DATA:
        return _DATA[annotation]
    origin = typing.get_origin(annotation) or annotation
    if origin in (bool, str, typing.Literal, typing.get_origin(typing.Callable)):
        return None
    raise TypeError(
        f"{cls.__name__}.{name} is declared as {annotation}; expected float, int, smc.Vector or "
        "smc.Matrix, which say how many of its axes are its own, or else bool, str or Callable"
    )


def _getstate(self: Any) -> dict[str, Any]:
    """Only the public fields, and the types that they were given in."""
    return {
        "fields": {name: value for name, value in vars(self).items() if name != _KEPT},
        "declared": {given.name: given.declared for given in parameters_of(self).inputs},
    }


def _setstate(self: Any, state: dict[str, Any]) -> None:
    vars(self).update(state["fields"])
    vars(self)[_KEPT] = Parameters(self, state["declared"])


def _split(self: Any) -> tuple[dict[str, Any], Any]:
    """For JAX, the parameters are leaves, and the settings are static."""
    fields = self._scifuse.items()
    settings = tuple((name, getattr(self, name)) for name, declared in fields if not declared)
    return {name: getattr(self, name) for name, declared in fields if declared}, settings


@typing.dataclass_transform(kw_only_default=True, eq_default=False)
def model(cls: _Class) -> _Class:
    """Makes a class a state-space model, for `filter`, `step` and `simulate`.

    It becomes a frozen dataclass with keyword arguments. Fields that are declared `float`, `int`,
    `smc.Vector` or `smc.Matrix` are its parameters, and any further leading axes of theirs are
    batches of independent filters. Tensors and JAX arrays are kept by reference; anything else is
    copied.

    Its methods describe one particle, and are traced and compiled:

        initial(self, rng)               the first state: a number, a vector or a (named) tuple
        transition(self, x, t, rng)      the next state
        log_likelihood(self, y, x, t)    of observation t
        observe(self, x, t, rng)         optional: draws an observation, for `simulate`
        proposal(self, x, y, t, rng)     optional: (next state, log transition - log proposal)
        log_transition(self, new, x, t)  optional: its log-density, for `smooth`

    They may also name `u`, which is row t of `inputs`, and all but `initial` may name `y_prev`.
    The class may set `starts_before_data` and `angles`. See docs/models.md.
    """
    for name in ("initial", "transition", "log_likelihood"):
        if not callable(getattr(cls, name, None)):
            raise TypeError(f"{cls.__name__} has no method {name}, which a model needs")
    made: Any = dataclasses.dataclass(frozen=True, kw_only=True, eq=False)(cls)
    hints = typing.get_type_hints(made, include_extras=True)
    made._scifuse = {
        field.name: _declaration(cls, field.name, hints[field.name])
        for field in dataclasses.fields(made)
    }
    plain = made.__init__

    @uncompiled
    @functools.wraps(plain)
    def initialise(self: Any, **fields: Any) -> None:
        plain(self, **fields)
        if others := sorted(vars(self).keys() - self._scifuse.keys() - {_KEPT}):
            raise TypeError(
                f"{cls.__name__} sets {others[0]!r}, which is not a field, so its traced methods "
                "would not see it; make it a @property"
            )
        vars(self)[_KEPT] = Parameters(self, {})

    made.__init__, made.__getstate__, made.__setstate__ = initialise, _getstate, _setstate
    trees.register(made, _split)
    return cls


def parameters_of(model: Any) -> Parameters:
    found = None if isinstance(model, type) else getattr(model, _KEPT, None)
    if found is None and hasattr(type(model), "_scifuse"):  # JAX has put it together from leaves
        found = vars(model)[_KEPT] = Parameters(model, {})
    if not isinstance(found, Parameters):
        given = (
            f"the class {model.__name__}"
            if isinstance(model, type)
            else f"a {type(model).__name__}"
        )
        raise TypeError(
            f"model is {given}; expected smc.LinearGaussian, or an instance of an @smc.model"
        )
    return found
