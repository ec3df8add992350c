"""The symbolic numbers and arrays that a model's methods see. NumPy hands their calls to us."""

import math
import numbers
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin

from scifuse.smc._trace.graph import Kind, Node, TraceError, active, seamless

Shape = tuple[int, ...]
# By name: what a ufunc does to single values, and what any other of NumPy's functions does.
UFUNCS: dict[str, Callable[..., "Value"]] = {}
FUNCTIONS: dict[str, Callable[..., Any]] = {}
# Up to this many elements are written out one by one. A longer sum is a loop.
SHORT = 32
# Up to this many, a traced index chooses by comparisons, which keeps the values in registers.
_CHAINED = 8
_METHODS = "sum prod min max mean any all cumsum dot clip round transpose ravel copy astype".split()
_ADVICE = "see docs/models.md for what a model may use"


class Traced(NDArrayOperatorsMixin):
    shape: Shape

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        name = ufunc.__name__.lstrip("_")
        if "out" in options:
            raise TraceError("an array cannot be changed in place here; write a = a + b, not +=")
        if method == "reduce" and name in UFUNCS:
            return FUNCTIONS["reduce"](ufunc, *inputs, **options)
        if method == "__call__" and not options:
            if name in UFUNCS:
                return elementwise(UFUNCS[name], *inputs)
            if name in FUNCTIONS:
                return FUNCTIONS[name](*inputs)
        used = name if method == "__call__" else f"{name}.{method}"
        raise TraceError(f"{used}{' with options' * bool(options)} cannot be traced; {_ADVICE}")

    def __array_function__(self, function: Any, types: Any, args: Any, options: Any) -> Any:
        if function.__name__ not in FUNCTIONS:
            raise TraceError(
                f"{function.__module__}.{function.__name__} cannot be traced; {_ADVICE}"
            )
        return FUNCTIONS[function.__name__](*args, **options)

    def __getattr__(self, name: str) -> Any:
        # NumPy calls a method of the ufunc's name on what it holds as objects.
        function = FUNCTIONS[name] if name in _METHODS else getattr(np, name, None)
        if name not in _METHODS and (name not in UFUNCS or function is None):
            raise AttributeError(f"a traced value has no attribute {name!r}")
        return lambda *args, **options: function(self, *args, **options)  # type: ignore[misc]

    def __bool__(self) -> bool:
        raise TraceError(
            "this value is not known when the model is compiled, so Python cannot branch on it. "
            "Write np.where(condition, a, b) for `if`; &, | and ~ for `and`, `or` and `not`; "
            "np.maximum and np.minimum for max and min; and np.stack for np.array"
        )

    def __float__(self) -> float:
        raise TraceError(
            "this value is not known when the model is compiled, so it cannot be a Python float. "
            "Write np.exp for math.exp, and so on; build an array of such values with np.stack"
        )

    def __index__(self) -> int:
        raise TraceError(
            "this value is not known when the model is compiled, so it cannot be a Python int. "
            "Write smc.loop for range, smc.lookup to index a table, and .astype(int) for int"
        )

    def __round__(self, digits: int | None = None) -> Any:
        return FUNCTIONS["round"](self, digits) if digits is not None else self.rint().astype(int)

    def __pos__(self) -> Any:
        return self

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Value(Traced):
    shape = ()

    def __init__(self, node: Node) -> None:
        self.node = node

    @property
    def kind(self) -> Kind:
        return self.node.kind

    @property
    def known(self) -> float | None:
        """Its number, if it is a constant."""
        return float.fromhex(self.node.detail) if self.node.op == "constant" else None

    def __repr__(self) -> str:
        return f"<traced {self.kind.name.lower()}>"


# `x += 1` makes a new value, as it does for a Python number.
for _name in "add sub mul truediv floordiv mod pow and or xor".split():
    setattr(Value, f"__i{_name}__", getattr(Value, f"__{_name}__"))


Index = tuple[int | Value, ...]


