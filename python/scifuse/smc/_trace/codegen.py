"""Writes a graph as the Program of smc/traced.h. Only numbers and our own names enter the code."""

import dataclasses
import math
from collections.abc import Callable, Sequence

from scifuse.smc._trace.graph import DRAWS, REJECTING, Kind, Loop, Node, TraceError, reachable

# How many numbers of a loop's turns may be prepared ahead. They take a GPU's shared memory twice.
_TABULATED = 2048
# And how many turns, if their number is not known. Later ones compute theirs as they go.
_FIRST_TURNS = 32
# Above this many operations a particle's step is worth spreading over more of a GPU's threads.
_HEAVY = 600
# Longer code would take too long to compile for several particles at once.
_LONG = 150
# Shorter code has the registers for twice as many.
_SHORT = 70
# With no more operations than this, or lines, it can be written out for sixteen.
_LIGHT = 120
# With fewer products of derivatives, a second attempt's branch costs more than their care.
_MANY_PRODUCTS = 12
# Longer code would take minutes to compile.
_MOST_LINES = 20_000
_TEMPLATES = {"product": "product<kCareful>"}
_CHEAP = ("where", "fma", "fabs", "floor", "rint", "product", "reciprocal")
_METHODS = ("initial", "transition", "proposal", "report", "log_likelihood")


@dataclasses.dataclass
class Method:
    """What one function of the Program does to a particle."""

    writes: dict[int, Node] = dataclasses.field(default_factory=dict)  # by component
    log_weight: Node | None = None
    # It draws nothing, and a NaN among its derivatives makes its log-weight NaN. So it can try
    # their products without care, and run again if that shows.
    retries: bool = False

    def roots(self) -> list[Node]:
        return [*self.writes.values(), *([self.log_weight] if self.log_weight else [])]


@dataclasses.dataclass(frozen=True)
class Code:
    source: str
    scratch_size: int
    operations: float
    heavy: bool


def _known_count(loop: Loop) -> int | None:
    return int(float.fromhex(loop.count.detail)) if loop.count.op == "constant" else None


def _turns_ahead(loop: Loop) -> int:
    known = _known_count(loop)
    return _FIRST_TURNS if known is None else known


def _is_timed(node: Node) -> bool:
    return node.timed or any(loop.count.timed for loop in node.loops)


def _literal(node: Node) -> str:
    number = float.fromhex(node.detail)
    if node.kind == Kind.TRUTH:
        return "true" if number else "false"
    if math.isfinite(number):
        return f"({node.detail})"
    return "fn::nan<double>()" if math.isnan(number) else f"({'-' * (number < 0)}fn::inf<double>())"


def _is_exact_product(node: Node) -> bool:
    """Whether a factor is a power of two. Within range, fusing it into a sum changes no bit."""
    factors = [float.fromhex(arg.detail) for arg in node.args if arg.op == "constant"]
    return node.varying and node.name == "*" and any(abs(math.frexp(x)[0]) == 0.5 for x in factors)


def _is_seldom_taken(node: Node) -> bool:
    test = node.args[0] if node.name == "where" else node
    return node.varying and not test.varying and test in node.graph.seldom


def _seldom_part(where: Node) -> list[Node]:
    """The arithmetic that was traced only for its first choice."""
    test, yes, no = where.args
    found, pending = set(), [yes]
    while pending:
        node = pending.pop()
        is_arithmetic = node.varying and node.op in ("infix", "prefix", "call")
        if is_arithmetic and node.order > max(test.order, no.order) and node not in found:
            found.add(node)
            pending += node.args
    return sorted(found, key=lambda node: node.order)


