"""The series with BlackJAX's own step and resampling."""

from typing import Any

import jax
import jax.numpy as jnp
from blackjax.smc import base, resampling

from scifuse.bench import plain_jax
from scifuse.bench.timing import Candidate


def series(tensors: list[Any], q: float, r: float, count: int) -> Candidate:
    def step(key: Any, state: Any, y: Any, A: Any, C: Any) -> Any:
        def move(keys: Any, x: Any, _: Any) -> Any:
            return x @ A.T + q * jax.random.normal(keys[0], x.shape), None

        def weigh(x: Any) -> Any:
            return -jnp.square(y - x @ C.T).sum(-1) / (2 * r * r)

        state, info = base.step(key, state, move, weigh, resampling.systematic)
        return state, info.log_likelihood_increment

    return plain_jax.scanned(step, lambda x: base.init(x, {}), tensors, count)
