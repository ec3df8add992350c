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


def type_name(dtype: Any) -> str:
    """'float32' for NumPy's type or torch's."""
    return str(dtype).removeprefix("torch.")
