"""The outer-product mean on JAX arrays."""

import dataclasses
from typing import Any

import jax

from scifuse import _core
from scifuse._adapters import first_jax_array, xla
from scifuse._adapters import jax as adapter
from scifuse._adapters import numpy as numpy_adapter
from scifuse._adapters.xla import Call, Operand, Operator, Role, Scratch
from scifuse.opm._options import INPUTS, Options, check_keep_bytes, check_writable

_RANKS = {"msa": 3, "mask": 2, "residual": 3}
_ROLES = {"msa": Role.BROADCAST, "mask": Role.BROADCAST, "residual": Role.WHOLE}
_MASK_TYPES = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float64")
_PRECISE = (None, "highest", "float32", "F32_F32_F32")

_backward = Operator(
    "outer_product_mean_backward", "scifuse's outer-product mean has no second derivatives"
)


class _Forward(Operator):
    """Its call's note is `keep_bytes`."""

    def forward(self, call: Call, arrays: Any, wanted: list[bool]) -> tuple[list[Any], Any]:
        inputs, options, residual, *_ = call.filled(arrays)
        size = 0
        if wanted[inputs[8].place] and not call.scratch:  # only `out_weight` needs it
            stand_ins = xla.placeholders(inputs, xla.default_device(), call.batch)
            size = _core.opm_bytes_to_keep(stand_ins, options, call.note)
        if not size:
            return call.bind(*arrays), (arrays, None)
        result, kept = self(call.batch, inputs, options, residual, False, Scratch(size), None, None)
        return [result], (arrays, kept)

    def backward(self, call: Call, saved: Any, wanted: list[bool], given: Any) -> dict[int, Any]:
        (inputs, options, residual, *_), kept = call.filled(saved[0]), saved[1]
        if inputs[1] is not None and wanted[inputs[1].place]:
            raise NotImplementedError(
                "scifuse's outer-product mean has no gradient for the mask; "
                "use jax.lax.stop_gradient"
            )
        own = [x if x and wanted[x.place] else None for x in (inputs[0], *inputs[2:])]
        found = {residual.place: given[0]} if residual else {}
        if not any(own):
            return found
        if any(own[1:]):  # the weights' gradients are sums over the batch
            inputs = tuple(x and dataclasses.replace(x, role=Role.SHARED) for x in inputs)
        gradient = Operand(
            given[0],
            (residual or inputs[0]).dtype,
            3,
            Role.SHARED if any(own[1:]) else Role.WHOLE,
        )
        room = None if kept is None else Operand(kept, "uint8", 1, Role.SHARED)
        arguments = (inputs, options, gradient, tuple(map(bool, own)), room, None, None)
        places = [x.place for x in own if x]
        return found | dict(zip(places, _backward(call.batch, *arguments), strict=True))


_forward = _Forward("outer_product_mean")


def _operands(values: tuple[Any, ...]) -> list[Operand | None]:
    """Lists and integers take the type of the arrays that have one. The mask keeps its own."""
    arrays = {}
    for name, value in zip(INPUTS, values, strict=True):
        if first_jax_array((value,)) is not None:
            arrays[name] = value, adapter.declared_float(name, value)
        elif value is not None:
            array = numpy_adapter.as_array(name, value)
            own = numpy_adapter.declared_float(value, array)
            arrays[name] = array, own and jax.dtypes.canonicalize_dtype(array.dtype).name
    floats = (own for name, (_, own) in arrays.items() if own and name != "mask")
    common = next(floats, jax.dtypes.canonicalize_dtype(float).name)
    found = {}
    for name, (array, own) in arrays.items():
        dtype = own or common
        if name == "mask":
            dtype = array.dtype.name if array.dtype.name in _MASK_TYPES else "float32"
        array = numpy_adapter.cast(array, dtype) if first_jax_array((array,)) is None else array
        found[name] = Operand(array, dtype, _RANKS.get(name, 0), _ROLES.get(name, Role.SHARED))
    return [found.get(name) for name in INPUTS]


def outer_product_mean(
    values: tuple[Any, ...], options: Options, inplace: bool, keep_bytes: int
) -> Any:
    """`values` has an entry for each of `INPUTS`."""
    if inplace:
        check_writable(values[-1], False)
    check_keep_bytes(keep_bytes)
    *inputs, residual = _operands(values)
    convention, norm_eps, count_eps, int8 = options
    tf32 = adapter.setting("default_matmul_precision") not in _PRECISE
    settings = (convention, norm_eps, count_eps, None, tf32, int8, _core.preferred_opm_path())
    arguments = (tuple(inputs), settings, residual, False, None, None, None)
    (result,) = _forward.results(*arguments)
    return _forward(result.shape[:-3], *arguments, note=int(min(keep_bytes, 2**62)))[0]
