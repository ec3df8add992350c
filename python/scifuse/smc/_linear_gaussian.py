"""The built-in model."""

import dataclasses
from typing import Any

import numpy as np

from scifuse import _core
from scifuse._adapters import numpy as numpy_adapter
from scifuse.smc._inputs import REALS, Input, read

_RANKS = {"A": 2, "C": 2, "Q": 2, "R": 2, "initial_mean": 1, "initial_cov": 2}
_MUST_BE_DEFINITE = {"Q": False, "R": True, "initial_cov": False}


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class LinearGaussian:
    """The model `x[t] = A x[t-1] + N(0, Q)`, `y[t] = C x[t] + N(0, R)`.

    Leading axes of any parameter are batches of independent filters, and a scalar stands for a
    1 x 1 matrix. Tensors are kept by reference and read at every call. Anything else is copied, and
    its covariances are checked at once.

    Attributes:
        A: `[..., D, D]`.
        C: `[..., O, D]`.
        Q: `[..., D, D]`, a covariance, which may be singular.
        R: `[..., O, O]`, a positive definite covariance.
        initial_mean: `[..., D]`, of the state at the first observation. `step` does not use it.
        initial_cov: `[..., D, D]`, likewise.
        starts_before_data: The initial state lies one transition before the first observation.
    """

    A: Any
    C: Any
    Q: Any
    R: Any
    initial_mean: Any = None
    initial_cov: Any = None
    starts_before_data: bool = False
    _inputs: tuple[Input, ...] = dataclasses.field(init=False, repr=False)
    # Host parameters as the kernels take them, by type and device.
    _converted: dict[Any, Any] = dataclasses.field(init=False, repr=False)

    def __post_init__(self) -> None:
        inputs = []
        for name, rank in _RANKS.items():
            value = getattr(self, name)
            if value is None and name.startswith("initial"):
                continue
            _, array, declared = read(name, value)
            if array.ndim == 0:
                array = array.reshape((1,) * rank)
            if not hasattr(array, "requires_grad"):
                array = _snapshot(name, array)
            inputs.append(Input(name, array, declared))
            object.__setattr__(self, name, array)
        object.__setattr__(self, "_inputs", tuple(inputs))
        object.__setattr__(self, "_converted", {})

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_converted": {}}


def _snapshot(name: str, array: Any) -> Any:
    copy = np.broadcast_to(numpy_adapter.distinct(array).copy(), array.shape)  # also read-only
    if name in _MUST_BE_DEFINITE:
        real = copy if copy.dtype.name in REALS else numpy_adapter.cast(copy, float)
        _core.check_covariance(name, real, _MUST_BE_DEFINITE[name])
    return copy
