"""torch tensors, and the library that holds our operators."""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.autograd import forward_ad

from scifuse import _core
from scifuse._adapters import numpy as numpy_adapter

DTYPES = {
    name: getattr(torch, name)
    for name in ("float16", "bfloat16", "float32", "float64", "uint8", "int32", "int64")
}
_PLAIN = frozenset((Tensor, torch.nn.Parameter, type(None)))
HOST = _core.TorchHost(torch)
Function = TypeVar("Function")
_library = torch.library.Library("scifuse", "DEF")


xp = torch


def matmul(a: Tensor, b: Tensor) -> Tensor:
    """In float64, which neither autocast nor TF32 rounds."""
    return (a.double() @ b.double()).to(a.dtype)


def astype(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to(dtype)


def take_along(tensor: Tensor, index: Tensor, axis: int) -> Tensor:
    return tensor.take_along_dim(index.long(), axis)


def define(schema: str, run: Callable[..., Any], fake: Callable[..., Any]) -> Any:
    name = _library.define(schema)
    _library.impl(name, run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"scifuse::{name}", fake, lib=_library)
    return getattr(torch.ops.scifuse, name).default


def constant_when_compiled(function: Function) -> Function:
    """The mark of `torch.compiler.assume_constant_result`, which takes a second to import."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def needs_gradient(tensors: Sequence[Tensor | None]) -> bool:
    return torch.is_grad_enabled() and True in [t is not None and t.requires_grad for t in tensors]


def may_need_gradient(tensors: Sequence[Tensor | None]) -> bool:
    """For a call through the dispatcher. Under `vmap`, or in a program that is recorded to run
    later, tensors do not show it."""
    if not torch.compiler.is_compiling() or torch.compiler.is_exporting():
        return True
    return needs_gradient(tensors) or torch._C._are_functorch_transforms_active()


def are_plain(tensors: Sequence[Tensor | None]) -> bool:
    return False not in [type(tensor) in _PLAIN for tensor in tensors]


def is_transformed() -> bool:
    return forward_ad._current_level >= 0 or torch._C._are_functorch_transforms_active()


def is_unwatched(tensors: Sequence[Tensor | None], by_autograd: bool = False) -> bool:
    """Whether no tracer, transform, subclass or lazy sign needs the dispatcher."""
    if torch.compiler.is_compiling():
        return False
    if forward_ad._current_level >= 0 and any(
        t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors
    ):
        raise NotImplementedError("scifuse has no forward-mode derivatives")
    return HOST.is_unwatched(tensors, by_autograd)


def can_skip_dispatcher(tensors: Sequence[Tensor | None]) -> bool:
    """The dispatcher takes longer than the smallest kernels."""
    return is_unwatched(tensors, True)


def lasts(tensor: Tensor) -> bool:
    """One that was made under a tracer, a transform or a capture cannot serve a later call."""
    wrapped = type(tensor) is not Tensor or torch._C._functorch.is_functorch_wrapped_tensor(tensor)
    return not (wrapped or torch._C._is_tracing() or is_capturing(tensor.device))


def view_state(tensors: Sequence[Tensor]) -> Any:
    """All that views of them depend on, or None where a view must not be kept."""
    if not is_unwatched(tensors):
        return None
    return torch.is_grad_enabled(), [(t.data_ptr(), t.requires_grad) for t in tensors]


def resolved(tensor: Tensor) -> Tensor:
    """One whose memory holds its values. Autograd makes zeros and signs that are only flags."""
    return tensor.clone() if tensor.is_neg() or tensor._is_zerotensor() else tensor


def autocast_type(like: Tensor) -> torch.dtype | None:
    device = "cuda" if like.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else None


def cast(tensor: Tensor, device: Any, dtype: torch.dtype) -> Tensor:
    """Like `Tensor.to`, but a broadcast's repeats are not copied."""
    if torch.compiler.is_compiling() or tensor.requires_grad or all(tensor.stride()):
        return tensor.to(device, dtype)
    distinct = tensor[tuple(slice(None if stride else 1) for stride in tensor.stride())]
    return distinct.to(device, dtype).expand(tensor.shape)


def is_capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()


def from_host(array: Any, device: torch.device, dtype: torch.dtype | None) -> Tensor:
    """A NumPy array, or a JAX one, as a tensor."""
    if torch.compiler.is_compiling():
        return torch.from_numpy(array).to(device, dtype)
    distinct = numpy_adapter.distinct(np.asarray(array))
    if distinct.size == 1 and is_capturing(device):  # which an upload cannot be part of
        kind = torch.float64 if distinct.dtype.kind in "fV" else torch.int64
        number = torch.full(distinct.shape, distinct.item(), dtype=kind, device=device)
        return number.to(dtype).expand(array.shape)
    # A copy, since torch takes neither negative strides nor read-only memory.
    values = numpy_adapter.exported(distinct.copy())
    is_bfloat16 = isinstance(values, tuple)
    tensor = (
        torch.from_numpy(values[0]).view(torch.bfloat16)
        if is_bfloat16
        else torch.from_numpy(values)
    )
    return tensor.to(device, dtype).expand(array.shape)


def _refuse(gradient: Tensor, like: Tensor, message: str) -> Tensor:
    raise NotImplementedError(message)


# Stands for a gradient that we do not provide. It raises when it runs, not when it is traced, so a
# compiled forward pass still works.
_missing_gradient = define(
    "missing_gradient(Tensor gradient, Tensor like, str message) -> Tensor",
    _refuse,
    lambda gradient, like, message: torch.empty_like(like),
)


def missing_gradient(gradient: Tensor, shape: Any, message: str) -> Any:
    return _missing_gradient(gradient, gradient.new_empty(()), message).expand(shape)


def save_shapes(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
    ctx.set_materialize_grads(False)
    ctx.shapes = [x.shape if isinstance(x, Tensor) else None for x in inputs]


def refuse_gradients(ctx: Any, gradient: Tensor | None, message: str) -> tuple[Any, ...]:
    """A backward pass that is an error, after `save_shapes`."""
    if gradient is None:
        return (None,) * len(ctx.needs_input_grad)
    pairs = zip(ctx.shapes, ctx.needs_input_grad, strict=False)
    return tuple(
        missing_gradient(gradient, shape, message) if needed else None for shape, needed in pairs
    )
