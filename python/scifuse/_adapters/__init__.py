"""One small adapter for each array library. Only NumPy's is imported before it is needed."""

import sys
from collections.abc import Iterable
from typing import Any


def first_tensor(arrays: Iterable[Any]) -> Any:
    """The first torch tensor among `arrays`, or None."""
    torch = sys.modules.get("torch")
    if torch is not None:
        for array in arrays:
            if isinstance(array, torch.Tensor):
                return array
    return None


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