class _Shared:
    """Places in TracedShared for what the particles have in common."""

    def __init__(self) -> None:
        self.places: dict[tuple[Node, str], int] = {}
        self.sizes = {"wide": 0, "own": 0}
        self._room = _TABULATED

    def find(self, node: Node, for_particles: bool) -> tuple[str, int] | None:
        """Its array and its place there, unless it must be computed within its loop."""
        array, count, loop = "own" if for_particles else "wide", 1, node.innermost()
        if (node, array) not in self.places:
            if loop is not None:
                count = _turns_ahead(loop)
                simple = (
                    for_particles
                    and len(node.loops) == 1
                    and not (node.carries or loop.count.loops)
                )
                if not (simple and node.op != "index" and 0 < count <= self._room):
                    return None
                self._room -= count
            self.places[node, array] = self.sizes[array]
            self.sizes[array] += count
        return array, self.places[node, array]


class _Writer:
    """One function. With `shared` it is for particles; without, it prepares what they share."""

    def __init__(self, shared: _Shared | None) -> None:
        self.shared = shared
        self.lines: list[str] = []
        self.operations = 0.0
        self._needed: dict[Node, None] = {}
        self._tabulated: dict[tuple[Node, str], int] = {}
        self._names: dict[Node | Loop, str] = {}
        self._repeats = 1.0

    def need(self, node: Node, for_particles: bool) -> None:
        pending = [(node, for_particles)]
        while pending:
            node, for_particles = pending.pop()
            if node.op != "constant" and (place := self._place(node, for_particles)):
                self._tabulated[node, place[0]] = place[1]
                continue
            if node.op == "constant" or node in self._needed:
                continue
            self._needed[node] = None
            if _is_seldom_taken(node):
                part = _seldom_part(node)
                pending += [(x, True) for own in (node, *part) for x in own.args if x not in part]
                continue
            # An array's offset, a loop's count and a pick's index are never a particle's own.
            skipped = 1 if node.op in ("entry", "result", "pick") else 0
            pending += [
                (own, node.varying and k >= skipped) for k, own in enumerate(node.sources())
            ]

    def _place(self, node: Node, for_particles: bool) -> tuple[str, int] | None:
        if self.shared is None or node.varying or node.op == "local":
            return None
        return self.shared.find(node, for_particles)

    def name(self, named: Node | Loop) -> str:
        return self._names.setdefault(named, f"v{len(self._names)}")

    def use(self, node: Node, for_particles: bool) -> str:
        if node.varying:
            return f"{self.name(node)}[k]"
        if node.op == "constant":
            text = _literal(node)
        elif place := self._place(node, for_particles):
            loop = node.innermost()
            text = f"s.{place[0]}[{place[1]}{f' + {self.name(loop)}' if loop else ''}]"
            if loop and _known_count(loop) is None:
                text = f"t{place[1]}"
            if node.kind == Kind.TRUTH:
                return f"(V({text}) != V(0))" if for_particles else f"({text} != 0)"
        else:
            text = self.name(node)
        if not for_particles:
            return text
        return f"Mask({text})" if node.kind == Kind.TRUTH else f"V(Real({text}))"

    def _expression(self, node: Node) -> str:
        if node.op in ("entry", "scalar"):
            table = f"{{p.array[{node.detail}], int64_t({self.use(node.args[0], False)})}}"
            args = [table, *(self.use(arg, node.varying) for arg in node.args[1:])]
            return f"fn::{node.op}({', '.join(args)})"
        if node.op == "pick":
            i, local = self.use(node.args[0], False), node.args[1]
            entry = f"{self.name(local)}[int({i})]{'[k]' * node.varying}"
            nan = f"fn::nan<{'V' if node.varying else 'double'}>()"
            return f"{i} >= 0 && {i} < {len(local.args)} ? {entry} : {nan}"
        args = [self.use(arg, node.varying) for arg in node.args]
        if node.op == "infix" and node.detail in ("+", "-"):
            for k, term in enumerate(node.args):
                if _is_exact_product(term) and term.innermost() is node.innermost():
                    a, b = (self.use(factor, True) for factor in term.args)
                    signs = ("", "-" * (node.detail == "-"))
                    return f"fn::fma(V({signs[k]}{a}), {b}, V({signs[1 - k]}{args[1 - k]}))"
        forms: dict[str, Callable[[], str]] = {
            "infix": lambda: f"{args[0]} {node.detail} {args[1]}",
            "prefix": lambda: f"{node.detail}{args[0]}",
            "call": lambda: f"fn::{_TEMPLATES.get(node.detail, node.detail)}({', '.join(args)})",
            "same": lambda: args[0],
            "truncated": lambda: args[0],
            "state": lambda: f"c.x[{node.detail}][k]",
            "step": lambda: "double(now.step)",
            "time": lambda: "double(p.time_of(now.item) + now.step)",
            "index": lambda: f"double({self.name(node.detail)})",
            "offset": lambda: f"double(p.array[{node.detail}].strided.offset(batch, now.item))",
            "extent": lambda: f"double(p.array[{node.detail[0]}].size[{node.detail[1]}])",
        }
        if node.op in forms:
            return forms[node.op]()
        return f"fn::{node.op}({', '.join(['c.site(k)', *args])})"

    def _define(self, name: str, like: Node, text: str) -> None:
        is_truth = like.kind == Kind.TRUTH
        if like.varying:
            self.lines.append(
                f"{'Mask' if is_truth else 'V'} {name}[L]; SCIFUSE_EACH {name}[k] = {text};"
            )
        else:
            self.lines.append(f"{'bool' if is_truth else 'double'} {name} = {text};")

    def block(self, loop: Loop | None) -> None:
        nodes = sorted((n for n in self._needed if n.innermost() is loop), key=lambda n: n.order)
        normals = [node for node in nodes if node.op == "normal"]
        written: set[Loop] = set()
        for node in nodes:
            if node.op == "result":
                own, k = node.detail
                if own not in written:
                    written.add(own)
                    self._loop(own)
                self._names[node] = self.name(own.carried[k])
            elif node.op == "normal":
                self._normal(node, normals)
            elif node.op == "local":
                self._local(node)
            elif _is_seldom_taken(node):
                self._branch(node)
            elif node.varying and node.name == "/":
                self._divide(node)
            elif node.op != "carry":
                self._define(self.name(node), node, self._expression(node))
                if node.op in (*REJECTING, "uniform"):
                    self.lines.append("++c.group;")
            self.operations += self._repeats * _cost(node)

    def _branch(self, node: Node) -> None:
        name, (test, yes, no) = self.name(node), node.args
        self._define(name, node, self.use(no, True))
        self.lines.append(
            f"if (fn::any_of({self.use(test, True)})) [[unlikely]] {{ fn::keep_branch();"
        )
        for own in _seldom_part(node):
            self._define(self.name(own), own, self._expression(own))
        self.lines.append(f"SCIFUSE_EACH {name}[k] = {self.use(yes, True)}; }}")

    def _divide(self, node: Node) -> None:
        name = self.name(node)
        for own, arg in zip((name, f"{name}d"), node.args, strict=True):
            self._define(own, node, self.use(arg, True))
        self.lines[-2:] = [" ".join([*self.lines[-2:], f"fn::divide({name}, {name}d);"])]

    def _local(self, node: Node) -> None:
        name, count, lane = self.name(node), len(node.args), "[k]" * node.varying
        self.lines.append(f"V {name}[{count}][L];" if lane else f"double {name}[{count}];")
        for i, arg in enumerate(node.args):
            self.lines.append(
                f"{'SCIFUSE_EACH ' * bool(lane)}{name}[{i}]{lane} = {self.use(arg, node.varying)};"
            )

    def _normal(self, node: Node, normals: list[Node]) -> None:
        """They are drawn four at a time."""
        rank = normals.index(node)
        group = f"z{self.name(normals[rank & ~3])}"
        if rank % 4 == 0:
            count = len(normals) - rank
            self.lines.append(f"V {group}[{count if count < 3 else 4}][L]; c.normals({group});")
        self._define(self.name(node), node, f"{group}[{rank % 4}][k]")

    def _fetch_turn(self, loop: Loop) -> None:
        own = {node: at for (node, _), at in self._tabulated.items() if node.innermost() is loop}
        if not own:
            return
        late = _Writer(self.shared)
        late._names = self._names
        for node in own:
            late.need(node, False)
        late.block(loop)
        i = self.name(loop)
        self.lines += [
            *(f"Real t{at};" for at in own.values()),
            f"if ({i} < {_FIRST_TURNS}) {{",
            *(f"t{at} = s.own[{at} + {i}];" for at in own.values()),
            "} else {",
            *late.lines,
            *(f"t{at} = {late.name(node)};" for node, at in own.items()),
            "}",
        ]

    def _loop(self, loop: Loop) -> None:
        kept = [k for k, node in enumerate(loop.carried) if node in self._needed]
        for k in kept:
            node = loop.carried[k]
            self._define(self.name(node), node, self.use(loop.first[k], node.varying))
        i, outer = self.name(loop), self._repeats
        count = f"int({self.use(loop.count, False)})"
        self.lines += [
            "SCIFUSE_NO_UNROLL",
            f"for (int {i} = 0, {i}n = {count}; {i} < {i}n; ++{i}) {{",
        ]
        self._repeats *= _turns_ahead(loop)
        if _known_count(loop) is None:
            self._fetch_turn(loop)
        self.block(loop)
        self._repeats = outer
        # One carried value may be the next of another, so all are read before any is written.
        for k in kept:
            node = loop.carried[k]
            self._define(f"{self.name(node)}n", node, self.use(loop.updated[k], node.varying))
        for k in kept:
            name, lane = self.name(loop.carried[k]), "[k]" * loop.carried[k].varying
            self.lines.append(f"{'SCIFUSE_EACH ' * bool(lane)}{name}{lane} = {name}n{lane};")
        self.lines.append("}")


