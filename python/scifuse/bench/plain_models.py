"""Users' models as one would write them for NumPy or JAX, on all the particles at once.

Each takes one transition before its first observation, and leaves out its density's constant.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple


class Plain(NamedTuple):
    """The functions take the array library first. z is standard normal."""

    state: tuple[int, ...]
    noise: tuple[int, ...]
    start: Callable[[Any, Any], Any]  # (xp, z)
    move: Callable[[Any, Any, Any, Any], Any]  # (xp, x, z, t)
    weigh: Callable[[Any, Any, Any], Any]  # (xp, x, y)


def _accelerate(xp: Any, x: Any, z: Any, t: Any) -> Any:
    return xp.concatenate([x[:, :2] + x[:, 2:] + 0.005 * z, x[:, 2:] + 0.01 * z], 1)


def _weigh_bearing(xp: Any, x: Any, y: Any) -> Any:
    gap = y - xp.arctan2(x[:, 1], x[:, 0])
    return (gap - 2 * math.pi * xp.rint(gap / (2 * math.pi))) ** 2 * (-0.5 / 0.03**2)


PLAIN = {
    "level": Plain(
        (),
        (),
        lambda xp, z: 1000 + 314 * z,
        lambda xp, x, z, t: x + 38.33 * z,
        lambda xp, x, y: (y - x) ** 2 * (-0.5 / 122.88**2),
    ),
    "volatility": Plain(
        (),
        (),
        lambda xp, z: -1.02 + 0.7346 * z,
        lambda xp, x, z, t: -1.02 * (1 - 0.9702) + 0.9702 * x + 0.178 * z,
        lambda xp, x, y: -0.5 * (x + y * y * xp.exp(-x)),
    ),
    "growth": Plain(
        (),
        (),
        lambda xp, z: 5**0.5 * z,
        lambda xp, x, z, t: x / 2 + 25 * x / (1 + x * x) + 8 * xp.cos(1.2 * (t + 1)) + 10**0.5 * z,
        lambda xp, x, y: -0.5 * (y - 0.05 * x * x) ** 2,
    ),
    "bearings": Plain(
        (4,),
        (2,),
        lambda xp, z: xp.asarray([-10, 2.5, 0.05, -0.1]) + xp.asarray([1, 0.5, 0.03, 0.03]) * z,
        _accelerate,
        _weigh_bearing,
    ),
}
