"""The outer-product mean on torch tensors, and its operator."""

from typing import Any

import torch
from torch import Tensor

from scifuse import _core
from scifuse._adapters import first_tensor, type_name
from scifuse._adapters import numpy as numpy_adapter
from scifuse._adapters import torch as torch_adapter
from scifuse.opm import NAMES


def _tf32_allowed() -> bool:
    return bool(torch._C._get_fp32_precision_getter("cuda", "matmul") == "tf32")


def _run(msa: Tensor, mask: Tensor | None, *rest: Any) -> Any:
    convention, norm_eps, count_eps, autocast = rest[8:]
    return _core.outer_product_mean(
        torch_adapter.host(msa),
        msa,
        mask,
        rest[:8],
        convention,
        norm_eps,
        count_eps,
        autocast,
        msa.dtype is torch.float32 and _tf32_allowed(),
        None,
        None,
    )


def _fake(msa: Tensor, mask: Tensor | None, *rest: Any) -> Tensor:
    batch = torch.broadcast_shapes(msa.shape[:-3], () if mask is None else mask.shape[:-2])
    out_weight, autocast = rest[6], rest[-1]
    shape = (*batch, msa.shape[-2], msa.shape[-2], out_weight.shape[0])
    return msa.new_empty(shape, dtype=torch_adapter.DTYPES.get(autocast, msa.dtype))


_operator = torch_adapter.define(
    "outer_product_mean(Tensor msa, Tensor? mask, "
    + "".join(f"Tensor{'?' * name.endswith('bias')} {name}, " for name in NAMES)
    + "str convention, float norm_eps, float count_eps, str? autocast) -> Tensor",
    _run,
    _fake,
)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
    message = "scifuse's outer-product mean has no backward pass; it is for inference only"
    return torch_adapter.refuse_gradients(ctx, gradient, message)


torch.library.register_autograd(_operator, _backward, setup_context=torch_adapter.save_shapes)


def _as_tensors(values: tuple[Any, ...]) -> list[Any]:
    """Lists and integers take the type of the tensors that have one. The mask keeps its own."""
    like = first_tensor(values)
    floating = (
        value.dtype
        for value in (values[0], *values[2:])
        if isinstance(value, Tensor) and value.is_floating_point()
    )
    common = next(floating, torch.float64)
    tensors = []
    for name, value in zip(("msa", "mask", *NAMES), values, strict=True):
        tensor, declared = value, True
        if value is not None and not isinstance(value, Tensor):
            array = numpy_adapter.as_array(name, value)
            declared = numpy_adapter.declared_float(value, array) is not None
            tensor = torch_adapter.from_host(array, like.device, None)
        elif value is not None:
            declared = value.is_floating_point() or value.is_complex()
        keeps_type = declared or (name == "mask" and isinstance(value, Tensor))
        dtype = torch.float64 if name == "mask" else common
        tensors.append(tensor if keeps_type else torch_adapter.cast(tensor, None, dtype))
    return tensors


def outer_product_mean(
    msa: Any,
    mask: Any,
    weights: tuple[Any, ...],
    convention: str,
    norm_eps: float,
    count_eps: float,
) -> Any:
    tensors: Any = (msa, mask, *weights)
    direct = torch_adapter.can_skip_dispatcher(tensors)
    if not direct or msa is None or not msa.is_floating_point():
        tensors = _as_tensors(tensors)
        msa, direct = tensors[0], torch_adapter.can_skip_dispatcher(tensors)
    if msa is None:
        raise TypeError("msa is None; expected an array")

    autocast = None if msa.dtype is torch.float64 else torch_adapter.autocast_type(msa)
    if autocast is None:
        return (_run if direct else _operator)(*tensors, convention, norm_eps, count_eps, None)
    if msa.dtype is not autocast:
        msa = torch_adapter.cast(msa, None, torch.float32)
    options = (convention, norm_eps, count_eps, type_name(autocast))
    return (_run if direct else _operator)(msa, *tensors[1:], *options)
