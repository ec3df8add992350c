"""The backward passes of the filter's torch operators."""

from typing import Any

import torch
from torch import Tensor

from scifuse._adapters import torch as torch_adapter
from scifuse._adapters.torch import refuse_gradients, save_shapes
from scifuse.smc._result import BIASED, ONLY_LIKELIHOOD

Gradients = tuple[Tensor | None, ...]

# Places among the step's arguments.
_PARTICLES, _INPUTS, _A, _Q, _B, _STATE_OFFSET, _PREDICT = 0, 3, 4, 6, 8, 9, 20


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


def save_step(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    save_shapes(ctx, inputs, output)
    ctx.mark_non_differentiable(output[1], output[3], *([] if inputs[-2] else [output[2]]))
    ctx.predict = inputs[_PREDICT]
    particles = inputs[_PARTICLES] if inputs[_A].requires_grad else None
    ctx.save_for_backward(output[3], inputs[_A], particles, inputs[_B], inputs[_INPUTS])


def step(ctx: Any, resampled: Tensor | None, *others: Any) -> Gradients:
    """The ancestors are held fixed, so the weights and all that sets them get no gradient."""
    ancestors, A, particles, B, inputs = ctx.saved_tensors
    needed = ctx.needs_input_grad
    if others[1] is not None:
        return refuse_gradients(ctx, others[1], f"log_likelihood {BIASED}")
    gradients: list[Tensor | None] = [None] * len(needed)
    if resampled is None:
        return tuple(gradients)

    predicted = _sum_offspring(resampled, ancestors)
    rules = {_PARTICLES: lambda: predicted}
    if ctx.predict:
        message = "the step has no gradient for the process noise; detach Q or process_noise"
        rules = {
            _PARTICLES: lambda: predicted @ A,
            _A: lambda: predicted.mT @ particles,
            _STATE_OFFSET: lambda: predicted.sum(-2),
            _B: lambda: predicted.sum(-2)[..., None] * inputs[..., None, :],
            _INPUTS: lambda: (predicted.sum(-2)[..., None] * B).sum(-2),
            _Q: lambda: refuse_gradients(ctx, resampled, message)[_Q],
        }
    with torch.autocast(predicted.device.type, enabled=False):
        for place, rule in rules.items():
            if needed[place]:
                gradients[place] = rule().sum_to_size(ctx.shapes[place])
    return tuple(gradients)


def save_resample(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    ctx.save_for_backward(inputs[0])


def resample(ctx: Any, ancestors: Any, log_total: Tensor) -> Gradients:
    (log_weights,) = ctx.saved_tensors
    gradient = (log_total[..., None] * log_weights.softmax(-1)).sum_to_size(log_weights.shape)
    return (gradient.to(log_weights.dtype), *[None] * (len(ctx.needs_input_grad) - 1))


class Refusing(torch.autograd.Function):
    """Calls `run`, whose outputs depend on `tensors` but have no gradient."""

    @staticmethod
    def forward(ctx: Any, run: Any, *tensors: Tensor) -> Any:
        return tuple(run())

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise NotImplementedError(ONLY_LIKELIHOOD)


def filter(ctx: Any, gradients: list[Tensor | None]) -> Gradients:
    given = next((gradient for gradient in gradients if gradient is not None), None)
    return refuse_gradients(ctx, given, ONLY_LIKELIHOOD)
