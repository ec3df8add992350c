"""Keeps traces from call to call, for as long as they are known to be right."""

import dataclasses
import functools
from typing import Any

from scifuse import _core
from scifuse.smc._trace.codegen import Code
from scifuse.smc._trace.compiler import Compiler
from scifuse.smc._trace.graph import TraceError
from scifuse.smc._trace.guards import Guards
from scifuse.smc._trace.methods import trace
from scifuse.smc._trace.request import Request, Trace


@dataclasses.dataclass(frozen=True)
class Compiled:
    trace: Trace
    program: _core.Program
    guards: Guards
    constants: dict[Any, Any]  # the trace's, as the core takes them, by device


@functools.cache
def _program(
    code: Code, real: str, size: int, arrays: tuple[tuple[str, int], ...]
) -> _core.Program:
    """Loaded code is never unloaded, so each is kept."""
    names, ranks = zip(*arrays, strict=True)
    compiler = Compiler(code.source)
    return _core.Program(
        compiler, real, size, code.scratch_size, code.operations, code.heavy, names, ranks
    )


@functools.lru_cache(maxsize=256)
def _latest(request: Request, settings: tuple[int | str, ...]) -> list[Compiled]:
    return []


def compiled(request: Request) -> Compiled:
    # A setting need not be hashable. Its id stays its own, since the guards hold on to it.
    settings = tuple(
        [value if isinstance(value, int | str) else id(value) for _, value in request.settings]
    )
    kept = _latest(request._replace(settings=()), settings)
    before = kept[0] if kept else None
    if before and before.guards.hold():
        return before
    guards = Guards((request.cls, request.expect, *(value for _, value in request.settings)))
    randomness = guards.randomness()
    found = trace(request)
    draws = guards.randomness() != randomness
    if before and not draws and found.equals(before.trace):
        kept[:] = [dataclasses.replace(before, guards=guards)]
        return kept[0]
    if draws or not found.equals(trace(request)):
        raise TraceError(
            f"two traces of {request.cls.__name__} can differ, as its code reads something that "
            "changes, such as np.random or a counter. Draw from rng, and keep what changes in the "
            "state, the parameters or the inputs"
        )
    arrays = (
        ("y_prev", 2 if "y_prev" in found.uses else 0),
        *((field.name, len(field.shape)) for field in request.fields),
        *([("step_sizes", 1)] if request.walkers else []),
        *(("a table", constant.ndim) for constant in found.constants),
    )
    now = Compiled(found, _program(found.code, found.real, found.columns.total, arrays), guards, {})
    kept[:] = [now]
    return now
