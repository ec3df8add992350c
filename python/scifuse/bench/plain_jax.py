"""The filter as one would write it in JAX."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from scifuse.bench.plain_models import Plain
from scifuse.bench.timing import Candidate


def _resample(key: Any, log_w: Any) -> Any:
    count = len(log_w)
    cumulative = jnp.cumsum(jax.nn.softmax(log_w))
    ends = jnp.ceil(cumulative * count - jax.random.uniform(key)).astype(jnp.int32)
    ancestors = jnp.cumsum(jnp.zeros(count, jnp.int32).at[ends].add(1, mode="drop"))
    return jnp.minimum(ancestors, count - 1)


def _one_filter(key: Any, x: Any, log_w: Any, y: Any, A: Any, C: Any, q: float, r: float) -> Any:
    """Returns the new particles and log-weights, and the likelihood less its constant."""
    count = len(x)
    noise_key, slot_key = jax.random.split(key)
    moved = x @ A.T + q * jax.random.normal(noise_key, x.shape)
    log_w -= jnp.square(y - moved @ C.T).sum(-1) / (2 * r * r)
    equal = jnp.full(count, -math.log(count))
    return moved[_resample(slot_key, log_w)], equal, jax.nn.logsumexp(log_w)


def candidate(function: Callable[..., Any], tensors: list[Any], repeats: int) -> Candidate:
    """Compiles function(key, *arrays), on the tensors' kind of device."""
    device = jax.devices("gpu" if tensors[0].is_cuda else "cpu")[0]
    arguments = jax.device_put(
        [jax.random.key(0), *(tensor.cpu().numpy() for tensor in tensors)], device
    )
    jitted = jax.jit(function)
    return Candidate(lambda: jitted(*arguments), repeats, jax.block_until_ready)


def stepper(tensors: list[Any], q: float, r: float) -> Candidate:
    """One step from (particles, log_weights, y, A, C)."""
    batched: Any = jax.vmap(_one_filter, (0, 0, 0, 0, None, None, None, None))

    def run(key: Any, x: Any, *rest: Any) -> Any:
        return batched(jax.random.split(key, len(x)), x, *rest, q, r)[:2]

    return candidate(run, tensors, 1)


def scanned(
    step: Callable[..., Any], start: Callable[[Any], Any], tensors: list[Any], count: int
) -> Candidate:
    """A batch of series (y, A, C), where step(key, state, y, A, C) gives (state, likelihood)."""

    def one(key: Any, y: Any, A: Any, C: Any) -> Any:
        keys = jax.random.split(key, len(y) + 1)
        first = start(jax.random.normal(keys[0], (count, len(A))))
        return jax.lax.scan(
            lambda state, row: step(row[0], state, row[1], A, C), first, (keys[1:], y)
        )[1].sum()

    def run(key: Any, y: Any, A: Any, C: Any) -> Any:
        return jax.vmap(one, (0, 0, None, None))(jax.random.split(key, len(y)), y, A, C)

    return candidate(run, tensors, tensors[0].shape[1])


def series(tensors: list[Any], q: float, r: float, count: int) -> Candidate:
    def step(key: Any, x: Any, y: Any, A: Any, C: Any) -> Any:
        return _one_filter(key, x, -math.log(count), y, A, C, q, r)[::2]

    return scanned(step, lambda x: x, tensors, count)


def own_series(model: Plain, y: Any, count: int) -> Candidate:
    """A batch of series of single values."""

    def step(x: Any, row: Any) -> Any:
        key, y, t = row
        noise_key, slot_key = jax.random.split(key)
        moved = model.move(jnp, x, jax.random.normal(noise_key, (count, *model.noise)), t)
        log_w = model.weigh(jnp, moved, y)
        return moved[_resample(slot_key, log_w)], jax.nn.logsumexp(log_w)

    def one(key: Any, y: Any) -> Any:
        keys = jax.random.split(key, len(y) + 1)
        first = model.start(jnp, jax.random.normal(keys[0], (count, *model.state)))
        return jax.lax.scan(step, first, (keys[1:], y, jnp.arange(len(y))))[1].sum()

    return candidate(
        lambda key, y: jax.vmap(one)(jax.random.split(key, len(y)), y), [y], y.shape[1]
    )
