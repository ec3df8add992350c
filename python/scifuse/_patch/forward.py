"""The forward pass of a patched module: ours where that is the same, and otherwise its own."""

import functools
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from scifuse._adapters import torch as adapter
from scifuse._patch import obstacles
from scifuse._patch.calls import Call
from scifuse._patch.models import Known
from scifuse.opm._torch import outer_product_mean

# Told of each call that a model's own code serves, and why.
observers: list[Callable[[str], None]] = []


@adapter.constant_when_compiled
def _announce(model: str, reason: str) -> bool:
    message = f"{model}'s own outer-product mean ran, because {reason}"
    for observe in observers:
        observe(message)
    warnings.warn(f"scifuse: {message}", stacklevel=1)
    return True


def _weights(layers: list[Any]) -> tuple[Tensor | None, ...]:
    """In the order of `OpmWeights`. Read at each call, since FSDP and others swap them."""
    pairs = [(layer.weight, layer.bias) for layer in layers]
    if len(pairs) == 3:
        weight, bias = pairs[1]
        halves = zip(weight.chunk(2), (None, None) if bias is None else bias.chunk(2), strict=True)
        pairs[1:2] = halves
    return (*pairs[0], *pairs[1], *pairs[2], *pairs[3])


def _serve(call: Call, weights: tuple[Any, ...], norm_eps: float) -> Tensor:
    msa, autocast = call.msa, call.autocast
    if autocast is None and weights[0].dtype is not msa.dtype:
        autocast = msa.dtype  # only so does the operator take a float32 norm beside 16 bits
    values = (msa, call.mask, *weights, None)
    options = (call.convention, float(norm_eps), float(call.count_eps), False)
    if autocast is adapter.autocast_type(msa):
        result: Tensor = outer_product_mean(values, options, False, call.keep_bytes)
    else:
        with torch.autocast(msa.device.type, autocast, enabled=autocast is not None):
            result = outer_product_mean(values, options, False, call.keep_bytes)
    return result.to(call.result_type)


def replacement(known: Known) -> Callable[..., Any]:
    model = known.model

    @functools.wraps(known.cls.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # Hooks and adapters can arrive at any time, so every call looks for them.
        reason = obstacles.in_module(self, known)
        if reason is None:
            call = model.read(self, *args, **kwargs)
            layers = [self._modules[name] for name in model.layers]
            weights = _weights(layers)
            reason = obstacles.in_call(call, weights)
            if reason is None:
                return _serve(call, weights, layers[0].eps)
        _announce(model.name, reason)
        return known.cls.forward(self, *args, **kwargs)

    return forward
