"""The filter's calls on JAX arrays.

The key, the time and the first filter's index reach the core as a row of a table on the device.
So any of them may be traced, none is compiled in, and `vmap` only adds rows.
"""

import dataclasses
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from scifuse import _core
from scifuse._adapters import Wide
from scifuse._adapters import jax as adapter
from scifuse._adapters import numpy as numpy_adapter
from scifuse._adapters.xla import Operand, Role
from scifuse.smc import _jax_operators as operators
from scifuse.smc import _jax_scored
from scifuse.smc._backend import Backend
from scifuse.smc._inputs import Input, key_halves, real_type, rows_of, split_key
from scifuse.smc._linear_gaussian import RANKS, LinearGaussian

_RANKS = tuple(RANKS.values())
# Of the core's outputs, those that a run goes on from: particles, weights and likelihood.
_CARRIED = (0, 1, 3)


class JaxBackend(Backend):
    def __init__(self, inputs: Iterable[Input | None], device: Any, dtype: Any) -> None:
        if device is not None:
            raise ValueError(
                f"device is {device!r}, but JAX arrays stay where they are; use jax.device_put"
            )
        self.real = real_type(inputs, dtype)
        if dtype is None:
            self.real = jax.dtypes.canonicalize_dtype(self.real).name
        self.place = "jax"

    def put(self, given: Input | None, dtype: str | None = None) -> Any:
        if given is None:
            return None
        array, dtype = given.array, dtype or self.real
        if isinstance(array, Wide):
            return array if dtype == "float64" else Operand(array.rounded, dtype)
        if isinstance(array, _core.DeviceArray):
            array = numpy_adapter.download(array)
        is_numpy = isinstance(array, np.ndarray)
        return Operand(numpy_adapter.cast(array, dtype) if is_numpy else array, dtype)

    def beside(self, given: Input, result: Any) -> Any:
        return jnp.asarray(given.array, result.dtype)

    def parameters(self, model: LinearGaussian) -> tuple[Any, ...]:
        return tuple(map(self.put, model._inputs))

    def key(self, key: Any) -> tuple[Any, int]:
        if key is None:
            raise TypeError("key is required with JAX arrays; pass jax.random.key(0), say")
        if isinstance(key, jax.Array):
            return adapter.key_halves(key), 0
        return key_halves(split_key(key)[1]), 0

    def other_key(self, key: tuple[Any, int], change: int) -> tuple[Any, int]:
        return key[0] ^ key_halves(change), 0

    def differentiate(self, result: Any, run: Any, *data: Any) -> None:
        _jax_scored.attach(result, run, data)

    @staticmethod
    def step(data: Any, arrays: Any, draws: Any, random: Any, options: Any) -> Any:
        data, model = _ranked(data, (2, 1, 1, 1)), _model(arrays, _RANKS[:7])
        # At a traced time the core itself predicts, unless that time is 0.
        options = (*options[:2], options[2] is True, options[3])
        operator = operators.traced_step if _is_traced_model(arrays) else operators.step
        results = operator.results(data, model, (None,) * 3, _known(random), options, False)
        draws = (None, None, _streams(draws[2], random))
        return operator(results[2].shape, data, model, draws, _in_table(random), options, False)

    @staticmethod
    def resample(log_weights: Any, uniform: Any, key: Any, random: Any, *options: Any) -> Any:
        arrays = _ranked((log_weights, uniform), (1, int(options[0] != "systematic")))
        results = operators.resample.results(*arrays, None, _known(random), *options)
        streams = None if uniform else _streams(key, random)
        return operators.resample(results[1].shape, *arrays, streams, _in_table(random), *options)

    @staticmethod
    def filter(data: Any, arrays: Any, start: Any, key: Any, random: Any, *options: Any) -> Any:
        varying, early, count, replicates, *choices, progress = options
        if progress is not None:
            raise ValueError("progress is True, but XLA runs a series in one piece")
        ranks = [rank + (varying >> k & 1) for k, rank in enumerate(_RANKS[: 7 if start else 9])]
        data, model = _ranked(data, (2, 2)), _model(arrays, ranks)
        start = start and _ranked(start, (2, 1, 0, 0))
        fixed = (varying, early, count)
        results = operators.filter.results(
            data, model, start, None, _known(random), *fixed, replicates, *choices, None
        )
        length = data[0].shape[-2]
        model = tuple(
            _rows(x, random[1], length) if varying >> k & 1 else x for k, x in enumerate(model)
        )
        narrow = not adapter.setting("enable_x64")
        exact = tuple(k for k in _CARRIED if narrow and results[k].dtype == np.float64)
        arguments = (data, model, start, _streams(key, random), _in_table(random), *fixed)
        found = operators.filter(results[2].shape, *arguments, None, *choices, None, exact=exact)
        for k, bits in zip(exact, found[len(results) :], strict=True):
            found[k] = Wide(found[k], bits)
        return found[: len(results)]

    traced_step, traced_filter = step, filter


def _ranked(given: Sequence[Any], ranks: Sequence[int]) -> tuple[Any, ...]:
    """The core reads only a wide array's bits. Its rounding follows, to carry its gradient."""
    found, rounded = [], []
    for item, rank in zip(given, ranks, strict=False):
        if isinstance(item, Wide):
            rounded.append(Operand(item.rounded, "float32", rank))
            item = Operand(item.bits, "float64", is_bits=True)
        elif isinstance(item, float):  # as an array, so that another value compiles nothing
            item = Operand(np.array(item), "float64")
        found.append(item and dataclasses.replace(item, rank=rank))
    return (*found, *rounded)


def _is_traced_model(arrays: Any) -> bool:
    return isinstance(arrays[0], _core.Program)


def _model(arrays: Any, ranks: Sequence[int]) -> tuple[Any, ...]:
    if _is_traced_model(arrays):
        return (arrays[0], *_ranked(arrays[1:], arrays[0].ranks))
    return _ranked(arrays, ranks)


def _rows(parameter: Operand, t: Any, length: int) -> Operand:
    """The core counts a time-varying parameter's rows from the call's first observation."""
    if isinstance(t, int):
        return dataclasses.replace(
            parameter, array=rows_of(parameter.array, t, length, parameter.rank - 1)
        )
    exact = parameter.for_jax()
    rows = adapter.rows(exact.array, t, length, -exact.rank, exact.is_bits)
    return dataclasses.replace(exact, array=rows)


def _known(random: Any) -> tuple[Any, ...]:
    """For the core to check."""
    return tuple(number if isinstance(number, int) else 0 for number in random)


def _in_table(random: Any) -> tuple[Any, ...]:
    return 0, 0, 0, random[3]


@jax.jit
def _row(key: Any, t: Any, first_filter: Any) -> Any:
    # Not a stack, which refuses a mapped axis that is sharded for some of the words only.
    words = (key[1], key[0], t, first_filter)
    row = sum(
        word.astype(jnp.uint32) * unit
        for word, unit in zip(words, np.eye(4, dtype=np.uint32), strict=True)
    )
    return jax.lax.bitcast_convert_type(row, jnp.int32)[None]


def _streams(key: Any, random: Any) -> Operand:
    counters = (np.uint32(n) if isinstance(n, int) else n for n in random[1:3])
    return Operand(_row(key, *counters), "int32", role=Role.ROWS)
