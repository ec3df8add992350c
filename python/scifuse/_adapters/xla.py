"""The core's calls as JAX primitives.

A call takes the arguments of `_core`'s function, with an `Operand` for each array. The core
rehearses it while it is traced, which checks it and gives its results' shapes, and again when it is
lowered, which gives the workspace for that device. XLA then runs it through `ext/xla.h`.
"""

import dataclasses
import enum
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from scifuse import _core

Shape = tuple[int, ...]


class Role(enum.Enum):
    """What `vmap` does with an operand."""

    BROADCAST = enum.auto()  # its batch axes broadcast
    WHOLE = enum.auto()  # it has every batch axis
    ROWS = enum.auto()  # [n, k]: each row serves an n-th of the batch
    SHARED = enum.auto()  # it can have no batch axes, so mapping it takes a loop


@dataclasses.dataclass(frozen=True)
class Operand:
    """An array, and the type in which the core sees it. That may have 64 bits even without x64."""

    array: Any
    dtype: str
    rank: int = 0  # of its own axes
    role: Role = Role.BROADCAST
    is_bits: bool = False  # `array` is uint32 [..., 2], and holds such numbers exactly
    place: int = 0  # among its call's operands

    @property
    def shape(self) -> Shape:
        return tuple(self.array.shape[: self.array.ndim - self.is_bits])

    def value(self) -> Any:
        """It needs x64."""
        if self.is_bits:
            return jax.lax.bitcast_convert_type(self.array, self.dtype)
        return jnp.asarray(self.array).astype(self.dtype)

    def rounded(self) -> Any:
        """Its value, in a type that JAX has."""
        dtype = jax.dtypes.canonicalize_dtype(self.dtype)
        with jax.enable_x64(True):
            return self.value().astype(dtype)

    def for_jax(self) -> "Operand":
        """JAX would round NumPy's 64-bit numbers."""
        array = self.array
        if not (isinstance(array, np.ndarray) and _is_narrowed(array.dtype)):
            return self
        bits = np.array(array, self.dtype, order="C")[..., None].view(np.uint32)
        return dataclasses.replace(self, array=bits, is_bits=True)


@dataclasses.dataclass(frozen=True)
class Scratch:
    """An argument of so many bytes that the core writes. It becomes the call's last result."""

    size: int


def _is_narrowed(dtype: Any) -> bool:
    return bool(jax.dtypes.canonicalize_dtype(dtype) != dtype)


def _replace(tree: Any, change: Callable[[Any], Any]) -> Any:
    if type(tree) is tuple:
        return tuple([_replace(item, change) for item in tree])
    return change(tree) if type(tree) in (Operand, Scratch) else tree


def default_device() -> int:
    """As the core numbers devices. A traced call cannot yet know its own."""
    return 0 if jax.default_backend() == "gpu" and _core.cuda_device_count() else -1


def placeholders(arguments: Any, index: int, batch: Shape | None = None) -> Any:
    """With a `batch`, the first operand is seen as having all of it, at no cost."""

    def stand_in(given: Operand | Scratch) -> _core.Placeholder:
        if isinstance(given, Scratch):
            return _core.Placeholder((given.size,), (given.size,), "uint8", index, -1)
        seen = shape = given.shape
        if batch is not None and given.place == 0:
            seen = batch + shape[len(shape) - given.rank :]
        dtype = "uint8" if given.dtype == "bool" else given.dtype
        return _core.Placeholder(shape, seen, dtype, index, given.place)

    return _replace(arguments, stand_in)


@dataclasses.dataclass(frozen=True)
class Call:
    """All of a call but its arrays."""

    operator: "Operator"
    arguments: tuple[Any, ...]
    operands: tuple[Operand, ...]
    scratch: tuple[Scratch, ...]
    batch: Shape
    exact: tuple[int, ...]  # these results are also given as bits, after the others
    note: Any  # for the operator's gradient

    def __repr__(self) -> str:
        return f"{self.operator.name}{list(self.batch)}"

    def filled(self, arrays: Sequence[Any]) -> Any:
        """The arguments, with these in their operands."""
        return _replace(
            self.arguments,
            lambda x: x if type(x) is Scratch else dataclasses.replace(x, array=arrays[x.place]),
        )

    def bind(self, *arrays: Any) -> list[Any]:
        return list(_primitive.bind(*_varying_alike(arrays), call=self))


