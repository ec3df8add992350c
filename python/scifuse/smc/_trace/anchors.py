"""Finds, for each normal draw, the value that it is shifted and scaled into.

Holding that value still while a parameter changes, in place of the draw, leaves the states after it
with no derivative to carry, and none to grow where the dynamics are chaotic.
"""

import collections
import math
from typing import NamedTuple

from scifuse.smc._trace.graph import Node


class Anchor(NamedTuple):
    draw: Node
    sign: int
    factors: tuple[tuple[Node, int], ...]  # of the draw, each with its power: 1 or -1


def _through(anchor: Anchor, node: Node, place: int) -> Anchor | None:
    """If `node` is affine in its argument at `place`."""
    op = node.name
    if op == "-":
        return anchor._replace(sign=-anchor.sign) if place == len(node.args) - 1 else anchor
    if op in ("+", "same") or (op, place) == ("fma", 2):
        return anchor
    if op in ("*", "fma") or (op, place) == ("/", 0):
        factor = node.args[1 - place]
        # The score divides by it, and would have no mean if particles brought it near zero.
        if not factor.varying or factor.name == "exp":
            return anchor._replace(factors=(*anchor.factors, (factor, -1 if op == "/" else 1)))
    return None


def find(nodes: list[Node], roots: list[Node]) -> dict[Node, Anchor]:
    """By the value that is held. Whatever else uses its draw comes after it in `nodes`."""
    users = collections.defaultdict(list)
    for node in nodes:
        for source in node.sources():
            users[source].append(node)
    found, taken = {}, set()
    for draw in reversed([node for node in nodes if node.op == "normal"]):
        node, anchor = draw, Anchor(draw, 1, ())
        end = users[draw][1].order if len(users[draw]) > 1 else math.inf
        while users[node] and (node is draw or (len(users[node]) == 1 and node not in roots)):
            user = users[node][0]
            if user in taken or user.order >= end or user.loops != draw.loops:
                break
            further = _through(anchor, user, user.sources().index(node))
            if further is None:
                break
            node, anchor = user, further
            taken.add(node)
        found[node] = anchor
    return found
