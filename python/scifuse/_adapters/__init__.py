"""One small adapter for each array library. Only NumPy's is imported before it is needed."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_NOT_JAX = frozenset((np.ndarray, type(None), int, float))


class Wide(NamedTuple):
    """A float64 result where JAX has no such type, so that a run can go on from it exactly."""

    rounded: Any  # float32
    bits: Any  # uint32 [..., 2]

    @property
    def shape(self) -> Any:
        return self.rounded.shape

    def unless_on_host(self) -> Any:
        """After `jax.device_get`, it is simply a float64 array."""
        if isinstance(self.bits, np.ndarray):
            return np.ascontiguousarray(self.bits).view(np.float64)[..., 0]
        return self


def loaded(module: str, name: str) -> Any:
    """None until someone has imported the module, or while another thread is still doing so."""
    return getattr(sys.modules.get(module), name, None)


def is_eager_tensor(array: Any) -> bool:
    return first_tensor((array,)) is not None and not loaded("torch.compiler", "is_compiling")()


def first_tensor(arrays: Iterable[Any]) -> Any:
    """The first torch tensor among `arrays`, or None."""
    kind = loaded("torch", "Tensor")
    if kind is not None:
        for array in arrays:
            if isinstance(array, kind):
                return array
    return None


def first_jax_array(arrays: Iterable[Any]) -> Any:
    """The first JAX array among `arrays`, traced or not, or None."""
    kind = loaded("jax", "Array")
    if kind is not None:
        for array in arrays:
            # torch.compile refuses to ask jax.Array about a tensor.
            if type(array) in _NOT_JAX or first_tensor((array,)) is not None:
                continue
            if isinstance(array, (kind, Wide)):
                return array
    return None


def is_traced(value: Any) -> bool:
    """Whether it is a JAX array whose value is not yet known."""
    is_jax = first_jax_array((value,)) is not None
    return is_jax and isinstance(value, sys.modules["jax"].core.Tracer)


def uncompiled(
    function: Callable[_Arguments, _Result], unless_first_is: type | tuple[()] = ()
) -> Callable[_Arguments, _Result]:
    """torch.compile breaks its graph at this function, and leaves it to run as it is."""
    hidden: list[Callable[_Arguments, _Result]] = []

    @functools.wraps(function)
    def run(*args: _Arguments.args, **options: _Arguments.kwargs) -> _Result:
        first = args[0] if args else options.get("model")
        if isinstance(first, unless_first_is) or "torch._dynamo" not in sys.modules:
            return function(*args, **options)
        if not hidden:
            hidden.append(sys.modules["torch"].compiler.disable(function))
        return hidden[0](*args, **options)

    return run


def library_of(array: Any) -> Any:
    """An array's adapter. Each has `xp`, `astype`, `take_along` and a full-precision `matmul`."""
    if first_tensor((array,)) is not None:
        import scifuse._adapters.torch as torch_adapter

        return torch_adapter
    if first_jax_array((array,)) is not None:
        import scifuse._adapters.jax as jax_adapter

        return jax_adapter
    import scifuse._adapters.numpy as numpy_adapter

    return numpy_adapter


def type_name(dtype: Any) -> str:
    """'float32' for NumPy's type or torch's."""
    return str(dtype).removeprefix("torch.")
