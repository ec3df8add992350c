"""One step of the filter."""

from typing import Any, NamedTuple

from scifuse._adapters import uncompiled
from scifuse.smc._backend import choose, fetch, on_torch
from scifuse.smc._bound import Bound
from scifuse.smc._inputs import Input, counter, read
from scifuse.smc._linear_gaussian import LinearGaussian
from scifuse.smc._model import parameters_of


class StepResult(NamedTuple):
    """A filter that failed has NaN particles and weights, and a likelihood of -inf or NaN."""

    particles: Any  # [..., P, D], resampled
    log_weights: Any  # [..., P], all -log(P)
    log_likelihood: Any  # [...], float64: of this observation, given the earlier ones


def step(
    model: Any,
    particles: Any,
    log_weights: Any,
    observation: Any,
    *,
    key: Any = None,
    t: Any = None,
    inputs: Any = None,
    y_prev: Any = None,
    first_filter: Any = 0,
    common_noise: bool = False,
    device: Any = None,
    dtype: Any = None,
) -> StepResult:
    """Predicts, weights by `observation`, and resamples systematically.

    Leading axes of the inputs and of the model's parameters are batches of independent filters,
    and broadcast as in NumPy.

    Args:
        model: `smc.LinearGaussian`, or an instance of an `@smc.model`.
        particles: `[..., P, D]`.
        log_weights: `[..., P]`. They need not be normalised.
        observation: `[..., O]`, or a scalar if O is 1. NaN marks a component that is missing.
        key: An integer, a tensor of one on the particles' device, or a JAX key. By default it is
            drawn from the generator of torch, for tensors, or of NumPy. JAX arrays need one.
        t: The observation's index, from 0; required with a key. At 0 the particles already stand
            for the observed state, so nothing is predicted unless the model `starts_before_data`.
        inputs: `[..., U]`, or a scalar if U is 1: the model's input, for `B` or `u`.
        y_prev: `[..., O]`: the observation before, for a model that takes it.
        first_filter: The index of the batch's first filter, for a batch that is run in pieces.
        common_noise: Gives every filter the same draws.
        device: Where to compute, such as "cuda". NumPy inputs still give NumPy results.
        dtype: float32 or float64. By default float64, unless every floating array is float32.
    """
    built_in = isinstance(model, LinearGaussian)
    if t is None and (key is not None or (built_in and model.time_varying)):
        why = (
            "every step would draw the same noise"
            if key is not None
            else "the model's row is unknown"
        )
        raise ValueError(f"t is required with a key or a time-varying model, or {why}")
    time = 0 if t is None else counter("t", t)
    predict = t is None or time > 0  # which JAX may be tracing
    if predict is not True and getattr(model, "starts_before_data", False):
        predict = True
    random = (time, counter("first_filter", first_filter), bool(common_noise))
    options = (1.0, 1.0, predict, True)
    if not built_in:
        given = (particles, log_weights, observation, inputs, y_prev)
        return _traced_step(model, given, key, t is not None, random, options, device, dtype)
    if y_prev is not None:
        raise TypeError("y_prev is for an @smc.model, but model is smc.LinearGaussian")
    if model.time_varying:
        model = model._at(time)
    if model._tensor_type is not None and device is None and dtype is None and inputs is None:
        # Tensors that need no conversion are the usual case, where every microsecond counts.
        tensors = (particles, log_weights, observation)
        if outputs := on_torch().step(tensors, model._arrays, key, random, options):
            return StepResult(outputs[0], outputs[1], outputs[2])

    data = (
        read("particles", particles),
        read("log_weights", log_weights),
        _as_vector("observation", observation),
        None if inputs is None else _as_vector("inputs", inputs),
    )
    values = (particles, log_weights, observation, inputs, *model._arrays, key, *random)
    backend = choose(values, data + model._inputs, device, dtype)
    put = backend.put
    key_array, key = backend.key(key)
    outputs = backend.step(
        (put(data[0]), put(data[1]), put(data[2]), put(data[3])),
        backend.parameters(model),
        (None, None, key_array),
        (key, *random),
        options,
    )
    return StepResult(fetch(outputs[0]), fetch(outputs[1]), fetch(outputs[2]))


@uncompiled
def _traced_step(
    model: Any,
    given: tuple[Any, ...],
    key: Any,
    has_time: bool,
    random: tuple[Any, ...],
    options: tuple[Any, ...],
    device: Any,
    dtype: Any,
) -> StepResult:
    own = parameters_of(model)
    particles, log_weights = read("particles", given[0]), read("log_weights", given[1])
    rows = [
        None if value is None and name != "observation" else read(name, value)
        for name, value in zip(("observation", "inputs", "y_prev"), given[2:], strict=True)
    ]
    backend = choose(
        (*given, *own.arrays, key, *random),
        (particles, log_weights, *rows, *own.inputs),
        device,
        dtype,
    )
    shapes: list[Any] = [row and tuple(row.array.shape[-1:]) for row in rows]
    bound = Bound(model, backend, shapes[0], shapes[1], "filter")
    y, u, previous = (row and _as_vector(row.name, row) for row in rows)
    if "t" in bound.trace.uses and not has_time:
        raise ValueError("t is required, since the model uses it")
    if "y_prev" not in bound.trace.uses:
        previous = None
    elif previous and y and previous.array.shape[-1] == y.array.shape[-1]:
        previous = previous._replace(array=previous.array[..., None, :])
    else:
        raise ValueError("y_prev is required, of the observation's size, since the model takes it")
    key_array, key = backend.key(key)
    outputs = backend.traced_step(
        (backend.put(particles), backend.put(log_weights), bound.put(y), bound.put(u)),
        bound.arrays(previous),
        (None, None, key_array),
        (key, *random),
        options,
    )
    return StepResult(fetch(outputs[0]), fetch(outputs[1]), fetch(outputs[2]))


def _as_vector(name: str, value: Any) -> Input:
    given = read(name, value)
    return given if given.array.ndim else given._replace(array=given.array.reshape(1))
