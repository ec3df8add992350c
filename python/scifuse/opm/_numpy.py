"""The outer-product mean on NumPy arrays, and whatever NumPy can turn into one."""

from typing import Any

import numpy as np

from scifuse import _core
from scifuse._adapters import numpy as adapter
from scifuse.opm._options import INPUTS, Options, check_writable


def _as_arrays(values: tuple[Any, ...]) -> list[Any]:
    """Lists and integers take the type of the arrays that have one. The mask keeps its own."""
    arrays = {
        name: (array := adapter.as_array(name, value), adapter.declared_float(value, array))
        for name, value in zip(INPUTS, values, strict=True)
        if value is not None
    }
    mask, _ = arrays.pop("mask", (None, None))
    common = next((own for _, own in arrays.values() if own), "float64")
    found = {name: x if own else adapter.cast(x, common) for name, (x, own) in arrays.items()}
    if mask is not None:
        found["mask"] = adapter.cast(mask, float) if mask.dtype.kind == "u" else mask
    return [found.get(name) for name in INPUTS]


def outer_product_mean(values: tuple[Any, ...], options: Options, inplace: bool) -> Any:
    *arrays, residual = _as_arrays(values)
    target = values[-1]
    if inplace:
        is_array = isinstance(target, np.ndarray)
        check_writable(target, is_array and target.flags.writeable and target.dtype.kind in "fV")
    dense = residual if residual is None else np.ascontiguousarray(residual)
    result = _core.outer_product_mean(
        adapter.empty,
        tuple(map(adapter.exported, arrays)),
        (*options[:3], None, False, options[3], _core.preferred_opm_path()),
        adapter.exported(dense),
        inplace or dense is not residual,
        None,
    )
    if not inplace:
        return adapter.imported(result)
    if dense is not target:
        target[...] = dense
    return target
