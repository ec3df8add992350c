"""The filter's step on torch tensors."""

from typing import Any

import torch
from torch import Tensor

from scifuse._adapters import torch as torch_adapter
from scifuse.smc._inputs import Input, read, real_type, split_key
from scifuse.smc._linear_gaussian import LinearGaussian
from scifuse.smc._operator import call

_NAMES = ("particles", "log_weights", "observation", "A", "C", "Q", "R")
_REALS = (torch.float32, torch.float64)


def _agree(values: tuple[Any, ...]) -> bool:
    """Whether all are tensors of one type that the kernels take: the usual case, kept cheap."""
    dtype = getattr(values[0], "dtype", None)
    for value in values:
        if not isinstance(value, Tensor) or value.dtype is not dtype:
            return False
    return dtype in _REALS


def _convert(given: Input, home: torch.device, device: Any, dtype: torch.dtype) -> Tensor:
    if not isinstance(given.array, Tensor):
        return torch_adapter.from_host(given.array, home, dtype)
    # Without `device`, a tensor stays where it is, so that mixed devices are an error.
    if device is None and given.array.dtype is dtype:
        return given.array
    return torch_adapter.cast(given.array, device, dtype)


def as_tensors(values: tuple[Any, ...], like: Tensor) -> tuple[Any, ...]:
    """The first few of (particles, log_weights, observation, A, C, Q, R), in one type."""
    if _agree(values):
        return values
    inputs = [read(name, value) for name, value in zip(_NAMES, values, strict=False)]
    real = _torch_type(inputs, like, None)
    return tuple(_convert(given, like.device, None, real) for given in inputs)


def _torch_type(inputs: list[Input], like: Tensor, dtype: Any) -> Any:
    widen = torch_adapter.autocast_type(like) is not None
    return torch_adapter.DTYPES[real_type(inputs, dtype, widen)]


def _parameter(model: LinearGaussian, given: Input, home: torch.device, device: Any, real: Any) -> Any:
    if isinstance(given.array, Tensor) or torch.compiler.is_compiling():
        return _convert(given, home, device, real)
    slot = (given.name, real, home)
    if slot not in model._converted:
        with torch.inference_mode(False):
            model._converted[slot] = _convert(given, home, device, real)
    return model._converted[slot]


def step(
    model: LinearGaussian,
    data: tuple[Any, Any, Any],
    like: Tensor,
    key: Any,
    options: tuple[int, int, bool, bool],
    device: Any,
    dtype: Any,
) -> tuple[Any, ...]:
    tensors: Any = (*data, model.A, model.C, model.Q, model.R)
    if device is not None or dtype is not None or not _agree(tensors):
        inputs = [read(name, value) for name, value in zip(_NAMES, data, strict=False)]
        real = _torch_type([*inputs, *model._inputs], like, dtype)
        home = like.device if device is None else torch.device(device)
        tensors = [_convert(given, home, device, real) for given in inputs]
        tensors += [_parameter(model, given, home, device, real) for given in model._inputs[:4]]
    if tensors[2].ndim == 0:
        tensors = (*tensors[:2], tensors[2][None], *tensors[3:])
    if key is None:
        # On the device, so that a CUDA graph draws a new one at each replay.
        key = torch.randint(2**63 - 1, (), device=tensors[0].device)
    key_array, key = split_key(key)
    if device is not None and key_array is not None:
        key_array = key_array.to(device)
    return call(tensors, (1.0, 1.0), (None, None, key_array), (key, *options), True)[:3]
