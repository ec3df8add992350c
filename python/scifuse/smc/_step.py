"""One step of the filter."""

from typing import Any, NamedTuple

import numpy as np

from scifuse import _core
from scifuse._adapters import first_tensor
from scifuse._adapters import numpy as numpy_adapter
from scifuse.smc._inputs import integer, read, real_type, split_key
from scifuse.smc._linear_gaussian import LinearGaussian


class StepResult(NamedTuple):
    """A filter that failed has NaN particles and weights, and a likelihood of -inf or NaN."""

    particles: Any  # [..., P, D], resampled
    log_weights: Any  # [..., P], all -log(P)
    log_likelihood: Any  # [...], float64: of this observation, given the earlier ones


def step(
    model: LinearGaussian,
    particles: Any,
    log_weights: Any,
    observation: Any,
    *,
    key: Any = None,
    t: int | None = None,
    first_filter: int = 0,
    common_noise: bool = False,
    device: Any = None,
    dtype: Any = None,
) -> StepResult:
    """Predicts, weights by `observation`, and resamples systematically.

    Leading axes of the inputs and of the model's parameters are batches of independent filters,
    and broadcast as in NumPy.

    Args:
        model: The state-space model.
        particles: `[..., P, D]`.
        log_weights: `[..., P]`. They need not be normalised.
        observation: `[..., O]`, or a scalar if O is 1. NaN marks a component that is missing.
        key: An integer, or a tensor of one on the particles' device. By default it is drawn from
            the generator of torch, for tensors, or of NumPy.
        t: The observation's index, from 0; required with a key. At 0 the particles already stand
            for the observed state, so nothing is predicted unless the model `starts_before_data`.
        first_filter: The index of the batch's first filter, for a batch that is run in pieces.
        common_noise: Gives every filter the same draws.
        device: Where to compute, such as "cuda". NumPy inputs still give NumPy results.
        dtype: float32 or float64. By default float64, unless every floating array is float32.
    """
    if not isinstance(model, LinearGaussian):
        raise TypeError(f"model is a {type(model).__name__}; expected smc.LinearGaussian")
    if key is not None and t is None:
        raise ValueError("t is required with a key, or every step would draw the same noise")
    time = 0 if t is None else integer("t", t)
    predict = t is None or time > 0 or bool(model.starts_before_data)
    options = (time, integer("first_filter", first_filter), bool(common_noise), predict)

    like = first_tensor((particles, log_weights, observation, model.A, model.C, model.Q, model.R, key))
    if like is not None:
        import scifuse.smc._torch as on_torch

        data = (particles, log_weights, observation)
        return StepResult(*on_torch.step(model, data, like, key, options, device, dtype))

    inputs = read("particles", particles), read("log_weights", log_weights), read("observation", observation)
    real = real_type(inputs + model._inputs, dtype)
    index = numpy_adapter.cuda_index(device)
    arrays: list[Any] = [numpy_adapter.cast(given.array, real) for given in inputs]
    if arrays[2].ndim == 0:
        arrays[2] = arrays[2].reshape(1)
    if index is not None:
        arrays = [numpy_adapter.upload(array, index) for array in arrays]
    if key is None:
        key = np.random.randint(2**63)
    results = _core.smc_step(
        numpy_adapter.HOST,
        *arrays,
        *_parameters(model, real, index),
        *(1.0, 1.0, None, None),
        *split_key(key),
        *options,
        *(True, False),
    )[:3]
    return StepResult(*(results if index is None else map(numpy_adapter.download, results)))


def _parameters(model: LinearGaussian, real: str, index: int | None) -> Any:
    converted = model._converted.get((real, index))
    if converted is None:
        converted = [numpy_adapter.cast(given.array, real) for given in model._inputs[:4]]
        if index is not None:
            converted = [numpy_adapter.upload(array, index) for array in converted]
        model._converted[real, index] = converted
    return converted
