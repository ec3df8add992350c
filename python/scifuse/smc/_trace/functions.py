"""NumPy's functions on traced arrays, other than ufuncs."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from scifuse.smc._trace import indexing
from scifuse.smc._trace.graph import Kind, TraceError
from scifuse.smc._trace.loops import fold
from scifuse.smc._trace.ufuncs import as_kind, number, truth, where
from scifuse.smc._trace.values import (
    FUNCTIONS,
    SHORT,
    UFUNCS,
    Array,
    Index,
    Value,
    computed,
    elementwise,
    make,
    scalar,
    traced,
)


def _combine(
    rule: Callable[..., Any], count: int, term: Callable[[Any], Any], results: int = 1
) -> Any:
    """One of so many `results`, which are written out only if they are short together."""
    if count > SHORT or (count > 4 and count * results > 8 * SHORT):
        return fold(rule, term(0), count - 1, lambda k: term(k + 1))
    return functools.reduce(rule, map(term, range(count)))


def reduce(ufunc: Any, a: Any, axis: Any = 0, keepdims: bool = False, dtype: Any = None) -> Any:
    array = traced(a)
    if dtype is not None:
        raise TraceError("a traced sum takes no dtype")
    if ufunc in (np.add, np.multiply):
        array = elementwise(number, array)
    elif ufunc in (np.logical_and, np.logical_or):
        array = elementwise(truth, array)
    if not isinstance(array, Array):
        return array
    if axis is None or isinstance(axis, tuple):
        axes = range(array.ndim)
        for k in sorted(axes if axis is None else [axes[k] for k in axis], reverse=True):
            array = reduce(ufunc, array, k, keepdims)
        return array
    own, whole = range(array.ndim)[axis], array

    def element(index: Index) -> Any:
        if whole.shape[own] == 0:
            return scalar(ufunc.reduce([]))
        before, after = index[:own], index[own + keepdims :]
        return _combine(ufunc, whole.shape[own], lambda k: whole.at(*before, k, *after))

    return computed((*array.shape[:own], *[1] * keepdims, *array.shape[own + 1 :]), element)


def _reduction(ufunc: Any) -> Callable[..., Any]:
    return lambda a, axis=None, keepdims=False: reduce(ufunc, a, axis, keepdims)


def _mean(a: Any, axis: Any = None, keepdims: bool = False) -> Any:
    total = reduce(np.add, a, axis, keepdims)
    return total / (traced(a).size // total.size)


def _norm(x: Any, ord: Any = None, axis: Any = None) -> Any:
    if ord is not None and (
        ord not in (1, 2, np.inf) or (x.ndim > 1 and not isinstance(axis, int))
    ):
        raise TraceError(f"ord is {ord!r}; expected 1, 2 or np.inf, for a vector")
    if ord in (None, 2):
        return np.sqrt(reduce(np.add, x * x, axis))
    return reduce(np.add if ord == 1 else np.maximum, abs(x), axis)


def _diff(a: Any, *, axis: int = -1) -> Any:
    before = (slice(None),) * range(a.ndim)[axis]
    return elementwise(
        lambda p, q: p != q if p.kind == q.kind == Kind.TRUTH else p - q,
        a[(*before, slice(1, None))],
        a[(*before, slice(-1))],
    )


def _matmul(a: Any, b: Any) -> Any:
    left, right = traced(a), traced(b)
    if not (isinstance(left, Array) and isinstance(right, Array)):
        raise TraceError("@ takes vectors and matrices; multiply single values with *")
    if max(left.ndim, right.ndim) > 2 or left.shape[-1] != right.shape[0]:
        raise ValueError(f"arrays of shapes {left.shape} and {right.shape} have no product")
    rows = left.ndim - 1

    def element(index: Index) -> Any:
        return _combine(
            np.add,
            len(right),
            lambda k: left.at(*index[:rows], k) * right.at(k, *index[rows:]),
            left.size * right.size // len(right) ** 2,
        )

    return computed(left.shape[:-1] + right.shape[1:], element)


def _rearranged(function: Any, several: bool = False) -> Callable[..., Any]:
    """NumPy does it, to the elements as objects."""

    def objects(given: Any) -> Any:
        return np.asarray(traced(given), object)

    def run(a: Any, *args: Any, **options: Any) -> Any:
        return traced(
            function([objects(x) for x in a] if several else objects(a), *args, **options)
        )

    return run


def _transpose(a: Any) -> Any:
    array = traced(a)
    if not isinstance(array, Array) or array.ndim == 1:
        return array
    return Array(array.shape[::-1], lambda index: array.at(*index[::-1]))


def _astype(a: Any, dtype: Any) -> Any:
    def whole(value: Value) -> Value:
        return (
            make("truncated", Kind.COUNT, np.trunc(value))
            if value.kind == Kind.REAL
            else number(value)
        )

    rules = {"b": truth, "i": whole, "u": whole, "f": lambda value: as_kind(value, Kind.REAL)}
    if np.dtype(dtype).kind not in rules:
        raise TraceError(f"a traced value cannot become {np.dtype(dtype)}")
    return elementwise(rules[np.dtype(dtype).kind], a)


def _clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = a_min if min is None else min, a_max if max is None else max
    raised = traced(a) if low is None else np.maximum(traced(a), low)
    return raised if high is None else np.minimum(raised, high)


def _round(a: Any, decimals: int = 0) -> Any:
    unit = 10.0 ** abs(decimals)
    if decimals == 0:
        return np.rint(a)
    return np.rint(a * unit) / unit if decimals > 0 else np.rint(a / unit) * unit


def _select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        default = elementwise(where, condition, choice, default)
    return default


def _full_like(a: Any, fill_value: Any, dtype: Any = None) -> Any:
    value = scalar(fill_value) if dtype is None else _astype(fill_value, dtype)
    return computed(a.shape, lambda _: value)


FUNCTIONS.update(
    {
        "reduce": reduce,
        "getitem": indexing.getitem,
        "interp": indexing.interp,
        "searchsorted": indexing.searchsorted,
        "where": functools.partial(elementwise, UFUNCS["where"]),
        "select": _select,
        "clip": _clip,
        "round": _round,
        "around": _round,
        "astype": _astype,
        "sum": _reduction(np.add),
        "prod": _reduction(np.multiply),
        "max": _reduction(np.maximum),
        "min": _reduction(np.minimum),
        "any": _reduction(np.logical_or),
        "all": _reduction(np.logical_and),
        "mean": _mean,
        "norm": _norm,
        "diff": _diff,
        "matmul": _matmul,
        "dot": lambda a, b: _matmul(a, b) if np.ndim(a) and np.ndim(b) else np.multiply(a, b),
        "outer": lambda a, b: np.ravel(traced(a))[:, None] * np.ravel(traced(b)),
        "transpose": _transpose,
        "copy": lambda a: a,
        "shape": lambda a: a.shape,
        "ndim": lambda a: a.ndim,
        "size": lambda a: a.size,
        "zeros_like": lambda a, dtype=None: _full_like(a, 0, dtype),
        "ones_like": lambda a, dtype=None: _full_like(a, 1, dtype),
        "full_like": _full_like,
    }
)
for _name in ("stack", "concatenate", "hstack", "vstack"):
    FUNCTIONS[_name] = _rearranged(getattr(np, _name), several=True)
for _name in ("ravel", "reshape", "diag", "cumsum", "roll", "flip"):
    FUNCTIONS[_name] = _rearranged(getattr(np, _name))
