"""Reading arrays at indices that may be traced: brackets, look-ups and interpolation."""

import operator
from typing import Any

import numpy as np

from scifuse import _core
from scifuse.smc._trace.graph import Kind, TraceError, active, reachable, seamless
from scifuse.smc._trace.loops import loop
from scifuse.smc._trace.ufuncs import as_kind, number, unless_invalid, where
from scifuse.smc._trace.values import Array, Index, Table, Value, elementwise, scalar, traced

_LOOKUP = "write smc.lookup(table, index, outside=...), which says what lies outside the table"


def _check_size(array: Array) -> None:
    if not 0 < min(array.shape) <= max(array.shape) <= _core.MAX_ENTRIES:
        raise TraceError(
            f"a table has shape {array.shape}; expected 1 to {_core.MAX_ENTRIES} along each axis"
        )


def _position(array: Array, axis: int, part: Any) -> int | Value:
    size = array.shape[axis]
    if isinstance(part, Value) and part.known is None:
        _check_size(array)
        sources = reachable(part.node)
        if part.kind == Kind.REAL or any(n.op == "truncated" and n.varying for n in sources):
            raise TraceError(f"this index comes from a real number; {_LOOKUP}")
        count = Value(part.node.detail.count).known if part.node.op == "index" else None
        if count is not None and count > size:
            raise IndexError(
                f"smc.loop's index runs to {count - 1:g}, along an axis of size {size}"
            )
        if part.node.op == "index":
            return part
        own = where(part < 0, part + array.extent(axis), part)
        return unless_invalid((own >= 0) & (own < array.extent(axis)), own)
    index = int(part.known) if isinstance(part, Value) else operator.index(part)  # type: ignore[arg-type]
    if not -size <= index < size:
        raise IndexError(f"index {index} is out of bounds for an axis of size {size}")
    if index >= 0:
        return index
    return array.extent(axis) + index if isinstance(array, Table) else size + index


def getitem(array: Array, key: Any) -> Any:
    parts = list(key) if isinstance(key, tuple) else [key]
    if not any(part is ... for part in parts):
        parts.append(...)
    missing = array.ndim - sum(part is not None and part is not ... for part in parts)
    if missing < 0:
        raise IndexError(f"too many indices for an array of shape {array.shape}")
    dots = next(k for k, part in enumerate(parts) if part is ...)
    parts[dots : dots + 1] = [slice(None)] * missing

    shape: list[int] = []
    sources: list[Any] = []  # for each of the array's axes: an index, or (own axis, its indices)
    for part in parts:
        if part is None:
            shape.append(1)
        elif isinstance(part, slice):
            chosen = range(array.shape[len(sources)])[part]
            sources.append((len(shape), chosen))
            shape.append(len(chosen))
        elif isinstance(part, list | np.ndarray | Array):
            raise TraceError("an index is an array; pick the elements one by one, or use np.where")
        else:
            sources.append(_position(array, len(sources), part))

    def read(index: Index) -> Value:
        return array.at(
            *[s[1].start + s[1].step * index[s[0]] if isinstance(s, tuple) else s for s in sources]
        )

    def element(index: Index) -> Value:
        value = read(index)
        for axis, source in enumerate(sources):
            # Only a table notices for itself that an index is out of range.
            if isinstance(source, Value) and not isinstance(array, Table):
                value = unless_invalid(source < array.shape[axis], value)
        return value

    if not shape:
        return element(())
    whole = all(part == slice(None) for part in parts if isinstance(part, slice))
    if isinstance(array, Table) and whole and not any(part is None for part in parts):
        fixed = (None if isinstance(source, tuple) else source for source in sources)
        i, j = (next(fixed) if part is None else part for part in array.place)
        return Table(array.array, tuple(shape), (i, j), array.kind)
    return Array(tuple(shape), element)


def lookup(table: Any, *index: Any, outside: Any) -> Any:
    array = traced(table)
    if array.ndim == 2 and len(index) == 1 and not traced(index[0]).shape:
        index = (index[0], np.arange(array.shape[1]))
    if not isinstance(array, Array) or array.ndim != len(index):
        raise TraceError(f"a table of shape {array.shape} is given {len(index)} indices")
    _check_size(array)
    extents = [array.extent(axis) for axis in range(array.ndim)]

    def read(outside: Value, *parts: Any) -> Value:
        if isinstance(array, Table):
            return as_kind(
                array.entry(tuple(map(number, parts)), outside), max(array.kind, outside.kind)
            )
        inside, given = scalar(True), scalar(True)
        for part, extent in zip(parts, extents, strict=True):
            inside, given = inside & (part >= 0) & (part < extent), given & ~np.isnan(part)
        return where(
            inside, array.at(*[number(np.floor(p)) for p in parts]), unless_invalid(given, outside)
        )

    if not isinstance(outside, str):
        return elementwise(lambda beyond, *parts: read(number(beyond), *parts), outside, *index)
    if outside not in ("nearest", "wrap"):
        raise ValueError(f"outside is {outside!r}; expected a number, 'nearest' or 'wrap'")
    moved = [
        np.clip(traced(part), 0, extent - 1)
        if outside == "nearest"
        else np.floor(traced(part)) % extent
        for part, extent in zip(index, extents, strict=True)
    ]
    return elementwise(read, unless_invalid(False, 0), *moved)


def _vector(name: str, given: Any) -> Array:
    array = traced(given)
    if not isinstance(array, Array) or array.ndim != 1:
        raise TraceError(f"{name} has shape {array.shape}; expected a vector")
    _check_size(array)
    return array


def _search(rising: Array, x: Value, side: str) -> Any:
    def halve(_: Any, carry: tuple[Any, Any]) -> tuple[Any, Any]:
        count, step = carry
        entry = rising.at(count + step - 1)
        passed = (entry <= x if side == "right" else entry < x) & (count + step <= rising.extent(0))
        return where(passed, count + step, count), step / 2

    searches, key = active().searches, (id(rising), x.node, side, active().notes_jumps)
    if key not in searches:
        turns = np.floor(np.log2(rising.extent(0) + 0.5)) + 1
        count, _ = loop(turns, halve, (0.0, np.rint(np.exp2(turns - 1))))
        searches[key] = rising, as_kind(unless_invalid(~np.isnan(x), count), Kind.COUNT)
    return searches[key][1]


def searchsorted(a: Any, v: Any, side: str = "left") -> Any:
    if side not in ("left", "right"):
        raise ValueError(f"side is {side!r}; expected 'left' or 'right'")
    rising = _vector("np.searchsorted's table", a)
    return elementwise(lambda x: _search(rising, x, side), v)


def interp(x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None) -> Any:
    grid, values = _vector("np.interp's xp", xp), _vector("np.interp's fp", fp)
    if len(grid) != len(values):
        raise ValueError(f"np.interp's xp has {len(grid)} entries, but its fp has {len(values)}")
    last = grid.extent(0) - 1

    def at(x: Any) -> Any:
        with seamless():
            k = np.clip(_search(grid, x, "right") - 1, 0, last)
            start, low = grid.at(k), values.at(k)
            between = low + (x - start) / (grid.at(k + 1) - start) * (values.at(k + 1) - low)
            on_grid = (x == start) & np.isnan(between)
            value = where((x < start) | (k == last) | on_grid, low, between)
        if left is not None:
            value = where(x < grid.at(0), left, value)
        return value if right is None else where(x > grid.at(last), right, value)

    return elementwise(at, x)
