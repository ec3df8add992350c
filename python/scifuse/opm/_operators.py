"""The outer-product mean and its gradients as torch operators, and their places in autograd.

Both take the ten arrays of the core (the alignment, the mask and the weights), then its options,
and last the ranges of rows and columns to compute, which are all by default.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from scifuse import _core
from scifuse._adapters import torch as adapter
from scifuse.opm._options import WEIGHTS

_ARRAYS = "Tensor msa, Tensor? mask, " + "".join(
    f"Tensor{'?' * name.endswith('bias')} {name}, " for name in WEIGHTS
)
_OPTIONS = (
    "str convention, float norm_eps, float count_eps, str? autocast, bool allow_tf32, "
    "bool allow_int8, int path"
)
_RANGES = "SymInt[]? rows=None, SymInt[]? columns=None"
_NO_SECOND_ORDER = "scifuse's outer-product mean has no second derivatives"

# Told of each forward pass. Only here can a compiled model's be seen.
observers: list[Callable[[], None]] = []


class Part(NamedTuple):
    """One rank's pairs. Until the backward pass it holds only its own shard of the alignment."""

    ranges: tuple[Any, Any]  # (begin, end) of the rows, and of the columns
    shard: Tensor
    gather: Callable[[Tensor], Tensor]


def run(
    arrays: tuple[Any, ...],
    options: tuple[Any, ...],
    residual: Tensor | None,
    inplace: bool = False,
    kept: Tensor | None = None,
    rows: Any = None,
    columns: Any = None,
) -> Any:
    for observe in observers:
        observe()
    host = adapter.HOST
    if residual is None or (residual.is_contiguous() and residual.data_ptr() % 16 == 0):
        return _core.outer_product_mean(
            host, arrays, options, residual, inplace, kept, rows, columns
        )
    dense = residual.clone(memory_format=torch.contiguous_format)
    _core.outer_product_mean(host, arrays, options, dense, True, kept, rows, columns)
    return residual.copy_(dense) if inplace else dense


def _forward(*given: Any) -> tuple[Tensor, Tensor]:
    kept = given[0].new_empty(given[18], dtype=torch.uint8)
    return run(given[:10], given[11:18], given[10], False, kept, *given[19:]), kept


def pair_shape(msa: Tensor, rows: Any = None, columns: Any = None) -> list[int]:
    return [msa.shape[-2] if span is None else span[1] - span[0] for span in (rows, columns)]


def batch_shape(msa: Tensor, mask: Tensor | None) -> tuple[int, ...]:
    return tuple(torch.broadcast_shapes(msa.shape[:-3], () if mask is None else mask.shape[:-2]))


def _fake_forward(msa: Tensor, mask: Tensor | None, *rest: Any) -> tuple[Tensor, Tensor]:
    out_weight, residual, autocast = rest[6], rest[8], rest[12]
    shape = (*batch_shape(msa, mask), *pair_shape(msa, *rest[17:]), out_weight.shape[0])
    dtype = adapter.DTYPES.get(autocast, msa.dtype) if residual is None else residual.dtype
    return msa.new_empty(shape, dtype=dtype), msa.new_empty(rest[16], dtype=torch.uint8)


forward = adapter.define(
    f"outer_product_mean({_ARRAYS}Tensor? residual, {_OPTIONS}, SymInt kept_bytes, {_RANGES})"
    " -> (Tensor, Tensor)",
    _forward,
    _fake_forward,
)


def _backward(gradient: Tensor, kept: Tensor | None, *given: Any) -> list[Tensor]:
    return _core.outer_product_mean_backward(
        adapter.HOST, given[:10], given[10:17], gradient, given[17], kept, *given[18:]
    )


def _fake_backward(gradient: Tensor, kept: Tensor | None, *given: Any) -> list[Tensor]:
    msa, mask, *weights = given[:10]
    inputs = (msa.expand(*batch_shape(msa, mask), *msa.shape[-3:]), *weights)
    return [x.new_empty(x.shape) for x, wanted in zip(inputs, given[17], strict=True) if wanted]


backward = adapter.define(
    f"outer_product_mean_backward(Tensor gradient, Tensor? kept, {_ARRAYS}{_OPTIONS},"
    f" bool[] wanted, {_RANGES}) -> Tensor[]",
    _backward,
    _fake_backward,
)


def _gradients(ctx: Any, gradient: Tensor | None, *_: Any) -> tuple[Tensor | None, ...]:
    """Of the ten arrays and the residual, and then None for each other input."""
    needs = ctx.needs_input_grad
    if gradient is None:
        return (None,) * len(needs)
    tensors = [adapter.resolved(gradient), *ctx.saved_tensors]
    wanted = [needs[0], *needs[2:10]]
    if ctx.gather and any(wanted):
        # DTensor's collectives would cut the graph, and the second derivatives be zero silently.
        if torch.is_grad_enabled():
            raise NotImplementedError(f"{_NO_SECOND_ORDER}, so DTensors cannot take create_graph")
        tensors[2] = ctx.gather(tensors[2])
    call = _backward if adapter.can_skip_dispatcher(tensors) else backward
    found = iter(call(*tensors, *ctx.options, wanted, *ctx.ranges) if any(wanted) else ())
    msa, *weights = (next(found) if want else None for want in wanted)
    mask = None
    if needs[1]:
        message = "scifuse's outer-product mean has no gradient for the mask; detach it"
        mask = adapter.missing_gradient(gradient, tensors[3].shape, message)
    return msa, mask, *weights, gradient if needs[10] else None, *(None,) * (len(needs) - 11)


def _save(
    ctx: Any,
    kept: Tensor | None,
    arrays: tuple[Any, ...],
    options: tuple[Any, ...],
    ranges: tuple[Any, ...] = (),
    gather: Callable[[Tensor], Tensor] | None = None,
) -> None:
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(kept, *arrays)
    ctx.options, ctx.ranges, ctx.gather = options, ranges, gather


def _refuse_second_order(ctx: Any, gradients: list[Tensor | None]) -> tuple[Any, ...]:
    given = next((gradient for gradient in gradients if gradient is not None), None)
    of_tensors = adapter.refuse_gradients(ctx, given, _NO_SECOND_ORDER)[:12]
    return *of_tensors, *(None,) * (len(ctx.needs_input_grad) - 12)


def _save_forward(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    """The same as `Eager` saves, since a checkpoint may run the one and repeat with the other."""
    keeps = isinstance(inputs[18], torch.SymInt) or inputs[18] > 0
    _save(ctx, output[1] if keeps else None, inputs[:10], inputs[11:18], inputs[19:])


torch.library.register_autograd(forward, _gradients, setup_context=_save_forward)
torch.library.register_autograd(backward, _refuse_second_order, setup_context=adapter.save_shapes)


class Eager(torch.autograd.Function):
    """The same outside the dispatcher, which is slower and cannot write into the residual."""

    @staticmethod
    def forward(ctx: Any, *given: Any) -> Any:
        arrays, (residual, options, inplace, kept_bytes, part) = given[:10], given[10:]
        kept = arrays[0].new_empty(kept_bytes, dtype=torch.uint8) if kept_bytes else None
        if part is None:
            result = run(arrays, options, residual, inplace, kept)
            _save(ctx, kept, arrays, options)
        else:
            result = run(arrays, options, residual, inplace, kept, *part.ranges)
            _save(ctx, kept, (part.shard, *arrays[1:]), options, part.ranges, part.gather)
        if inplace:
            ctx.mark_dirty(residual)
        return result

    backward = staticmethod(_gradients)