class Operator:
    """One of `_core`'s functions. It has no gradient, unless a subclass gives one."""

    def __init__(self, name: str, refusal: str = "") -> None:
        self.name, self.refusal = name, refusal

    def results(self, *arguments: Any) -> list[jax.ShapeDtypeStruct]:
        """Checks the arguments."""
        return self.rehearse(placeholders(arguments, -1), -1, False)[:-1]

    def rehearse(self, arguments: Any, index: int, knows_device: bool) -> list[Any]:
        """What the call allocates: its results, and then its workspace."""
        found = []

        def empty(like: Any, shape: Shape, dtype: str) -> _core.Placeholder:
            found.append(jax.ShapeDtypeStruct(shape, jnp.dtype(dtype)))
            return _core.Placeholder(shape, shape, dtype, index, 0)

        getattr(_core, self.name)((empty, knows_device), *arguments)
        return found

    def __call__(
        self, batch: Shape, *arguments: Any, exact: tuple[int, ...] = (), note: Any = None
    ) -> list[Any]:
        """Without x64, 64-bit results are rounded to 32."""
        arrays: list[Any] = []
        operands: list[Operand] = []
        scratch: list[Scratch] = []

        def take(given: Operand | Scratch) -> Any:
            if isinstance(given, Scratch):
                scratch.append(given)
                return given
            given = given.for_jax()
            operands.append(dataclasses.replace(given, array=None, place=len(arrays)))
            arrays.append(given.array)
            return operands[-1]

        static = _replace(arguments, take)
        return Call(self, static, tuple(operands), tuple(scratch), batch, exact, note).bind(*arrays)

    def forward(self, call: Call, arrays: Any, wanted: list[bool]) -> tuple[list[Any], Any]:
        """The results, and what `backward` needs. `wanted` has an entry for each operand."""
        return call.bind(*arrays), None

    def backward(self, call: Call, saved: Any, wanted: list[bool], given: Any) -> dict[int, Any]:
        """By place. `given` has each result's gradient or None, and some of them are not None."""
        raise NotImplementedError(self.refusal)


def _varying(arrays: Sequence[Any]) -> frozenset[Any]:
    """The axes of `shard_map` along which any of these avals differs."""
    return frozenset().union(*(aval.mat.varying for aval in arrays))


def _varying_alike(arrays: Sequence[Any]) -> Sequence[Any]:
    """So that the gradient of what the devices share is summed over them."""
    avals = [jax.typeof(array) for array in arrays]
    if not (axes := _varying(avals)):
        return arrays
    return [
        jax.lax.pcast(array, tuple(axes - aval.mat.varying), to="varying")
        for array, aval in zip(arrays, avals, strict=True)
    ]


def _run(*arrays: Any, call: Call) -> Any:
    with jax.disable_jit(False):
        return _compiled(call, _core.preferences().smc)(*arrays)


@functools.lru_cache(maxsize=1024)
def _compiled(call: Call, preferred_path: Any) -> Any:
    return jax.jit(lambda *arrays: call.bind(*arrays))


def _result_types(*avals: Any, call: Call) -> list[Any]:
    arguments = placeholders(call.filled(avals), -1, call.batch)
    results = call.operator.rehearse(arguments, -1, False)[:-1]
    types = [(x.shape, jax.dtypes.canonicalize_dtype(x.dtype)) for x in results]
    types += [((*results[k].shape, 2), jnp.dtype("uint32")) for k in call.exact]
    types += [((scratch.size,), jnp.dtype("uint8")) for scratch in call.scratch]
    mat = avals[0].mat.update(varying=_varying(avals))
    whole = jax.NamedSharding(jax.sharding.get_abstract_mesh(), jax.P())
    return [jax.core.ShapedArray(*each, sharding=whole, manual_axis_type=mat) for each in types]


def _lower(context: Any, *values: Any, call: Call, on_gpu: bool) -> Any:
    index = 0 if on_gpu else -1
    arguments = placeholders(call.filled(context.avals_in), index, call.batch)
    allocated = call.operator.rehearse(arguments, index, True)
    count = len(allocated) - 1
    allocated += [jax.ShapeDtypeStruct((scratch.size,), jnp.uint8) for scratch in call.scratch]
    stored = np.array(_core.store_for_xla(arguments, on_gpu), np.int64)

    def run(*arrays: Any) -> list[Any]:
        pairs = zip(call.operands, arrays, strict=True)
        operands = [dataclasses.replace(operand, array=array).value() for operand, array in pairs]
        found = jax.ffi.ffi_call(f"scifuse_{call.operator.name}", allocated)(*operands, call=stored)
        bits = [jax.lax.bitcast_convert_type(found[k], jnp.uint32) for k in call.exact]
        results = (*found[:count], *bits, *found[count + 1 :])
        return [x.astype(aval.dtype) for x, aval in zip(results, context.avals_out, strict=True)]

    with jax.enable_x64(True):
        return mlir.lower_fun(run, multiple_results=True)(context, *values)


