"""NumPy's and SciPy's ufuncs on single values, in terms of the operations that C++ provides."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from scifuse.smc._trace.graph import Kind, TraceError, seamless
from scifuse.smc._trace.values import UFUNCS, Value, constant, make, scalar

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "<": operator.lt,
    "<=": operator.le,
    "==": operator.eq,
    "!=": operator.ne,
}
# Those of smc/elementary.h and smc/special.h, under NumPy's or SciPy's name.
_IN_CPP = {
    name: name
    for name in (
        *"cbrt copysign cos cosh erf erfc exp exp2 expm1 fabs log log10 log1p log2".split(),
        *"sin sinh sqrt tan tanh log_ndtr ndtri i0e".split(),
    )
}
_IN_CPP |= {f"arc{name}": f"a{name}" for name in "sin cos tan tan2 sinh cosh tanh".split()}


def number(given: Any) -> Value:
    value = scalar(given)
    return where(value, 1, 0) if value.kind == Kind.TRUTH else value


def truth(given: Any) -> Value:
    value = scalar(given)
    return value if value.kind == Kind.TRUTH else _compare("!=", value, 0)


def call(function: str, *args: Any, kind: Kind = Kind.REAL) -> Value:
    return make("call", kind, *map(number, args), detail=function)


def as_kind(value: Any, kind: Kind) -> Value:
    """The same number, as a kind other than a truth value."""
    value = number(value)
    if value.known is not None:
        return constant(value.known, kind)
    return value if value.kind == kind else make("same", kind, value)


def where(condition: Any, yes: Any, no: Any) -> Value:
    condition, yes, no = truth(condition), scalar(yes), scalar(no)
    kind = max(yes.kind, no.kind)
    if kind == Kind.TRUTH:
        return _logic("||", _logic("&&", condition, yes), _logic("&&", _not(condition), no))
    if condition.known is not None:
        return as_kind(yes if condition.known else no, kind)
    return make("call", kind, condition, number(yes), number(no), detail="where")


def seldom(condition: Value) -> Value:
    """If all particles share it, what `where` takes for it is then computed only when it holds."""
    condition.node.graph.seldom.add(condition.node)
    return condition


def unless_invalid(valid: Any, value: Any) -> Value:
    """NaN where not `valid`, and of the same kind."""
    value = number(value)
    return where(valid, value, constant(math.nan, value.kind))


def _arithmetic(op: str, a: Any, b: Any) -> Value:
    a, b = scalar(a), scalar(b)
    if a.kind == b.kind == Kind.TRUTH and op == "*":
        return _logic("&&", a, b)
    a, b = number(a), number(b)
    kind, neutral = max(a.kind, b.kind, Kind.COUNT), int(op == "*")
    if a.known is not None and b.known is not None:
        return constant(_ARITHMETIC[op](a.known, b.known), kind)
    if b.known == neutral or (a.known == neutral and op != "-"):
        return as_kind(a if b.known == neutral else b, kind)
    return make("infix", kind, a, b, detail=op)


def _divide(a: Value, b: Value) -> Value:
    a, b = number(a), number(b)
    if b.known and (a.known is not None):
        return constant(a.known / b.known, Kind.REAL)
    if b.known and abs(math.frexp(b.known)[0]) == 0.5 and 1e-30 < abs(b.known) < 1e30:
        return _arithmetic("*", a, 1 / b.known)  # which is exact
    return make("infix", Kind.REAL, a, b, detail="/")


def _compare(op: str, a: Any, b: Any) -> Value:
    a, b = number(a), number(b)
    if a.known is not None and b.known is not None:
        return scalar(_ARITHMETIC[op](a.known, b.known))
    return make("infix", Kind.TRUTH, a, b, detail=op)


def _logic(op: str, a: Any, b: Any) -> Value:
    a, b = truth(a), truth(b)
    pairs: tuple[tuple[Value, Value], ...] = ((a, b), (b, a))
    for first, second in pairs:
        if first.known is not None and op != "!=":
            return first if first.known == (op == "||") else second
    return a if a.node is b.node and op != "!=" else make("infix", Kind.TRUTH, a, b, detail=op)


def _not(a: Any) -> Value:
    a = truth(a)
    return make("prefix", Kind.TRUTH, a, detail="!") if a.known is None else scalar(not a.known)


def _on_truths(rule: Callable[..., Value], *args: Value) -> Value:
    if any(arg.kind != Kind.TRUTH for arg in args):
        raise TraceError("&, |, ^ and ~ take comparisons, each in its own brackets: (a < b) & c")
    return rule(*args)


def _negative(a: Value) -> Value:
    a = number(a)
    if a.known is not None:
        return constant(-a.known, a.kind)
    if a.node.detail == "*" and (factor := Value(a.node.args[1])).known is not None:
        return _arithmetic("*", Value(a.node.args[0]), -factor)
    return make("prefix", a.kind, a, detail="-")


def _rounding(function: str, a: Value) -> Any:
    if a.kind != Kind.REAL:
        return a
    return call(function, a) if a.known is None else scalar(getattr(np, function)(a.known))


def _divmod(a: Any, b: Any) -> tuple[Value, Value]:
    a, b = number(a), number(b)
    quotient = np.floor(a / b)
    rest = call("fma", -quotient, b, a)
    if b.known is None or math.isinf(b.known):
        rest = where(quotient == 0, a, rest)

    over = rest * np.sign(b) < 0  # the quotient was rounded up to a whole number
    kind = max(a.kind, b.kind, Kind.COUNT)
    return as_kind(quotient - over, kind), as_kind(where(over, rest + b, rest), kind)


def _power(a: Any, b: Any) -> Any:
    a, b = number(a), number(b)
    kind = max(a.kind, b.kind, Kind.COUNT)
    if b.known == 0.5:
        return np.sqrt(a)
    if b.known is None or not (b.known.is_integer() and abs(b.known) <= 64):
        value = call("pow", a, b)
        return value if kind == Kind.REAL else where(b < 0, value, np.rint(value))
    if b.known < 0:
        return 1 / _power(a, -b.known)
    result = constant(1, kind)
    for bit in f"{int(b.known):b}":
        result = result * result * (a if bit == "1" else 1)
    return result


def _logaddexp(a: Any, b: Any) -> Any:
    tie = 0.5 * a + 0.5 * b + math.log(2)  # of both, for the derivative
    return where(a == b, tie, np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))))


def _hypot(a: Any, b: Any) -> Any:
    large, small = np.maximum(abs(a), abs(b)), np.minimum(abs(b), abs(a))
    value = where(large == 0, 0, large * np.sqrt(1 + (small / large) ** 2))
    return where(np.isinf(a) | np.isinf(b), math.inf, value)


def _gammaln(a: Any) -> Any:
    x = abs(a)
    value = (x - 0.5) * np.log(x) - x + (call("stirling_error", x) + 0.5 * math.log(2 * math.pi))
    reflected = np.log(math.pi / abs(x * np.sin(math.pi * (x - np.rint(x))))) - value
    return where(np.isinf(a), a, where(a == 0, math.inf, where(a < 0, reflected, value)))


def _gamma(a: Any) -> Any:
    size = np.exp(_gammaln(a))
    if a.kind != Kind.REAL:
        size = np.rint(size)
    return where(
        a < 0, unless_invalid(a > np.floor(a), where(np.floor(a) % 2 == 1, -size, size)), size
    )


def _betaln(a: Any, b: Any) -> Any:
    """For positive arguments, without the cancellation of three gammaln."""
    errors = call("stirling_error", a) + call("stirling_error", b) - call("stirling_error", a + b)
    logs = (a - 0.5) * np.log1p(b / a) + (b - 0.5) * np.log1p(a / b)
    return errors - logs + 0.5 * np.log(2 * math.pi / (a + b))


def _times_log(x: Any, y: Any, log: Any) -> Any:
    return where((x == 0) & ~np.isnan(y) & ~np.isfinite(log(y)), 0, x * log(y))


_RULES: dict[str, Callable[..., Any]] = {
    "add": functools.partial(_arithmetic, "+"),
    "subtract": functools.partial(_arithmetic, "-"),
    "multiply": functools.partial(_arithmetic, "*"),
    "divide": _divide,
    "floor_divide": lambda a, b: _divmod(a, b)[0],
    "remainder": lambda a, b: _divmod(a, b)[1],
    "fmod": lambda a, b: np.sign(a) * _divmod(abs(a), abs(b))[1],
    "power": _power,
    "float_power": lambda a, b: _power(as_kind(a, Kind.REAL), b),
    "square": lambda a: a * a,
    "reciprocal": lambda a: 1 / a,
    "negative": _negative,
    "positive": lambda a: a,
    "absolute": lambda a: a if a.kind == Kind.TRUTH else call("fabs", a, kind=a.kind),
    "sign": lambda a: where(a > 0, 1, where(a < 0, -1, a)),
    "heaviside": lambda a, b: where(a > 0, 1.0, where(a < 0, 0, where(a == 0, b, a))),
    "floor": functools.partial(_rounding, "floor"),
    "rint": functools.partial(_rounding, "rint"),
    "ceil": lambda a: -np.floor(-a),
    "trunc": lambda a: a if a.kind != Kind.REAL else np.copysign(np.floor(abs(a)), a),
    "less": functools.partial(_compare, "<"),
    "less_equal": functools.partial(_compare, "<="),
    "greater": lambda a, b: _compare("<", b, a),
    "greater_equal": lambda a, b: _compare("<=", b, a),
    "equal": functools.partial(_compare, "=="),
    "not_equal": functools.partial(_compare, "!="),
    "isnan": lambda a: a != a,
    "isinf": lambda a: abs(a) == math.inf,
    "isfinite": lambda a: abs(a) < math.inf,
    "logical_and": functools.partial(_logic, "&&"),
    "logical_or": functools.partial(_logic, "||"),
    "logical_xor": functools.partial(_logic, "!="),
    "logical_not": _not,
    "where": where,
    "maximum": lambda a, b: where((a > b) | np.isnan(a), a, b),
    "minimum": lambda a, b: where((a < b) | np.isnan(a), a, b),
    "fmax": lambda a, b: where((a > b) | np.isnan(b), a, b),
    "fmin": lambda a, b: where((a < b) | np.isnan(b), a, b),
    "hypot": _hypot,
    "logaddexp": _logaddexp,
    "deg2rad": lambda a: a * (math.pi / 180),
    "rad2deg": lambda a: a * (180 / math.pi),
    "expit": lambda a: 1 / (1 + np.exp(-a)),
    "log_expit": lambda a: -_logaddexp(scalar(0.0), -a),
    "logit": lambda p: where(abs(p - 0.5) < 0.2, 2 * np.arctanh(2 * p - 1), np.log(p / (1 - p))),
    "ndtr": lambda a: 0.5 * call("erfc", a * -math.sqrt(0.5)),
    "i0": lambda a: call("i0e", abs(a)) * np.exp(abs(a)),
    "xlogy": lambda x, y: _times_log(x, y, np.log),
    "xlog1py": lambda x, y: _times_log(x, y, np.log1p),
    "betaln": _betaln,
    "gammaln": _gammaln,
    "gamma": _gamma,
}
for _name in (
    *"maximum minimum fmax fmin hypot power float_power logaddexp log_expit logit".split(),
    *"xlogy xlog1py betaln gammaln gamma".split(),
):
    _RULES[_name] = seamless()(_RULES[_name])
UFUNCS.update(_RULES, radians=_RULES["deg2rad"], degrees=_RULES["rad2deg"])
UFUNCS.update({name: functools.partial(call, own) for name, own in _IN_CPP.items()})
# xsimd's gives numbers far below 1.
UFUNCS["arccosh"] = seamless()(lambda a: unless_invalid(a >= 1, call("acosh", a)))
for _bitwise, _logical in (("and", "and"), ("or", "or"), ("xor", "xor"), (None, "not")):
    _name = f"bitwise_{_bitwise}" if _bitwise else "invert"
    UFUNCS[_name] = functools.partial(_on_truths, _RULES[f"logical_{_logical}"])