def _cost(node: Node) -> int:
    """In instructions, roughly."""
    if node.op in REJECTING:
        return 600
    if node.op == "call" and node.detail not in _CHEAP:
        return 25
    return {"normal": 25, "uniform": 60, "entry": 15}.get(node.op, 1)


def _products(method: Method) -> int:
    return sum(node.varying and node.name == "product" for node in reachable(*method.roots()))


def _for_particles(name: str, method: Method, shared: _Shared) -> _Writer:
    writer = _Writer(shared)
    for node in method.roots():
        writer.need(node, True)
    writer.lines += [
        "template <class C>",
        f"static SCIFUSE_INLINE void {name}(const Params& p, const Shared& s, C& c) {{",
        "using V = typename C::V; using Mask = fn::Mask<V>; constexpr int L = C::L;",
    ]
    retries = method.retries and _products(method) >= _MANY_PRODUCTS
    if retries:
        writer.lines.append(
            "const auto attempt = [&]<bool kCareful>() __attribute__((always_inline)) {"
        )
    writer.block(None)
    weight = method.log_weight and writer.use(method.log_weight, True)
    if retries:
        writer.lines.append(
            f"bool failed = false; SCIFUSE_EACH failed |= fn::any_of({weight} != {weight});"
            " if (!kCareful && failed) return false;"
        )
    for d, node in method.writes.items():
        writer.lines.append(f"SCIFUSE_EACH c.x[{d}][k] = {writer.use(node, True)};")
    if weight:
        writer.lines.append(f"SCIFUSE_EACH c.log_weight[k] += {weight};")
    if retries:
        writer.lines += [
            "return true; };",
            "if (!attempt.template operator()<false>()) attempt.template operator()<true>();",
        ]
    writer.lines.append("}")
    return writer


