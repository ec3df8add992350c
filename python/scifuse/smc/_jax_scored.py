"""Makes a filter's log-likelihood differentiable, for JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from scifuse._adapters import Wide, is_traced, trees
from scifuse._adapters.xla import summed_to
from scifuse.smc._backend import fetch
from scifuse.smc._result import FilterResult
from scifuse.smc._run import Run
from scifuse.smc._score import scores, when_any

_DATA = ("observations", "inputs", "y_prev")


def _when(filters: Any, compute: Callable[[], Any], otherwise: Any) -> Any:
    if not is_traced(filters):
        return when_any(filters, compute, otherwise)
    # A loop of at most one turn. Under `vmap`, `cond` would compute it whether needed or not.
    first = filters.any(), otherwise
    return jax.lax.while_loop(lambda now: now[0], lambda _: (jnp.array(False), compute()), first)[1]


def attach(result: FilterResult, run: Run, data: tuple[Any, Any, Any]) -> None:
    """`data` is as for `scores`, and the run began the series."""
    fields, static = trees.children_of(run.model)
    if not any(map(is_traced, fields.values())):
        return
    groups = fields, dict(zip(_DATA, data, strict=True)), dict(run.settings)
    traced = tuple({name: x for name, x in own.items() if is_traced(x)} for own in groups)
    known = tuple({name: x for name, x in own.items() if not is_traced(x)} for own in groups)
    cls, size = type(run.model), result._size()

    def forward(log_likelihood: Any, given: Any) -> Any:
        values = jax.tree.map(lambda x: jnp.asarray(x.value), (log_likelihood, given))
        # Names are a tree's structure, which reaches the backward pass untraced.
        moving = [{name: None for name, x in own.items() if x.perturbed} for own in given]
        return values[0], (*values, moving)

    def backward(saved: Any, gradient: Any) -> Any:
        log_likelihood, given, moving = saved
        found = {}
        if type(gradient) is not jax.custom_derivatives.SymbolicZero:
            if moving[1]:
                raise NotImplementedError(
                    f"log_likelihood has no gradient by {min(moving[1])}; use jax.lax.stop_gradient"
                )
            own, rows, settings = (a | b for a, b in zip(known, given, strict=True))
            model = trees.with_fields(cls, own, static)
            series: Any = tuple(rows[name] for name in _DATA)
            each = scores(
                model, list(moving[0]), series, settings, size, log_likelihood, gradient, _when
            )
            for name, score in each.items():
                found[name] = summed_to(score, own[name])
        nothing = [dict.fromkeys(own) for own in given]
        return None, (nothing[0] | found, *nothing[1:])

    scored = jax.custom_vjp(lambda log_likelihood, given: log_likelihood)
    scored.defvjp(forward, backward, symbolic_zeros=True)
    plain = result._outputs["log_likelihood"]
    value = scored(jax.lax.stop_gradient(fetch(plain)), traced)
    result._outputs["log_likelihood"] = (
        plain._replace(rounded=value) if type(plain) is Wide else value
    )
