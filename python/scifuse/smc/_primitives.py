"""What a model's methods use where NumPy has nothing."""

import operator
from collections.abc import Callable
from typing import Any

from scifuse.smc._trace import indexing, loops
from scifuse.smc._trace.graph import ACTIVE
from scifuse.smc._trace.parameters import wrap

__all__ = ["lookup", "loop", "wrap"]


def loop(count: Any, body: Callable[[Any, Any], Any], carry: Any) -> Any:
    """Does `carry = body(i, carry)` for i from 0 to `count - 1`, and returns the last.

    The body is compiled once, and draws fresh noise at each turn. `carry` is a number, a vector or
    a (named) tuple. `count` may depend on parameters, inputs and time, but not on the particle; if
    it is not a whole number from 0 to 2^24, the result is NaN.
    """
    if ACTIVE.get() is not None:
        return loops.loop(count, body, carry)
    for i in range(operator.index(count)):
        carry = body(i, carry)
    return carry


def lookup(table: Any, *index: Any, outside: Any) -> Any:
    """Within a model: the entry of a vector or a matrix at `floor(index)`, or a matrix's row.

    `outside` says what lies past the table's ends: a number, "nearest" or "wrap". An index that is
    NaN gives NaN.
    """
    return indexing.lookup(table, *index, outside=outside)