def _map(arrays: Any, axes: Any, *, call: Call) -> tuple[Any, Any]:
    arrays = [x if k is None else jnp.moveaxis(x, k, 0) for x, k in zip(arrays, axes, strict=True)]
    mapped = {place: arrays[place] for place, axis in enumerate(axes) if axis is not None}
    size = len(next(iter(mapped.values())))
    if call.scratch or any(call.operands[place].role is Role.SHARED for place in mapped):
        found = jax.lax.map(
            lambda own: call.bind(*(own.get(k, x) for k, x in enumerate(arrays))), mapped
        )
        return found, [0] * len(found)

    def widened(operand: Operand, array: Any) -> Any:
        is_mapped = operand.place in mapped
        shape = array.shape[is_mapped:]
        if operand.role is Role.ROWS:
            return jnp.broadcast_to(array, (size, *shape)).reshape(size * shape[0], shape[1])
        if operand.role is Role.WHOLE:
            return jnp.broadcast_to(array, (size, *shape))
        lacking = len(call.batch) + operand.rank + operand.is_bits - len(shape)
        return array.reshape(size, *[1] * lacking, *shape) if is_mapped else array

    wider = dataclasses.replace(call, batch=(size, *call.batch))
    found = wider.bind(*map(widened, call.operands, arrays))
    return found, [0] * len(found)


def summed_to(gradient: Any, aval: Any) -> Any:
    """Over the axes along which its array was broadcast."""
    gradient = gradient.sum(tuple(range(gradient.ndim - aval.ndim)))
    ones = tuple(axis for axis, size in enumerate(aval.shape) if size == 1)
    gradient = gradient.sum(ones, keepdims=True).astype(aval.dtype)
    sharding = (aval if isinstance(aval, jax.core.ShapedArray) else jax.typeof(aval)).sharding
    return jax.sharding.reshard(gradient, sharding) if any(sharding.spec) else gradient


def _differentiate(arrays: Any, tangents: Any, *, call: Call) -> tuple[Any, Any]:
    """A `custom_vjp` made only now, so that `grad` of `vmap` differentiates one batched call."""
    moving = {place: t for place, t in enumerate(tangents) if type(t) is not ad.Zero}
    wanted, avals = [k in moving for k in range(len(arrays))], [jax.typeof(x) for x in arrays]

    def forward(*given: Any) -> Any:
        return call.operator.forward(call, [each.value for each in given], wanted)

    def backward(saved: Any, gradients: Any) -> Any:
        given = [None if type(g) is jax.custom_derivatives.SymbolicZero else g for g in gradients]
        given = [None if g is None or g.dtype == jax.dtypes.float0 else g for g in given]
        needed = any(g is not None for g in given)
        found = call.operator.backward(call, saved, wanted, given) if needed else {}
        return tuple(
            summed_to(found[k], aval) if k in found else None for k, aval in enumerate(avals)
        )

    run = jax.custom_vjp(lambda *given: call.bind(*given))
    run.defvjp(forward, backward, symbolic_zeros=True)
    results, changes = jax.jvp(
        lambda own: run(*(own.get(k, x) for k, x in enumerate(arrays))),
        ({place: arrays[place] for place in moving},),
        (moving,),
    )
    return results, [
        ad.Zero(jax.typeof(x).to_tangent_aval()) if t.dtype == jax.dtypes.float0 else t
        for x, t in zip(results, changes, strict=True)
    ]


for _name, _handler in _core.XLA_HANDLERS.items():
    for _platform in ("cpu", "CUDA"):
        jax.ffi.register_ffi_target(f"scifuse_{_name}", _handler, _platform)

_primitive = Primitive("scifuse")
_primitive.multiple_results = True
_primitive.def_impl(_run)
_primitive.def_abstract_eval(_result_types)
mlir.register_lowering(_primitive, functools.partial(_lower, on_gpu=False), "cpu")
mlir.register_lowering(_primitive, functools.partial(_lower, on_gpu=True), "cuda")
batching.primitive_batchers[_primitive] = _map
ad.primitive_jvps[_primitive] = _differentiate
