"""Says why our operator might not do what a module's own code would. None means that it will."""

from typing import Any

import torch
from torch import nn

from scifuse import paths
from scifuse._adapters import torch as adapter
from scifuse._patch import models
from scifuse._patch.calls import Call

_SIXTEEN_BITS = (torch.float16, torch.bfloat16)


def of_unknown_class(cls: type) -> str:
    name = f"{cls.__module__}.{cls.__qualname__}"
    if name == "scifuse.nn.OuterProductMean":
        return "it is scifuse's own module already"
    for base in cls.__mro__[1:]:
        if issubclass(base, nn.Module) and (known := models.recognise(base)):
            return f"{name} changes the forward pass of {known.model.name}"
    return f"the source of {name} is not that of a known release"


def _has_hooks(layer: Any) -> bool:
    return bool(
        layer._forward_pre_hooks
        or layer._forward_hooks
        or layer._backward_pre_hooks
        or layer._backward_hooks
    )


def _in_layer(layer: Any, kind: str) -> str | None:
    """Only a layer's parameters are used, so it must do nothing else."""
    if models.kind_of_layer(type(layer)) != kind:
        return f"is a {type(layer).__name__}, which is not a known {kind}"
    if "forward" in layer.__dict__:
        return "has a forward of its own"
    if _has_hooks(layer):
        return "has hooks"
    if layer.__dict__.get("precision") is not None:
        return "sets its own precision"
    return None


def in_module(module: Any, known: models.Known) -> str | None:
    for name, method in known.methods.items():
        if name in module.__dict__ or getattr(known.cls, name) is not method:
            return f"its {name} has been replaced"
    kind = models.NORM
    for name in known.model.layers:
        if reason := _in_layer(module._modules.get(name), kind):
            return f"its {name} {reason}"
        kind = models.LINEAR
    scale = module._modules[known.model.layers[0]].weight
    return "its layer norm has no scale" if scale is None else None


@adapter.constant_when_compiled
def _on_gpu(index: int) -> str | None:
    try:
        paths.opm_paths(f"cuda:{index}")
    except (ValueError, RuntimeError) as unsupported:
        return str(unsupported)
    return None


def in_call(call: Call, weights: tuple[Any, ...]) -> str | None:
    msa, mask = call.msa, call.mask
    if call.obstacle:
        return call.obstacle
    if nn.modules.module._has_any_global_hook():
        return "there are hooks on all modules"
    if not adapter.are_plain((msa, mask, *weights)):
        return "an input or a weight is of a tensor subclass"
    if adapter.is_transformed():
        return "it is under torch.func or forward-mode differentiation"
    if weights[0].ndim != 1 or weights[2].shape != weights[4].shape:
        return "its layers have unusual shapes"
    if msa.ndim < 3 or 0 in msa.shape:
        return "the alignment is empty"
    if mask is not None and mask.shape[-2:] != msa.shape[-3:-1]:
        return "the mask does not have the alignment's rows and columns"
    if adapter.needs_gradient((mask,)):
        return "the mask needs a gradient"
    if call.autocast is None:
        # A 16-bit model may keep its layer norm in float32.
        checked = weights[2:] if msa.dtype in _SIXTEEN_BITS else weights
        if True in [w is not None and w.dtype is not msa.dtype for w in checked]:
            return "the alignment and the weights have different types"
    if msa.is_cuda:
        return _on_gpu(msa.device.index)
    return None if msa.is_cpu else f"it is on the device {msa.device.type}"
