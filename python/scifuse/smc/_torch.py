"""The filter's calls on torch tensors."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from scifuse import _core
from scifuse._adapters import torch as torch_adapter
from scifuse._adapters.torch import HOST
from scifuse.smc import _operators, _scored
from scifuse.smc._backend import Backend
from scifuse.smc._inputs import Input, read, real_type, split_key
from scifuse.smc._linear_gaussian import LinearGaussian

_REALS = (torch.float32, torch.float64)


class TorchBackend(Backend):
    step = staticmethod(_operators.step)
    resample = staticmethod(_operators.resample)
    filter = staticmethod(_operators.filter)
    traced_step = staticmethod(_operators.traced_step)
    traced_filter = staticmethod(_operators.traced_filter)

    def __init__(
        self, like: Tensor, inputs: Iterable[Input | None], device: Any, dtype: Any
    ) -> None:
        self.real = real_type(inputs, dtype, torch_adapter.autocast_type(like) is not None)
        self.device = device
        self.place = self.home = like.device if device is None else torch.device(device)

    def put(self, given: Input | None, dtype: str | None = None) -> Any:
        if given is None:
            return None
        array, wanted = given.array, torch_adapter.DTYPES[dtype or self.real]
        if not isinstance(array, Tensor):
            return torch_adapter.from_host(array, self.home, wanted)
        # Without `device`, a tensor stays where it is, so that mixed devices are an error.
        if self.device is None and array.dtype is wanted:
            return array
        return torch_adapter.cast(array, self.device, wanted)

    def beside(self, given: Input, result: Any) -> Any:
        return self.put(given)

    def parameters(self, model: LinearGaussian) -> tuple[Any, ...]:
        return tuple([given and self._parameter(model, given) for given in model._inputs])

    def _parameter(self, model: LinearGaussian, given: Input) -> Any:
        if isinstance(given.array, Tensor) or torch.compiler.is_compiling():
            return self.put(given)
        slot = (given.name, self.real, self.home)
        if slot in model._converted:
            return model._converted[slot]
        with torch.inference_mode(False):
            converted = self.put(given)
        if self.lasts(converted):
            model._converted[slot] = converted
        return converted

    def lasts(self, array: Any) -> bool:
        return not isinstance(array, Tensor) or torch_adapter.lasts(array)

    def key(self, key: Any) -> tuple[Any, int]:
        array, number = key_on(self.home, key)
        return (array if array is None or self.device is None else array.to(self.home)), number

    def differentiate(self, result: Any, run: Any, *data: Any) -> None:
        if result._outputs["log_likelihood"].requires_grad:
            _scored.attach(result, run, data)

    def is_capturing(self) -> bool:
        if torch.compiler.is_compiling():
            return self.home.type == "cuda"
        return torch_adapter.is_capturing(self.home)


def key_on(device: torch.device, key: Any) -> tuple[Any, int]:
    # Drawn on the device, so that a CUDA graph has a new one at each replay.
    return split_key(torch.randint(2**63 - 1, (), device=device) if key is None else key)


def step(given: Any, arrays: Any, key: Any, random: Any, options: Any) -> Any:
    """None unless the particles, weights and observation are tensors that need no conversion."""
    if not is_dynamo_compiling() and (
        found := _core.smc_plain_step(HOST, given, arrays, key, random, options)
    ):
        return found
    if not agree(given, arrays[0].dtype) or not given[2].ndim:
        return None
    key_array, key = key_on(given[0].device, key)
    return _operators.step((*given, None), arrays, (None, None, key_array), (key, *random), options)


def agree(values: tuple[Any, ...], dtype: Any) -> bool:
    """Whether all are tensors of this type, and the kernels take it."""
    for value in values:
        if not isinstance(value, Tensor) or value.dtype is not dtype:
            return False
    return dtype in _REALS


def as_tensors(names: tuple[str, ...], values: tuple[Any, ...], like: Tensor) -> tuple[Any, ...]:
    inputs = [read(name, value) for name, value in zip(names, values, strict=True)]
    backend = TorchBackend(like, inputs, None, None)
    return tuple([backend.put(given) for given in inputs])
