"""The filter's calls as torch operators. `step`, `resample` and `filter` match `_core`'s."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from scifuse import _core
from scifuse._adapters.torch import (
    HOST,
    can_skip_dispatcher,
    define,
    is_unwatched,
    may_need_gradient,
    needs_gradient,
    resolved,
    save_shapes,
)
from scifuse.smc import _gradients
from scifuse.smc._linear_gaussian import RANKS

_MODEL = (
    "Tensor A, Tensor C, Tensor? Q, Tensor? R, Tensor? B, "
    "Tensor? state_offset, Tensor? observation_offset"
)
_RANDOM = "Tensor? key_array, SymInt key, SymInt t, SymInt first_filter, bool common_noise"


def _batch(tensors: Any, ranks: Any) -> Any:
    pairs = zip(tensors, ranks, strict=False)
    return torch.broadcast_shapes(*(x.shape[: x.ndim - rank] for x, rank in pairs if x is not None))


def _run_step(*flat: Any) -> tuple[Tensor, ...]:
    outputs = _core.smc_step(
        HOST, flat[:4], flat[4:11], flat[11:14], flat[14:18], flat[18:22], flat[22]
    )
    return tuple(outputs[0].new_empty(0) if output is None else output for output in outputs)


def _fake_step(*flat: Any) -> tuple[Tensor, ...]:
    particles, (likelihood, ancestors) = flat[0], flat[-2:]
    batch = _batch(flat, (2, 1, 1, 1, *list(RANKS.values())[:7], 2, 0))
    slots = (*batch, particles.shape[-2])
    return (
        particles.new_empty((*slots, particles.shape[-1])),
        particles.new_empty(slots),
        particles.new_empty(batch, dtype=torch.float64) if likelihood else particles.new_empty(0),
        particles.new_empty(slots, dtype=torch.int32) if ancestors else particles.new_empty(0),
    )


_step = define(
    "smc_step(Tensor particles, Tensor log_weights, Tensor observation, Tensor? inputs, "
    f"{_MODEL}, Tensor? normals, Tensor? uniform, {_RANDOM}, float process_noise, float obs_noise, "
    "bool predict, bool want_likelihood, bool want_ancestors) -> (Tensor, Tensor, Tensor, Tensor)",
    _run_step,
    _fake_step,
)
torch.library.register_autograd(_step, _gradients.step, setup_context=_gradients.save_step)


def step(data: Any, arrays: Any, draws: Any, random: Any, options: Any) -> Any:
    if can_skip_dispatcher(data + arrays + draws):
        return _core.smc_step(HOST, data, arrays, draws, random, options, False)
    wants_ancestors = may_need_gradient(data + arrays + draws)
    return _step(*data, *arrays[:7], *draws, *random, *options, wants_ancestors)


def _run_resample(log_weights: Tensor, uniform: Any, key_array: Any, *rest: Any) -> Any:
    return _core.smc_resample(HOST, log_weights, uniform, key_array, rest[:4], *rest[4:])


def _fake_resample(log_weights: Tensor, uniform: Any, *rest: Any) -> tuple[Tensor, Tensor]:
    scheme, count = rest[-2:]
    batch = _batch((log_weights, uniform), (1, int(scheme != "systematic")))
    slots = (*batch, log_weights.shape[-1] if count is None else count)
    return log_weights.new_empty(slots, dtype=torch.int32), log_weights.new_empty(
        batch, dtype=torch.float64
    )


_resample = define(
    f"smc_resample(Tensor log_weights, Tensor? uniform, {_RANDOM}, str scheme, SymInt? num_samples)"
    " -> (Tensor, Tensor)",
    _run_resample,
    _fake_resample,
)
torch.library.register_autograd(
    _resample, _gradients.resample, setup_context=_gradients.save_resample
)


def resample(log_weights: Tensor, uniform: Any, key_array: Any, random: Any, *options: Any) -> Any:
    run = _run_resample if can_skip_dispatcher((log_weights, uniform, key_array)) else _resample
    return run(log_weights, uniform, key_array, *random, *options)


def _run_filter(*flat: Any, progress: Any = None) -> Any:
    start = None if flat[11] is None else flat[11:15]
    return _core.smc_filter(
        HOST, flat[:2], flat[2:11], start, flat[15], flat[16:20], *flat[20:], progress
    )


def _fake_filter(*flat: Any) -> list[Tensor]:
    varying, _, count, replicates, _, _, keep = flat[20:]
    y, particles = flat[0], flat[11]
    ranks = [rank + (varying >> k & 1) for k, rank in enumerate(RANKS.values())]
    used = flat if particles is None else (*flat[:9], None, None, *flat[11:])
    batch = (
        *([] if replicates is None else [replicates]),
        *_batch(used, (2, 2, *ranks, 2, 1, 0, 0)),
    )
    T, P, D = y.shape[-2], count if particles is None else particles.shape[-2], flat[3].shape[-1]
    real, wide = y.dtype, torch.float64
    if keep == "last":
        T = torch.sym_min(T, 1)
    outputs = [((P, D), real), ((P,), real), ((), wide), ((), wide), ((), torch.int64)]
    if keep != "likelihood":
        outputs += [((T,), wide), ((T,), real), ((T, D), real), ((T, D), real)]
    if keep == "history":
        outputs += [((T, P, D), real), ((T, P), real), ((T, P), torch.int32), ((T,), wide)]
    return [y.new_empty((*batch, *own), dtype=dtype) for own, dtype in outputs]


_filter = define(
    f"smc_filter(Tensor observations, Tensor? inputs, {_MODEL}, Tensor? initial_mean, "
    "Tensor? initial_cov, Tensor? particles, Tensor? log_weights, Tensor? log_likelihood, "
    f"Tensor? failed_at, {_RANDOM}, int varying, bool starts_before_data, SymInt num_particles, "
    "SymInt? replicates, str scheme, float ess_threshold, str keep) -> Tensor[]",
    _run_filter,
    _fake_filter,
)
torch.library.register_autograd(_filter, _gradients.filter, setup_context=save_shapes)


def filter(data: Any, arrays: Any, start: Any, key_array: Any, random: Any, *options: Any) -> Any:
    tensors = (*data, *arrays, *(start or (None,) * 4), key_array)
    if can_skip_dispatcher(tensors):
        return _run_filter(*tensors, *random, *options[:-1], progress=options[-1])
    outputs = _filter(*tensors, *random, *options[:-1])
    if options[-1] is not None:
        options[-1](data[0].shape[-2])
    return outputs


def _run_traced(core: Any, groups: tuple[Any, ...], *others: Any) -> Any:
    """A model's code cannot be an operator's argument, so this goes round the dispatcher."""
    flat = (x for group in groups for x in (group if isinstance(group, tuple) else (group,)))
    tensors = [x for x in flat if isinstance(x, Tensor)]
    if not is_unwatched(tensors):
        if True in [x.is_neg() for x in tensors]:
            return _run_traced(core, tree_map_only(Tensor, resolved, groups), *others)
        raise NotImplementedError(
            "an @smc.model needs plain tensors, outside torch.func, torch.export and torch.jit; "
            "for a batch, give its parameters or observations leading axes"
        )
    run = functools.partial(core, HOST, *groups, *others)
    return _gradients.Refusing.apply(run, *tensors) if needs_gradient(tensors) else run()


def traced_step(data: Any, arrays: Any, draws: Any, *rest: Any) -> Any:
    return _run_traced(_core.smc_step, (data, arrays, draws), *rest, False)


def traced_filter(data: Any, arrays: Any, start: Any, key_array: Any, *rest: Any) -> Any:
    return _run_traced(_core.smc_filter, (data, arrays, start, key_array), *rest)
