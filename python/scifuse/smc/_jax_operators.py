"""The filter's calls as JAX primitives, and their gradients."""

from typing import Any

import jax
import jax.numpy as jnp

from scifuse._adapters import jax as adapter
from scifuse._adapters.xla import Call, Operator
from scifuse.smc._result import BIASED, ONLY_LIKELIHOOD


def _add_up_offspring(gradient: Any, ancestors: Any) -> Any:
    """`[P, D]`. Offspring are neighbours, so a scan adds them, in a fixed order on any device."""

    def add(before: Any, after: Any) -> Any:
        return after[0], after[1] + jnp.where((before[0] == after[0])[:, None], before[1], 0)

    _, sums = jax.lax.associative_scan(add, (ancestors, gradient))
    is_last = ancestors != jnp.append(ancestors[1:], -1)
    return jnp.zeros_like(sums).at[jnp.where(is_last, ancestors, len(sums))].set(sums, mode="drop")


class _Step(Operator):
    """The ancestors are held fixed, so the weights and all that sets them get no gradient."""

    def forward(self, call: Call, arrays: Any, wanted: list[bool]) -> tuple[list[Any], Any]:
        *results, ancestors = self(call.batch, *call.filled(arrays)[:-1], True)
        return results + [ancestors] * call.arguments[-1], (arrays, ancestors)

    def backward(self, call: Call, saved: Any, wanted: list[bool], given: Any) -> dict[int, Any]:
        (particles, _, _, inputs), model, draws, _, options, _ = call.filled(saved[0])
        A, _, Q, _, B, offset, _ = model
        if given[2] is not None:
            raise NotImplementedError(self.refusal)
        if given[0] is None:
            return {}
        if wanted[Q.place]:
            raise NotImplementedError(
                "the step has no gradient for the process noise; use jax.lax.stop_gradient on Q"
            )
        offspring = jnp.vectorize(_add_up_offspring, signature="(p,d),(p)->(p,d)")
        total = offspring(given[0], saved[1])
        times = draws[2].array[:, 2]
        predicts = jnp.repeat(options[2] | (times != 0), saved[1][..., 0].size // len(times))
        predicts = predicts.reshape(*call.batch, 1, 1)
        moved = jnp.where(predicts, total, 0)
        rules = (
            (particles, lambda: jnp.where(predicts, total @ A.rounded(), total)),
            (A, lambda: moved.mT @ particles.rounded()),
            (offset, lambda: moved.sum(-2)),
            (B, lambda: moved.sum(-2)[..., None] * inputs.rounded()[..., None, :]),
            (inputs, lambda: (moved.sum(-2)[..., None] * B.rounded()).sum(-2)),
        )
        with adapter.precisely():
            return {x.place: rule() for x, rule in rules if x and wanted[x.place]}


class _Resample(Operator):
    def forward(self, call: Call, arrays: Any, wanted: list[bool]) -> tuple[list[Any], Any]:
        return call.bind(*arrays), arrays[0] if wanted[0] else None

    def backward(self, call: Call, saved: Any, wanted: list[bool], given: Any) -> dict[int, Any]:
        return {0: given[1][..., None] * jax.nn.softmax(saved)} if wanted[0] else {}


step = _Step("smc_step", f"log_likelihood {BIASED}")
traced_step = Operator("smc_step", f"an @smc.model's step {BIASED}")
resample = _Resample("smc_resample")
filter = Operator("smc_filter", ONLY_LIKELIHOOD)
