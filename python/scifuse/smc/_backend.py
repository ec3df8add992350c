"""Where a call runs and in which type. This is NumPy's; see `_torch.py` and `_jax.py`."""

import functools
from collections.abc import Iterable
from typing import Any

import numpy as np

from scifuse import _core
from scifuse._adapters import Wide, first_jax_array, first_tensor
from scifuse._adapters import numpy as numpy_adapter
from scifuse.smc._inputs import Input, real_type, split_key
from scifuse.smc._linear_gaussian import LinearGaussian


class Backend:
    """Its `step`, `resample` and `filter` take the arguments of `_core`'s, less the host."""

    step: Any = staticmethod(lambda *groups: _core.smc_step(numpy_adapter.empty, *groups, False))
    resample: Any = functools.partial(_core.smc_resample, numpy_adapter.empty)
    filter: Any = functools.partial(_core.smc_filter, numpy_adapter.empty)
    traced_step, traced_filter = step, filter

    def __init__(self, real: str, device: Any) -> None:
        self.real = real
        self.index = numpy_adapter.cuda_index(device)
        self.place: Any = self.index  # tells one backend's arrays from another's

    def put(self, given: Input | None, dtype: str | None = None) -> Any:
        """An input as the core takes it."""
        if given is None:
            return None
        array, dtype = given.array, dtype or self.real
        if isinstance(array, _core.DeviceArray):
            if (array.index, array.dtype) == (self.index, dtype):
                return array
            array = numpy_adapter.download(array)
        array = numpy_adapter.cast(array, dtype)
        return array if self.index is None else numpy_adapter.upload(array, self.index)

    def beside(self, given: Input, result: Any) -> Any:
        """An input, in the type and the place of a result."""
        return numpy_adapter.cast(given.array, result.dtype)

    def parameters(self, model: LinearGaussian) -> tuple[Any, ...]:
        slot = (self.real, self.index)
        if slot not in model._converted:
            model._converted[slot] = tuple(map(self.put, model._inputs))
        converted: tuple[Any, ...] = model._converted[slot]
        return converted

    def key(self, key: Any) -> tuple[Any, int]:
        return split_key(np.random.randint(2**63) if key is None else key)

    def differentiate(self, result: Any, run: Any, *data: Any) -> None:
        """Lets gradients pass from the likelihood. `data`: the observations, inputs and y_prev."""

    def other_key(self, key: tuple[Any, int], change: int) -> tuple[Any, int]:
        array, number = key
        return (None, number ^ change) if array is None else (array ^ change, 0)

    def lasts(self, array: Any) -> bool:
        """Whether what `put` gave can serve a later call."""
        return True

    def is_capturing(self) -> bool:
        return False


def on_torch() -> Any:
    """The module for tensors, which imports torch."""
    import scifuse.smc._torch as module

    return module


def choose(
    values: tuple[Any, ...], inputs: Iterable[Input | None], device: Any, dtype: Any
) -> Backend:
    """torch's or JAX's if any of `values` is. `inputs` decide the type, unless `dtype` does."""
    like = first_tensor(values)
    if like is not None:
        backend: Backend = on_torch().TorchBackend(like, inputs, device, dtype)
        return backend
    if first_jax_array(values) is not None:
        from scifuse.smc._jax import JaxBackend

        return JaxBackend(inputs, device, dtype)
    return Backend(real_type(inputs, dtype), device)


def fetch(array: Any) -> Any:
    """An output of the core as its caller's kind of array."""
    if type(array) is _core.DeviceArray:
        return numpy_adapter.download(array)
    return array.rounded if type(array) is Wide else array
