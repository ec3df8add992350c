"""The derivative of each operation, and of each draw's log-density, by each of its arguments."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from scifuse.smc._trace.ufuncs import call, where

_ROOT_PI = math.sqrt(math.pi)


def _stirling_slope(z: Any) -> Any:
    """The derivative of stirling_error: digamma's recurrence, and then its asymptotic series."""
    w = 1 / (z + 7)
    series: Any = 0.0
    for term in (691 / 32760, -1 / 132, 1 / 240, -1 / 252, 1 / 120, -1 / 12):
        series = (series + term) * (w * w)
    return series + np.log1p(7 / z) - 0.5 * (w + 1 / z) - sum(1 / (z + k) for k in range(1, 7))


def _inverse(a: Any) -> Any:
    return call("reciprocal", a) if a.node.varying else 1 / a


def _log_normal_density(z: Any) -> Any:
    return -0.5 * (z * z + math.log(2 * math.pi))


# (result, *arguments) -> one for each argument
_SLOPES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "+": lambda v, a, b: (1, 1),
    "-": lambda v, *args: (1, -1)[-len(args) :],
    "*": lambda v, a, b: (b, a),
    "/": lambda v, a, b: (_inverse(b), -v * _inverse(b)),
    "fma": lambda v, a, b, c: (b, a, 1),
    "acos": lambda v, a: (-1 / np.sqrt((1 - a) * (1 + a)),),
    "acosh": lambda v, a: (1 / np.sqrt((a - 1) * (a + 1)),),
    "asin": lambda v, a: (1 / np.sqrt((1 - a) * (1 + a)),),
    "asinh": lambda v, a: (1 / np.sqrt(1 + a * a),),
    "atan": lambda v, a: (1 / (1 + a * a),),
    "atan2": lambda v, a, b: (b / (a * a + b * b), -a / (a * a + b * b)),
    "atanh": lambda v, a: (1 / ((1 - a) * (1 + a)),),
    "cbrt": lambda v, a: (1 / (3 * v * v),),
    "copysign": lambda v, a, b: (np.sign(a) * np.sign(v), 0),
    "cos": lambda v, a: (-np.sin(a),),
    "cosh": lambda v, a: (np.sinh(a),),
    # The gap is k - mean, so the other two account for it.
    "deviance": lambda v, k, mean, gap: (np.log(k / mean), where(k == 0, 1, -gap / mean), 0),
    "erf": lambda v, a: (2 / _ROOT_PI * np.exp(-a * a),),
    "erfc": lambda v, a: (-2 / _ROOT_PI * np.exp(-a * a),),
    "exp": lambda v, a: (v,),
    "exp2": lambda v, a: (v * math.log(2),),
    "expm1": lambda v, a: (v + 1,),
    "fabs": lambda v, a: (np.sign(a),),
    "floor": lambda v, a: (0,),
    # At 0 it is the slope on the right, which a concentration needs.
    "i0e": lambda v, a: (where(a < 0, -1, 1) * (call("i1e", a) - v),),
    "log": lambda v, a: (_inverse(a),),
    "log10": lambda v, a: (1 / (a * math.log(10)),),
    "log1p": lambda v, a: (_inverse(1 + a),),
    "log2": lambda v, a: (1 / (a * math.log(2)),),
    "log_ndtr": lambda v, a: (
        # Far out, the difference of the logarithms has no digits left.
        where(a < -40, -a - (1 - 2 / (a * a)) / a, np.exp(_log_normal_density(a) - v)),
    ),
    "ndtri": lambda v, a: (np.exp(-_log_normal_density(v)),),
    "pow": lambda v, a, b: (b * call("pow", a, b - 1), where(a == 0, 0, v * np.log(a))),
    "rint": lambda v, a: (0,),
    "same": lambda v, a: (1,),
    "sin": lambda v, a: (np.cos(a),),
    "sinh": lambda v, a: (np.cosh(a),),
    "sqrt": lambda v, a: (0.5 / v,),
    "stirling_error": lambda v, a: (_stirling_slope(a),),
    "tan": lambda v, a: (1 + v * v,),
    "tanh": lambda v, a: ((1 - v) * (1 + v),),
}


def of_operation(name: str, result: Any, *args: Any) -> tuple[Any, ...]:
    return _SLOPES[name](result, *args)


def of_draw(op: str, drawn: Any, *args: Any) -> tuple[Any, Any]:
    """By its last parameter; and, at an end of its range, where there is none, how many trials
    the parameter's change would reach."""
    last = args[-1]
    if op == "poisson":
        return (drawn - last) / last, where(last == 0, 1, 0)
    if op == "binomial":
        n = args[0]
        slope = where(n == 0, 0, (drawn - n * last) / (last * (1 - last)))
        return slope, where((last == 0) | (last == 1), n, 0)
    if op == "von_mises":
        return np.cos(drawn) - call("i1e", last) / call("i0e", last), 0
    return drawn - (_stirling_slope(last) + np.log(last) - 0.5 / last), where(last == 0, 1, 0)
