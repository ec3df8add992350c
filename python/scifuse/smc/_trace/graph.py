"""What a model computes, as scalar operations."""

import contextlib
import contextvars
import dataclasses
import enum
import itertools
import linecache
import traceback
from collections.abc import Iterator
from typing import Any

# The operations that draw. Those that may reject are in smc/samplers.h, under these names.
COUNT_DRAWS = ("poisson", "binomial")
REJECTING = (*COUNT_DRAWS, "gamma", "log_of_gamma", "von_mises")
DRAWS = (*REJECTING, "normal", "uniform")
# The operations whose results may jump, by name.
_JUMPING = frozenset(
    ("<", "<=", "==", "!=", "floor", "rint", "copysign", "entry", "/", "atan", "tanh")
)


class TraceError(TypeError):
    """A model does something that cannot be compiled."""


class Kind(enum.IntEnum):
    """Each holds those before it. All but truth values are kept as floating numbers."""

    TRUTH = 0
    CHOICE = 1  # a small whole number
    COUNT = 2
    REAL = 3


@dataclasses.dataclass(eq=False)
class Loop:
    depth: int
    count: "Node"
    first: list["Node"]  # each carried value, before the loop
    carried: list["Node"] = dataclasses.field(default_factory=list)  # at the start of a turn
    updated: list["Node"] = dataclasses.field(default_factory=list)  # at its end


@dataclasses.dataclass(eq=False, slots=True)
class Node:
    graph: "Graph"
    order: int  # later than its arguments
    op: str
    args: tuple["Node", ...]
    detail: Any
    kind: Kind
    varying: bool = False  # from particle to particle
    timed: bool = False  # it depends on the step
    loops: frozenset[Loop] = frozenset()  # in which it changes
    carries: frozenset[Loop] = frozenset()  # those where the turn's index does not determine it

    @property
    def name(self) -> str:
        """Of its operator, its function or its op."""
        return str(self.detail) if self.op in ("infix", "prefix", "call") else self.op

    def innermost(self) -> Loop | None:
        return max(self.loops, key=lambda loop: loop.depth, default=None)

    def sources(self) -> tuple["Node", ...]:
        if self.op == "carry":
            loop, k = self.detail
            return loop.first[k], *loop.updated[k : k + 1]
        if self.op == "result":
            return self.detail[0].count, self.detail[0].carried[self.detail[1]]
        return self.args


class Graph:
    """Equal operations share a node."""

    def __init__(self, arrays: int, for_gradient: bool = False) -> None:
        self.for_gradient = self.notes_jumps = for_gradient
        self.jumps: dict[Node, str] = {}  # with their places in the user's code
        self.choices: dict[Node, list[Node]] = {}  # drawn indices, with their weights
        self.seldom: set[Node] = set()  # conditions that hardly ever hold
        self.open_loops: list[Loop] = []
        self.arrays = arrays  # those of CustomParams, before the constants
        self.constants: list[Any] = []  # arrays that the model's code holds
        self.observed: set[int] = set()  # the arrays in which NaN means that something is missing
        self.searches: dict[Any, Any] = {}  # loops are never equal, so equal searches meet here
        self._nodes: dict[Any, Node] = {}
        self._order = itertools.count()

    def add(self, op: str, kind: Kind, *args: Node, detail: Any = None, **own: Any) -> Node:
        """`own` sets fields of the node that do not follow from its arguments."""
        self.check(*args)
        key = (op, kind, args, detail, own.get("varying"))
        if key not in self._nodes:
            node = self._nodes[key] = Node(self, next(self._order), op, args, detail, kind)
            for arg in args:
                node.varying |= arg.varying
                node.timed |= arg.timed
                if arg.loops:
                    node.loops |= arg.loops
                    node.carries |= arg.carries
            for name, value in own.items():
                setattr(node, name, value)
        if self.notes_jumps and self._nodes[key].name in _JUMPING:
            self.note_jump(self._nodes[key])
        return self._nodes[key]

    def note_jump(self, node: Node) -> None:
        frames = (own for own in traceback.walk_stack(None) if not is_ours(own[0].f_globals))
        place = next((quoted(frame.f_code.co_filename, line) for frame, line in frames), "")
        self.jumps.setdefault(node, place)

    def draw(self, op: str, kind: Kind, *args: Node) -> Node:
        """One that is new, at every turn of every open loop."""
        loops = frozenset(self.open_loops)
        return self.add(op, kind, *args, detail=next(self._order), varying=True, loops=loops)

    def check(self, *nodes: Node) -> None:
        for node in nodes:
            if node.graph is not self:
                raise TraceError("a value was kept from an earlier call; keep it in the state")
            if node.loops and not node.loops.issubset(self.open_loops):
                raise TraceError(
                    "a value left smc.loop's body by another way than its carry; return it"
                )


def is_ours(module: dict[str, Any]) -> bool:
    package = module.get("__name__", "").partition(".")[0]
    return package in ("scifuse", "numpy", "scipy", "torch", "contextlib")


def quoted(file: str, line: int) -> str:
    return f'File "{file}", line {line}\n    {linecache.getline(file, line).strip()}'


def reachable(*roots: Node) -> set[Node]:
    found, pending = set(roots), list(roots)
    while pending:
        new = set(pending.pop().sources()) - found
        found |= new
        pending += new
    return found


ACTIVE: contextvars.ContextVar[Graph | None] = contextvars.ContextVar("graph", default=None)


def active() -> Graph:
    graph = ACTIVE.get()
    if graph is None:
        raise TraceError("a traced value can be used only while its model's method runs")
    return graph


@contextlib.contextmanager
def seamless(is_so: bool = True) -> Iterator[None]:
    """For code whose result is continuous, though it compares or rounds."""
    graph = ACTIVE.get() or Graph(0)
    before, graph.notes_jumps = graph.notes_jumps, graph.for_gradient and not is_so
    try:
        yield
    finally:
        graph.notes_jumps = before
