"""The built-in model."""

import dataclasses
from collections.abc import Collection
from typing import Any, ClassVar

import numpy as np

from scifuse import _core
from scifuse._adapters import is_eager_tensor, library_of, trees
from scifuse._adapters import numpy as numpy_adapter
from scifuse.smc._inputs import REALS, Input, read, rows_of

# In the order that the core takes them. The first seven may vary with time.
RANKS = {"A": 2, "C": 2, "Q": 2, "R": 2, "B": 2, "state_offset": 1, "observation_offset": 1}
RANKS |= {"initial_mean": 1, "initial_cov": 2}
NAMES = tuple(RANKS)
_REQUIRED = NAMES[:4]
# Whether each must be definite.
COVARIANCES = {"Q": False, "R": True, "initial_cov": False}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LinearGaussian:
    """The model

        x[t] = A x[t-1] + B u[t] + state_offset + N(0, Q)
        y[t] = C x[t] + observation_offset + N(0, R)

    Leading axes of any parameter are batches of independent filters, and a scalar stands for a
    matrix or vector of size 1. Tensors and JAX arrays are kept by reference, and read at every
    call. Anything else is copied, and its covariances are checked at once.

    Attributes:
        A: `[..., D, D]`.
        C: `[..., O, D]`.
        Q: `[..., D, D]`, a covariance, which may be singular.
        R: `[..., O, O]`, a positive definite covariance.
        B: `[..., D, U]`. With it, calls need `inputs`.
        state_offset: `[..., D]`.
        observation_offset: `[..., O]`.
        initial_mean: `[..., D]`, of the state at the first observation. `step` does not use it.
        initial_cov: `[..., D, D]`, likewise; it may be singular.
        time_varying: The names of the parameters that have an axis of time before their own, such
            as `A` of `[..., T, D, D]`. Row t serves observation t of the whole series.
        starts_before_data: The initial state lies one transition before the first observation.
    """

    A: Any
    C: Any
    Q: Any
    R: Any
    B: Any = None
    state_offset: Any = None
    observation_offset: Any = None
    initial_mean: Any = None
    initial_cov: Any = None
    time_varying: Collection[str] = ()
    starts_before_data: bool = False
    _inputs: tuple[Input | None, ...] = dataclasses.field(init=False, repr=False)
    _arrays: tuple[Any, ...] = dataclasses.field(init=False, repr=False)
    _tensor_type: Any = dataclasses.field(init=False, repr=False)  # if all are tensors of one
    # Host parameters as the kernels take them, by type and device.
    _converted: dict[Any, Any] = dataclasses.field(init=False, repr=False)

    # A model that has tensors of no axes has its own of these.
    _scalars: ClassVar[dict[str, Any]] = {}
    _first_inputs: ClassVar[tuple[Input | None, ...]] = ()

    def __post_init__(self) -> None:
        varying = (
            (self.time_varying,) if isinstance(self.time_varying, str) else tuple(self.time_varying)
        )
        for name in varying:
            if name not in NAMES[:7] or getattr(self, name) is None:
                raise ValueError(
                    f"time_varying names {name!r}; expected those given of {NAMES[:7]}"
                )
        inputs: list[Input | None] = []
        scalars = {}
        for name, rank in RANKS.items():
            value = getattr(self, name)
            if value is None and name not in _REQUIRED:
                inputs.append(None)
                continue
            _, array, declared = read(name, getattr(value, "_stands_for", value))
            if name in varying and array.ndim <= rank:
                raise ValueError(
                    f"{name} has shape {tuple(array.shape)}; "
                    f"expected an axis of time before its own {rank}"
                )
            if array.ndim == 0:
                if is_eager_tensor(array):
                    scalars[name] = array
                array = array.reshape((1,) * rank)
            if isinstance(array, np.ndarray):
                array = _snapshot(name, array)
            inputs.append(Input(name, array, declared))
            object.__setattr__(self, name, array)
        object.__setattr__(self, "time_varying", varying)
        object.__setattr__(self, "_inputs", tuple(inputs))
        object.__setattr__(self, "_arrays", tuple(getattr(self, name) for name in NAMES))
        object.__setattr__(self, "_converted", {})
        first, *rest = (given.array for given in inputs if given)
        uniform = hasattr(first, "requires_grad") and all([a.dtype is first.dtype for a in rest])
        object.__setattr__(self, "_tensor_type", first.dtype if uniform else None)
        if scalars:
            vars(self).update(_scalars=scalars, _first_inputs=self._inputs)
            for name in (*scalars, "_inputs", "_arrays"):
                del vars(self)[name]

    def _viewed(self, name: str) -> Any:
        """A view of a tensor of no axes would miss a change to its `.data`, or to whether gradients
        are recorded, so it is then made anew."""
        tensors = list(self._scalars.values())
        state = library_of(tensors[0]).view_state(tensors)
        if state and (kept := self._converted.get("views")) and kept[0] == state:
            return kept[1][name]
        views = {own: x.reshape((1,) * RANKS[own]) for own, x in self._scalars.items()}
        inputs = tuple(
            [
                x and Input(x.name, views.get(x.name, x.array), x.declared)
                for x in self._first_inputs
            ]
        )
        found = views | {"_inputs": inputs, "_arrays": tuple([x and x.array for x in inputs])}
        if state:
            self._converted["views"] = state, found
            for own, view in views.items():
                view._stands_for = self._scalars[own]  # for dataclasses.replace
        return found[name]

    def _at(self, t: Any) -> "LinearGaussian":
        """The model at one time."""
        rows = {}
        for name in self.time_varying:
            array, rank = getattr(self, name), RANKS[name]
            if isinstance(t, int) and not 0 <= t < array.shape[-rank - 1]:
                raise ValueError(f"t is {t}, but {name} varies over {array.shape[-rank - 1]} times")
            rows[name] = rows_of(array, t, 1, rank)[(..., 0, *[slice(None)] * rank)]
        fields: dict[str, Any] = dict(zip(NAMES, self._arrays, strict=True)) | rows
        now = LinearGaussian(**fields, starts_before_data=self.starts_before_data)
        now._declare(self._declared())
        return now

    def _declared(self) -> list[str | None]:
        """The type that each parameter was given in, which its copy no longer shows."""
        return [None if given is None else given.declared for given in self._inputs]

    def _declare(self, types: list[str | None]) -> None:
        pairs = zip(self._inputs, types, strict=True)
        inputs = tuple(given and given._replace(declared=declared) for given, declared in pairs)
        object.__setattr__(self, "_first_inputs" if self._scalars else "_inputs", inputs)

    def __getstate__(self) -> dict[str, Any]:
        """Only the public fields, and the types that they were given in."""
        public = {
            name: getattr(self, name) for name in (*NAMES, "time_varying", "starts_before_data")
        }
        return {"fields": public | self._scalars, "declared": self._declared()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(LinearGaussian(**state["fields"]).__dict__)
        self._declare(state["declared"])


class _Derived:
    """An attribute that a model lacks. One that JAX has put together from leaves is checked when it
    is first used."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __get__(self, model: LinearGaussian | None, cls: type) -> Any:
        if model is None:
            return self
        if model._scalars:
            return model._viewed(self.name)
        model.__post_init__()
        return getattr(model, self.name)


def _split(model: LinearGaussian) -> tuple[dict[str, Any], Any]:
    static = tuple((name, getattr(model, name)) for name in ("time_varying", "starts_before_data"))
    return {name: getattr(model, name) for name in NAMES}, static


for _name in (*NAMES, "_inputs", "_arrays", "_tensor_type", "_converted"):
    setattr(LinearGaussian, _name, _Derived(_name))
trees.register(LinearGaussian, _split)


def _snapshot(name: str, array: Any) -> Any:
    copy = numpy_adapter.snapshot(array)
    if name in COVARIANCES:
        real = copy if copy.dtype.name in REALS else numpy_adapter.cast(copy, float)
        _core.check_covariance(name, real, COVARIANCES[name])
    return copy
