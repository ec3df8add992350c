"""One small adapter for each array library. Only NumPy's is imported before it is needed."""

import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def first_tensor(arrays: Iterable[Any]) -> Any:
    """The first torch tensor among `arrays`, or None."""
    torch = sys.modules.get("torch")
    if torch is not None:
        for array in arrays:
            if isinstance(array, torch.Tensor):
                return array
    return None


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
    """The adapter of a NumPy array or a tensor. Each has `xp`, `astype` and `take_along`."""
    if first_tensor((array,)) is None:
        import scifuse._adapters.numpy as numpy_adapter

        return numpy_adapter
    import scifuse._adapters.torch as torch_adapter

    return torch_adapter


def type_name(dtype: Any) -> str:
    """'float32' for NumPy's type or torch's."""
    return str(dtype).removeprefix("torch.")
