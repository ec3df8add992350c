"""The outer-product mean on torch tensors."""

import itertools
import math
import operator
from typing import Any

import torch
from torch import Tensor

from scifuse import _core
from scifuse._adapters import first_tensor, type_name
from scifuse._adapters import numpy as numpy_adapter
from scifuse._adapters import torch as adapter
from scifuse.opm import _operators
from scifuse.opm._options import INPUTS, Options, check_keep_bytes, check_writable

_FLOATING = frozenset((torch.float16, torch.bfloat16, torch.float32, torch.float64))


# Both decide how the outer product is kept, so they are read once for both passes.
@adapter.constant_when_compiled
def _tf32_allowed() -> bool:
    return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")


@adapter.constant_when_compiled
def _preferred_path() -> int:
    return _core.preferred_opm_path()


@adapter.constant_when_compiled
def _fused_depth(gpu: int, products: torch.dtype, hidden: int, pair_channels: int) -> int:
    return _core.opm_fused_depth(gpu, type_name(products), hidden, pair_channels)


def _are_floating(tensors: tuple[Any, ...]) -> bool:
    for tensor in tensors:  # noqa: SIM110, as a generator takes twice as long
        if tensor is not None and tensor.dtype not in _FLOATING:
            return False
    return True


def _as_tensors(values: tuple[Any, ...]) -> tuple[Any, ...]:
    """Lists and integers take the type of the tensors that have one. The mask keeps its own."""
    like = first_tensor(values)
    floating = (
        value.dtype
        for value in (values[0], *values[2:])
        if isinstance(value, Tensor) and value.is_floating_point()
    )
    common = next(floating, torch.float64)
    tensors = []
    for name, value in zip(INPUTS, values, strict=True):
        tensor, declared = value, True
        if value is not None and not isinstance(value, Tensor):
            array = numpy_adapter.as_array(name, value)
            declared = numpy_adapter.declared_float(value, array) is not None
            tensor = adapter.from_host(array, like.device, None)
        elif value is not None:
            declared = value.is_floating_point() or value.is_complex()
        keeps_type = declared or (name == "mask" and isinstance(value, Tensor))
        dtype = torch.float64 if name == "mask" else common
        tensors.append(tensor if keeps_type else adapter.cast(tensor, None, dtype))
    return tuple(tensors)


def _room_to_keep(
    arrays: tuple[Any, ...], dtype: torch.dtype, keep_bytes: int, ranges: tuple[Any, ...]
) -> int:
    """Bytes that hold the outer product as any path pads it, or 0 if it is not worth keeping.

    A traced call must know this from symbolic sizes, so it cannot ask the core's plan, which keeps
    nothing unless it fits.
    """
    msa, mask, hidden, out_weight = arrays[0], arrays[1], arrays[4], arrays[8]
    check_keep_bytes(keep_bytes)
    matrices = [own is not None and own.ndim == 2 for own in (hidden, out_weight)]
    if False in matrices or msa.ndim < 3 or dtype not in _FLOATING:
        return 0  # the core names the argument
    depth, H = msa.shape[-3], hidden.shape[0]
    # Only W's gradient needs it, a shallow one is cheap, and float16 cannot hold it.
    if not out_weight.requires_grad or depth <= 64 or (msa.is_cuda and dtype is torch.float16):
        return 0
    if msa.is_cuda:
        # Unlike `int`, this makes a symbolic size a constant.
        widths = operator.index(H), operator.index(out_weight.shape[0])
        if depth <= _fused_depth(msa.device.index, dtype, *widths):
            return 0
    batches = (msa.shape[:-3][::-1], () if mask is None else mask.shape[:-2][::-1])
    items = math.prod([max(a, b) for a, b in itertools.zip_longest(*batches, fillvalue=1)])
    rows, columns = _operators.pair_shape(msa, *ranges)
    pairs = items * ((rows + 31) // 32 * 32) * ((columns + 7) // 8 * 8 + columns // 128)
    if msa.is_cuda:
        size: int = pairs * ((H + 15) // 16 * 16) ** 2 * dtype.itemsize
    else:
        size = pairs * H**2 * max(dtype.itemsize, 4)
    return size if size <= keep_bytes else 0


def _may_overwrite(residual: Tensor) -> bool:
    """Autograd may refuse to change a leaf or a view, and a checkpoint may stop computing again
    once the inputs are saved. Either must happen before the residual is changed."""
    is_special = residual._is_view() or (residual.is_leaf and residual.requires_grad)
    return not is_special and torch._C._current_graph_task_id() < 0


def outer_product_mean(
    values: tuple[Any, ...],
    options: Options,
    inplace: bool,
    keep_bytes: int,
    part: _operators.Part | None = None,
) -> Any:
    """`values` has an entry for each of `INPUTS`."""
    msa, residual = values[0], values[-1]
    if inplace:
        check_writable(residual, isinstance(residual, Tensor) and residual.is_floating_point())
    unwatched = adapter.is_unwatched(values)
    if not unwatched or not _are_floating((msa, *values[2:])):
        values = _as_tensors(values)
        msa, residual, unwatched = values[0], values[-1], adapter.is_unwatched(values)
    if msa is None:
        raise TypeError("msa is None; expected an array")

    autocast = None if msa.dtype is torch.float64 else adapter.autocast_type(msa)
    if autocast is not None and msa.dtype is not autocast:
        msa = adapter.cast(msa, None, torch.float32)
    arrays = (msa, *values[1:-1])
    # Asking for the class would import torch.distributed.tensor, which takes a second.
    if not unwatched and True in [hasattr(value, "device_mesh") for value in values]:
        import scifuse.opm._sharded as sharded

        return sharded.outer_product_mean((*arrays, residual), options, inplace, keep_bytes)
    convention, norm_eps, count_eps, int8 = options
    name = None if autocast is None else type_name(autocast)
    tf32 = msa.dtype is torch.float32 and _tf32_allowed()
    settings = (convention, norm_eps, count_eps, name, tf32, int8, _preferred_path())

    training = adapter.needs_gradient(values)
    rows, columns = ranges = (None, None) if part is None else part.ranges
    if unwatched and not training:
        result = _operators.run(arrays, settings, residual, inplace, None, rows, columns)
        if inplace:
            torch.autograd.graph.increment_version(residual)
        return result
    keeps = training and not int8
    room = _room_to_keep(arrays, autocast or msa.dtype, keep_bytes, ranges) if keeps else 0
    if not unwatched:
        result = _operators.forward(*arrays, residual, *settings, room, rows, columns)[0]
    elif inplace and _may_overwrite(residual):
        return _operators.Eager.apply(*arrays, residual, settings, True, room, part)
    else:
        result = _operators.Eager.apply(*arrays, residual, settings, False, room, part)
    return residual.copy_(result) if inplace else result