class Array(Traced):
    """`element` gives the value at an index, whose parts may themselves be traced."""

    def __init__(self, shape: Shape, element: Callable[[Index], Value]) -> None:
        self.shape = shape
        self._element = element
        self._found: dict[Any, Value] = {}

    def at(self, *index: int | Value) -> Value:
        key = tuple(part.node if isinstance(part, Value) else part for part in index)
        if key not in self._found:
            self._found[key] = self._element(index)
        return self._found[key]

    def extent(self, axis: int) -> Value:
        return scalar(self.shape[axis])

    def flat(self) -> list[Value]:
        return [self.at(*index) for index in np.ndindex(self.shape)]

    @property
    def T(self) -> Any:
        return FUNCTIONS["transpose"](self)

    def reshape(self, *shape: Any) -> Any:
        return FUNCTIONS["reshape"](self, shape if len(shape) != 1 else shape[0])

    def flatten(self) -> Any:
        return FUNCTIONS["ravel"](self)

    def __len__(self) -> int:
        return self.shape[0]

    def __iter__(self) -> Iterator[Any]:
        return (self[k] for k in range(len(self)))

    def __getitem__(self, key: Any) -> Any:
        return FUNCTIONS["getitem"](self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        raise TraceError("a traced array cannot be changed; build a new one with np.stack")

    def __array__(self, dtype: Any = None, copy: Any = None) -> Any:
        objects = np.empty(self.size, object)
        objects[:] = self.flat()
        return np.asarray(objects.reshape(self.shape), dtype)

    def __repr__(self) -> str:
        return f"<traced array of shape {self.shape}>"


class Table(Array):
    """Part of one of the call's arrays, which is read when the model runs.

    `place` has an index for each of that array's two axes, or None for each axis of this one.
    """

    def __init__(
        self, array: int, shape: Shape, place: tuple[Any, Any], kind: Kind = Kind.REAL
    ) -> None:
        super().__init__(shape, self.entry)
        self.array, self.place, self.kind = array, place, kind

    def entry(self, index: Index, outside: Any = math.nan) -> Value:
        parts = iter(index)
        i, j = (next(parts) if fixed is None else fixed for fixed in self.place)
        return make("entry", self.kind, offset_of(self.array), i, j, outside, detail=self.array)

    def extent(self, axis: int) -> Value:
        """Not a constant, so that a table of another size needs no other code."""
        own = [k for k, fixed in enumerate(self.place) if fixed is None][axis]
        return make("extent", Kind.COUNT, detail=(self.array, own))


def offset_of(array: int) -> Value:
    return make("offset", Kind.COUNT, detail=array)


def make(op: str, kind: Kind, *args: Any, **fields: Any) -> Value:
    return Value(active().add(op, kind, *[scalar(arg).node for arg in args], **fields))


def constant(number: float, kind: Kind) -> Value:
    return make("constant", kind, detail=float(number).hex())


def scalar(given: Any) -> Value:
    if isinstance(given, Value):
        return given
    if isinstance(given, bool | np.bool_):
        return constant(bool(given), Kind.TRUTH)
    if isinstance(given, int | np.integer):
        return constant(int(given), Kind.CHOICE if abs(int(given)) < 2**24 else Kind.COUNT)
    if isinstance(given, float | numbers.Real):
        return constant(float(given), Kind.REAL)
    value = traced(given)
    if value.size != 1:
        raise TraceError(f"expected a single value, not an array of shape {value.shape}")
    return value.flat()[0] if isinstance(value, Array) else value


def traced(given: Any) -> Value | Array:
    """Numbers, and arrays, lists and tuples of numbers or of traced values."""
    if isinstance(given, Value | Array):
        return given
    if isinstance(given, numbers.Real | np.bool_):
        return scalar(given)
    if not isinstance(given, list | tuple | range) and not hasattr(given, "__array__"):
        raise TraceError(f"expected numbers, not {given!r}")
    array = np.asarray(given)
    if array.ndim == 0:
        return traced(array.item())
    if array.dtype == object:
        return from_elements(array.shape, [scalar(element) for element in array.flat])
    if array.dtype.kind not in "biuf":
        raise TraceError(f"expected real numbers, not an array of {array.dtype}")
    return _Constants(array.copy())


class _Constants(Array):
    """They are written into the code, unless an index is traced."""

    def __init__(self, values: Any) -> None:
        super().__init__(values.shape, self._read)
        self._values = values
        self._table: Table | None = None

    def _read(self, index: Index) -> Value:
        if not any(isinstance(part, Value) for part in index):
            return scalar(self._values[index])
        if self.ndim > 2:
            raise TraceError(f"a table has shape {self.shape}; expected one or two axes")
        if self._table is None:
            graph = active()
            same = [np.array_equal(self._values, other) for other in graph.constants]
            if True not in same:
                graph.constants.append(self._values)
            number = graph.arrays + [*same, True].index(True)
            kind = Kind.REAL if self._values.dtype.kind == "f" else Kind.COUNT
            self._table = Table(number, self.shape, (None, None if self.ndim == 2 else 0), kind)
        value = self._table.at(*index)
        return UFUNCS["not_equal"](value, scalar(0)) if self._values.dtype == bool else value


def _pick(shape: Shape, elements: list[Value], index: Index) -> Value:
    """At an index that all particles share, from an array in the compiled code."""
    numbers = [UFUNCS["where"](x, 1, 0) if x.kind == Kind.TRUTH else x for x in elements]
    local = make("local", max(value.kind for value in numbers), *numbers)
    place: Any = 0
    for i, n in zip(index, shape, strict=True):
        place = place * n + i
    picked = make("pick", local.kind, place, local)
    return picked != 0 if all(value.kind == Kind.TRUTH for value in elements) else picked


def from_elements(shape: Shape, elements: list[Value]) -> Value | Array:
    if not shape:
        return elements[0]

    def element(index: Index) -> Value:
        if all(isinstance(i, int) for i in index):
            return elements[np.ravel_multi_index(index, shape)]
        if len(elements) > _CHAINED and not any(scalar(i).node.varying for i in index):
            return _pick(shape, elements, index)
        axis = next(k for k, i in enumerate(index) if isinstance(i, Value))
        options = [element((*index[:axis], k, *index[axis + 1 :])) for k in range(shape[axis])]
        found = constant(math.nan, max(Kind.CHOICE, *(option.kind for option in options)))
        for k, option in enumerate(options):
            found = UFUNCS["where"](index[axis] == k, option, found)
        return found

    return Array(shape, element)


def computed(shape: Shape, element: Callable[[Index], Value]) -> Value | Array:
    """A long array's elements are traced when they are asked for, which may be within a loop."""
    if math.prod(shape) > SHORT:
        return Array(shape, seamless(not active().notes_jumps)(element))
    return from_elements(shape, [element(index) for index in np.ndindex(shape)])


def broadcast_element(value: Value | Array, index: Index) -> Value:
    if isinstance(value, Value):
        return value
    own = index[len(index) - value.ndim :]
    return value.at(*(i if n > 1 else 0 for i, n in zip(own, value.shape, strict=True)))


def elementwise(rule: Callable[..., Value], *inputs: Any) -> Any:
    values = [traced(given) for given in inputs]
    if not any(value.shape for value in values):
        return rule(*values)
    shape = np.broadcast_shapes(*(value.shape for value in values))
    return computed(shape, lambda index: rule(*[broadcast_element(v, index) for v in values]))