def _preparation(name: str, places: Sequence[tuple[tuple[Node, str], int]]) -> list[str]:
    """Every member of the team computes the single values. They share out a loop's turns."""
    lines = [
        "template <class Team>",
        f"static SCIFUSE_INLINE void {name}(const Params& p, const BatchShape& batch, "
        "const Occasion& now, Shared& s) {",
    ]
    for loop in dict.fromkeys(node.innermost() for (node, _), _ in places):
        writer = _Writer(None)
        own = [(node, array, at) for (node, array), at in places if node.innermost() is loop]
        for node, _, _ in own:
            writer.need(node, False)
        if loop is not None:
            writer.need(loop.count, False)
        writer.block(None)
        turn = ""
        if loop is None:
            writer.lines.append("if (Team::rank() == 0) {")
        else:
            i, count = writer.name(loop), writer.use(loop.count, False)
            turns = f"{i} < {count} && {i} < {_turns_ahead(loop)}"
            writer.lines += [
                "SCIFUSE_NO_UNROLL",
                f"for (int {i} = Team::rank(); {turns}; {i} += Team::size()) {{",
            ]
            writer.block(loop)
            turn = f" + {i}"
        writer.lines += [f"s.{array}[{at}{turn}] = {writer.name(node)};" for node, array, at in own]
        lines += ["{", *writer.lines, "}}"]
    return [*lines, "}"]


