"""Turns what users pass into arrays of one type, and into a key."""

import operator
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from scifuse._adapters import first_jax_array, first_tensor, is_traced, library_of, type_name
from scifuse._adapters import numpy as numpy_adapter

REALS = ("float32", "float64")


class Input(NamedTuple):
    name: str
    array: Any  # NumPy's, torch's or JAX's
    declared: (
        str | None
    )  # its floating type; None for integers and plain Python, which never decide

    def rows(self, begin: int, end: int) -> "Input":
        """Of `[..., T, n]`."""
        return self._replace(array=self.array[..., begin:end, :])


def read(name: str, value: Any) -> Input:
    if type(value) is Input:
        return value
    if type(value) is not np.ndarray:
        if first_tensor((value,)) is not None:
            if value.is_floating_point():
                return Input(name, value, type_name(value.dtype))
            if value.is_complex():
                raise TypeError(f"{name} has type {value.dtype}; expected real numbers")
            return Input(name, value, None)
        if first_jax_array((value,)) is not None:
            return Input(name, value, library_of(value).declared_float(name, value))
    array = numpy_adapter.as_array(name, value)
    return Input(name, array, numpy_adapter.declared_float(value, array))


def real_type(inputs: Iterable[Input | None], dtype: Any, widen: bool = False) -> str:
    """float64, unless `dtype` or every floating array says float32. `widen` admits 16 bits."""
    if dtype is not None:
        chosen = dtype.__name__ if isinstance(dtype, type) else type_name(dtype)
        chosen = "float64" if chosen == "float" else chosen
        if chosen not in REALS:
            raise TypeError(f"dtype is {dtype!r}; expected float32 or float64")
        return chosen
    single = double = False
    for given in inputs:
        declared = given and given.declared
        if declared == "float64":
            double = True
        elif declared == "float32" or (declared and widen):
            single = True
        elif given and declared:
            raise TypeError(
                f"{given.name} has type {declared}; expected float32 or float64, or `dtype=`"
            )
    return "float32" if single and not double else "float64"


def integer(name: str, value: Any, end: int = 2**63) -> int:
    if type(value) is int and 0 <= value < end:
        return value
    if not isinstance(value, int):
        try:
            value = operator.index(value)
        except TypeError:
            raise TypeError(f"{name} is {value!r}; expected an integer") from None
    if not -(2**63) <= value < end:
        raise ValueError(f"{name} is {value}; expected an integer that fits 64 bits")
    return int(value)


def counter(name: str, value: Any) -> Any:
    """An integer, which JAX may be tracing."""
    if type(value) is int and 0 <= value < 2**63:
        return value
    if is_traced(value) and value.shape == () and value.dtype.kind in "iu":
        return value
    return integer(name, value)


def rows_of(array: Any, t: Any, count: int, rank: int) -> Any:
    """From time `t` on, of a parameter with an axis of time before its own `rank`."""
    if isinstance(t, int):
        return array[(..., slice(t, t + count), *[slice(None)] * rank)]
    return library_of(t).rows(array, t, count, -rank - 1)


def at_least(name: str, value: Any, least: int) -> int:
    if (count := integer(name, value)) < least:
        raise ValueError(f"{name} is {count}; expected at least {least}")
    if count >= 2**32:
        raise ValueError(f"{name} is {count}; expected fewer than 2^32")
    return count


def text(name: str, value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError(f"{name} is {value!r}; expected a name")
    return value


def key_halves(key: int) -> Any:
    """As JAX holds a key."""
    return np.array(divmod(key % 2**64, 2**32), np.uint32)


def split_key(key: Any) -> tuple[Any, int]:
    """(a tensor that holds the key, 0), or (None, the key as a signed 64-bit integer)."""
    if type(key) is int and 0 <= key < 2**63:
        return None, key
    if not isinstance(key, int):
        if first_tensor((key,)) is not None:
            if key.is_floating_point() or key.is_complex():
                raise TypeError(f"key has type {key.dtype}; expected an integer")
            return key.long(), 0
        if first_jax_array((key,)) is not None:
            key = np.asarray(library_of(key).key_halves(key))
        if isinstance(key, np.ndarray) and key.size == 1:
            key = key.item()
        elif isinstance(key, np.ndarray) and (key.shape, key.dtype) == ((2,), np.uint32):
            key = int(key[0]) << 32 | int(key[1])
    key = integer("key", key, 2**64)
    return None, key - 2**64 if key >= 2**63 else key
