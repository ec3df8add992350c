"""NumPy arrays, and whatever NumPy can turn into one."""

import functools
import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from scifuse import _core
from scifuse._adapters import loaded

xp = np
take_along = np.take_along_axis
matmul = np.matmul
_NUMBERS = frozenset((int, float))
_dtype = functools.cache(np.dtype)  # NumPy parses a type's name at each use


def astype(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    return array.astype(dtype, copy=False)


def _from_objects(array: NDArray[Any]) -> NDArray[Any]:
    """What NumPy makes of a table with mixed columns, or of a list with gaps."""
    isna = loaded("pandas", "isna")
    gaps = np.equal(array, np.array(None)) if isna is None else isna(array)
    if any(isinstance(item, str | bytes) for item in array.flat):
        raise TypeError("it holds text")
    return np.where(gaps, np.nan, array).astype(float)


def _unmasked(value: Any) -> Any:
    """NumPy would drop the masks of the arrays in a list."""
    if isinstance(value, np.ma.MaskedArray):
        return np.where(np.ma.getmaskarray(value), np.nan, value.data)
    if isinstance(value, list | tuple) and not _NUMBERS.issuperset(map(type, value)):
        return [_unmasked(item) for item in value]
    return value


def as_array(name: str, value: Any) -> NDArray[Any]:
    """`value` as real numbers that the core can read. Masked and absent entries become NaN."""
    if type(value) is not np.ndarray or value.dtype.kind == "O":
        try:
            array = np.asarray(_unmasked(value))
            value = _from_objects(array) if array.dtype == object and array.ndim > 0 else array
        except (TypeError, ValueError) as error:
            raise ValueError(f"{name} is not an array: {error}") from None
    dtype = value.dtype
    if (dtype.kind not in "fiub" or dtype.itemsize > 8) and dtype.name != "bfloat16":
        raise TypeError(f"{name} has type {dtype}; expected an array of real numbers")
    if not (dtype.isnative and value.flags.aligned):
        value = np.broadcast_to(np.array(distinct(value), dtype.newbyteorder("=")), value.shape)
    return np.asarray(value)


@functools.cache
def _float_name(dtype: np.dtype[Any]) -> str | None:
    return None if dtype.kind in "iub" else dtype.name


def declared_float(value: Any, array: NDArray[Any]) -> str | None:
    """The floating type of `array`, unless NumPy chose it because `value` was plain Python."""
    if value is not array and isinstance(value, list | tuple | range | int | float):
        return None
    return _float_name(array.dtype)


def distinct(array: NDArray[Any]) -> NDArray[Any]:
    """`array` without the repeats of a broadcast, which could make a copy of any size."""
    return array[(*(slice(None if stride else 1) for stride in array.strides), ...)]


def snapshot(array: NDArray[Any]) -> NDArray[Any]:
    """A read-only copy."""
    return np.broadcast_to(distinct(array).copy(), array.shape)


def cast(array: NDArray[Any], dtype: Any) -> NDArray[Any]:
    if array.dtype == _dtype(dtype):
        return array
    return np.broadcast_to(distinct(array).astype(dtype), array.shape)


def cuda_index(device: Any) -> int | None:
    """The index of a GPU, or None for the CPU."""
    if device is None or str(device) == "cpu":
        return None
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", str(device))
    if match is None:
        raise ValueError(f"device is {device!r}; expected 'cpu', 'cuda' or 'cuda:<index>'")
    if match[1]:
        return int(match[1])
    # As for tensors, so that each rank of a job has its own.
    started = loaded("torch.cuda", "is_initialized")
    return int(loaded("torch.cuda", "current_device")()) if started and started() else 0


def upload(array: NDArray[Any], index: int) -> _core.DeviceArray:
    values = np.asarray(distinct(array), order="C")
    copy = _core.DeviceArray(values.shape, values.dtype.name, index)
    copy.upload(values)
    copy.broadcast_to(array.shape)
    return copy


def download(array: _core.DeviceArray) -> NDArray[Any]:
    copy = np.empty(array.shape, array.dtype)
    array.download(copy)
    return copy


def exported(array: NDArray[Any] | None) -> Any:
    """NumPy cannot export bfloat16, so the core takes a tuple of the same bits as int16."""
    return (array.view(np.int16),) if array is not None and array.dtype.kind == "V" else array


def imported(array: Any) -> Any:
    return array[0].view("bfloat16") if isinstance(array, tuple) else array


def empty(like: Any, shape: tuple[int, ...], dtype: str) -> Any:
    if isinstance(like, _core.DeviceArray):
        return _core.DeviceArray(shape, dtype, like.index)
    return exported(np.empty(shape, _dtype(dtype)))