def write(methods: dict[str, Method], real: str, size: int, arrays: int) -> Code:
    shared = _Shared()
    writers = {name: _for_particles(name, methods.get(name, Method()), shared) for name in _METHODS}
    lines = [line for writer in writers.values() for line in writer.lines]
    operations = sum(writer.operations for name, writer in writers.items() if name != "initial")
    nodes = reachable(*(node for method in methods.values() for node in method.roots()))
    # Columns that take no draws, such as scores, need few registers and are quick to compile.
    draws = sum(node.op in DRAWS for node in nodes)
    carries = size > 4 and 2 * draws < size
    long, heavy = len(lines) > _LONG, operations > _HEAVY
    alone = len(lines) > _LONG * (2 if carries else 1) or any(n.op in REJECTING for n in nodes)
    lanes = 1 if alone else 2 if heavy or long else 4 if len(lines) > _SHORT else 8
    short = not alone and max(operations, len(lines)) <= _LIGHT
    for name, timed in (("prepare_filter", False), ("prepare_step", True)):
        lines += _preparation(
            name, [p for p in shared.places.items() if _is_timed(p[0][0]) == timed]
        )

    if len(lines) > _MOST_LINES:
        raise TraceError(
            f"the model comes to {len(lines)} operations, and at most {_MOST_LINES} are compiled. "
            "A Python loop is written out turn by turn, so use smc.loop for a long one"
        )
    real_bytes = 4 if real == "float32" else 8
    wide, own = (max(shared.sizes[array], 1) for array in ("wide", "own"))
    scratch_bytes = -(-((2 + own) * real_bytes + 8 * wide) // 16) * 16
    head = [
        "" if short else "#define SCIFUSE_LONG_PROGRAM",
        '#include "scifuse/smc/traced.h"',
        "namespace scifuse::smc {",
        "struct Program {",
        f"using Real = {'float' if real == 'float32' else 'double'};",
        f"using Params = CustomParams<{arrays}>;",
        f"using Shared = TracedShared<Real, {wide}, {own}>;",
        f"static_assert(sizeof(Shared) == {scratch_bytes});",
        f"static constexpr int kSize = {size}, kMostLanes = {lanes};",
        f"static constexpr bool kHeavy = {int(heavy)}, kGuided = {int('proposal' in methods)};",
        f"static constexpr bool kCarries = {int(carries)}, kShort = {int(short)};",
        "static constexpr bool kCareful = true;",
    ]
    source = "\n".join([*head, *lines, "};", "}", ""])
    return Code(source, scratch_bytes // real_bytes, operations, heavy)
