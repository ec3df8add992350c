"""The filter's step as one would write it in JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


def _one_filter(key: Any, x: Any, log_w: Any, y: Any, A: Any, C: Any, q: float, r: float) -> Any:
    count = len(x)
    noise_key, slot_key = jax.random.split(key)
    moved = x @ A.T + q * jax.random.normal(noise_key, x.shape)
    misfit = jnp.square(y - moved @ C.T).sum(-1)
    cumulative = jnp.cumsum(jax.nn.softmax(log_w - misfit / (2 * r * r)))
    ends = jnp.ceil(cumulative * count - jax.random.uniform(slot_key)).astype(jnp.int32)
    ancestors = jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop"))
    return moved[jnp.minimum(ancestors, count - 1)], jnp.full(count, -math.log(count))


def stepper(tensors: list[Any], q: float, r: float, repeats: int = 1) -> Callable[[], Any]:
    """A compiled function that takes `repeats` steps from (particles, log_weights, y, A, C)."""
    arrays = [jnp.asarray(tensor.cpu().numpy()) for tensor in tensors]
    batched = jax.vmap(_one_filter, (0, 0, 0, 0, None, None, None, None))

    @jax.jit
    def run(key: Any, x: Any, log_w: Any, y: Any, A: Any, C: Any) -> Any:
        def advance(state: Any, step_key: Any) -> Any:
            return batched(jax.random.split(step_key, len(x)), *state, y, A, C, q, r), None

        if repeats == 1:
            return advance((x, log_w), key)[0]
        return jax.lax.scan(advance, (x, log_w), jax.random.split(key, repeats))[0]

    key = jax.random.key(0)
    return lambda: run(key, *arrays)
