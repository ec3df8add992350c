"""Maps from free coordinates to parameters. `value` works on traced numbers too."""

import dataclasses
import math
from typing import Any

import numpy as np


@dataclasses.dataclass(frozen=True)
class Interval:
    low: float = -math.inf
    high: float = math.inf

    def free(self, value: Any) -> Any:
        if self == Interval():
            return value
        above = 0 if self.low == -math.inf else np.log(value - self.low)
        return above - (0 if self.high == math.inf else np.log(self.high - value))

    def value(self, z: Any) -> Any:
        if self.high == math.inf:
            return z if self.low == -math.inf else self.low + np.exp(z)
        if self.low == -math.inf:
            return self.high - np.exp(-z)
        return self.low + (self.high - self.low) / (1 + np.exp(-z))

    def log_jacobian(self, z: Any) -> Any:
        """Less a constant."""
        rising = (
            0 if self.low == -math.inf else z if self.high == math.inf else -np.logaddexp(0, -z)
        )
        falling = (
            0 if self.high == math.inf else -z if self.low == -math.inf else -np.logaddexp(0, z)
        )
        return np.zeros_like(z) + rising + falling


@dataclasses.dataclass(frozen=True)
class Simplex:
    """Along the last axis. The coordinates are the logarithms of each share over the last."""

    def free(self, value: Any) -> Any:
        whole = np.isclose(value.sum(-1, keepdims=True), 1, rtol=0, atol=1e-6)
        return np.where(
            whole & (value[..., -1:] > 0), np.log(value[..., :-1] / value[..., -1:]), np.nan
        )

    def value(self, z: Any) -> Any:
        logs = np.concatenate([z, np.zeros_like(z[..., :1])], -1)
        shares = np.exp(logs - logs.max(-1, keepdims=True))
        return shares / shares.sum(-1, keepdims=True)

    def log_jacobian(self, z: Any) -> Any:
        return np.log(self.value(z))


Transform = Interval | Simplex
_NAMED: dict[str | None, Transform] = {
    None: Interval(),
    "log": Interval(0),
    "logit": Interval(0, 1),
    "simplex": Simplex(),
}


def transform_of(name: str, given: Any) -> Transform:
    if isinstance(given, str | None) and given in _NAMED:
        return _NAMED[given]
    if isinstance(given, tuple | list) and len(given) == 2 and given[0] < given[1]:
        return Interval(*map(float, given))
    raise ValueError(
        f"the transform of {name} is {given!r}; "
        "expected 'log', 'logit', 'simplex', (low, high) or None"
    )
