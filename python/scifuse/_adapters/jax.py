"""JAX arrays. The core's calls on them are in `xla.py`."""

from typing import Any

import jax
import jax.numpy as jnp

xp = jnp
take_along = jnp.take_along_axis


def astype(array: Any, dtype: Any) -> Any:
    """To the nearest type that JAX allows: without x64, that has 32 bits."""
    return array.astype(jax.dtypes.canonicalize_dtype(dtype))


def precisely() -> Any:
    """Within it, a GPU does not round a product's operands to TF32."""
    return jax.default_matmul_precision("highest")


def matmul(a: Any, b: Any) -> Any:
    with precisely():
        return a @ b


def declared_float(name: str, array: Any) -> str | None:
    """Its floating type, unless that is weak: such an array stands for a Python number."""
    if jnp.issubdtype(array.dtype, jnp.floating):
        return None if array.weak_type else str(array.dtype)
    if jnp.issubdtype(array.dtype, jnp.integer) or array.dtype == bool:
        return None
    raise TypeError(f"{name} has type {array.dtype}; expected real numbers")


def rows(array: Any, first: Any, count: int, axis: int, are_bits: bool = False) -> Any:
    """`first` may be traced, and so cannot be checked: rows past the end are NaN, as words of
    all ones are too."""
    values = array if are_bits else jnp.asarray(array) * 1.0
    return jnp.take(values, first + jnp.arange(count), axis - are_bits, mode="fill")


def key_halves(key: Any) -> Any:
    """uint32 [2], high half first. As in JAX, those of `jax.random.key(n)` spell n."""
    typed = jnp.issubdtype(key.dtype, jax.dtypes.prng_key)
    if not typed and not jnp.issubdtype(key.dtype, jnp.integer):
        raise TypeError(f"key has type {key.dtype}; expected a JAX key or an integer")
    if not typed and key.size == 1:
        return jax.random.key_data(jax.random.key(key.reshape(()), impl="threefry2x32"))
    if key.ndim != (0 if typed else 1) or not (typed or key.dtype == jnp.uint32):
        raise ValueError(f"key has shape {key.shape}; expected one key, or jax.vmap over several")
    words = jax.random.key_data(key) if typed else key
    return words if words.shape == (2,) else jax.random.bits(key, (2,), jnp.uint32)


def setting(name: str) -> Any:
    """In force here, such as "enable_x64"."""
    return getattr(jax.config, f"jax_{name}")
