"""The step as a torch operator, and its gradient."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from scifuse import _core
from scifuse._adapters import torch as torch_adapter


def _run(*arguments: Any) -> tuple[Tensor, ...]:
    outputs = _core.smc_step(torch_adapter.host(arguments[0]), *arguments)
    return tuple(outputs[0].new_empty(0) if output is None else output for output in outputs)


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    particles, (likelihood, ancestors) = arguments[0], arguments[-2:]
    own_ranks = (2, 1, 1, 2, 2, 2, 2, None, None, 2, 0)
    batch = torch.broadcast_shapes(
        *(
            tensor.shape[: tensor.ndim - rank]
            for tensor, rank in zip(arguments, own_ranks, strict=False)
            if tensor is not None and rank is not None
        )
    )
    slots = (*batch, particles.shape[-2])
    return (
        particles.new_empty((*slots, particles.shape[-1])),
        particles.new_empty(slots),
        particles.new_empty(batch, dtype=torch.float64) if likelihood else particles.new_empty(0),
        particles.new_empty(slots, dtype=torch.int32) if ancestors else particles.new_empty(0),
    )


_step = torch_adapter.define(
    "smc_step(Tensor particles, Tensor log_weights, Tensor observation, Tensor A, Tensor C, "
    "Tensor? Q, Tensor? R, float process_noise, float obs_noise, "
    "Tensor? normals, Tensor? uniform, Tensor? key_array, "
    "SymInt key, SymInt t, SymInt first_filter, bool common_noise, bool predict, "
    "bool want_likelihood, bool want_ancestors) -> (Tensor, Tensor, Tensor, Tensor)",
    _run,
    _fake,
)


def call(
    inputs: Sequence[Any],
    scales: tuple[float, float],
    draws: tuple[Any, Any, Any],
    options: tuple[int, int, int, bool, bool],
    want_likelihood: bool,
) -> tuple[Any, ...]:
    """Runs the step. The groups of arguments follow the operator's schema, a line each."""
    if torch_adapter.can_skip_dispatcher((*inputs, *draws)):
        host = torch_adapter.host(inputs[0])
        return _core.smc_step(host, *inputs, *scales, *draws, *options, want_likelihood, False)
    want_ancestors = torch_adapter.needs_gradient(inputs)
    return tuple(_step(*inputs, *scales, *draws, *options, want_likelihood, want_ancestors))


def _add_up_offspring(gradient: Tensor, ancestors: Tensor) -> Tensor:
    particles, size = gradient.shape[-2:]
    rows = gradient.reshape(-1, size)
    first = torch.arange(0, len(rows), particles, device=rows.device)
    index = (ancestors.reshape(-1, particles) + first[:, None]).flatten()
    total = gradient.new_zeros(gradient.shape)
    # Each device's choice is the one that adds in a fixed order.
    if total.is_cuda:
        total.view(-1, size).index_put_((index,), rows, accumulate=True)
    else:
        total.view(-1, size).index_add_(0, index, rows)
    return total


# An operator of its own, so that a compiler does not turn it into atomic additions.
_sum_offspring = torch_adapter.define(
    "sum_offspring(Tensor gradient, Tensor ancestors) -> Tensor",
    _add_up_offspring,
    lambda gradient, ancestors: gradient.new_empty(gradient.shape),
)
torch.library.register_autograd(
    _sum_offspring,
    lambda ctx, total: (total.take_along_dim(ctx.saved_tensors[0].long()[..., None], -2), None),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(inputs[1]),
)

_PARTICLES, _A, _Q, _PREDICT = 0, 3, 5, 16


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.set_materialize_grads(False)
    ctx.mark_non_differentiable(output[1], output[3], *([] if inputs[-2] else [output[2]]))
    ctx.predict = inputs[_PREDICT]
    ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]
    particles, A = inputs[_PARTICLES], inputs[_A]
    ctx.save_for_backward(output[3], A, particles if A.requires_grad else None)


def _backward(ctx: Any, resampled: Tensor | None, *others: Any) -> tuple[Tensor | None, ...]:
    """The ancestors are held fixed, so the weights and all that sets them get no gradient."""
    ancestors, A, particles = ctx.saved_tensors
    needed, shapes, likelihood = ctx.needs_input_grad, ctx.shapes, others[1]
    if likelihood is not None:
        message = "log_likelihood has no gradient: differentiating through resampling is biased"
        missing = torch_adapter.missing_gradient(likelihood, A.new_empty(()), message)
        return tuple(missing.expand(s) if n else None for s, n in zip(shapes, needed, strict=True))

    gradients: list[Tensor | None] = [None] * len(needed)
    if resampled is None:
        return tuple(gradients)
    predicted = _sum_offspring(resampled, ancestors)
    with torch.autocast(predicted.device.type, enabled=False):
        if needed[_PARTICLES]:
            before = predicted @ A if ctx.predict else predicted
            gradients[_PARTICLES] = before.sum_to_size(shapes[_PARTICLES])
        if needed[_A] and ctx.predict:
            gradients[_A] = (predicted.mT @ particles).sum_to_size(shapes[_A])
    if needed[_Q] and ctx.predict:
        message = "the step has no gradient for the process noise; detach Q or process_noise"
        missing = torch_adapter.missing_gradient(resampled, A.new_empty(()), message)
        gradients[_Q] = missing.expand(shapes[_Q])
    return tuple(gradients)


torch.library.register_autograd(_step, _backward, setup_context=_save)
