"""Makes a filter's log-likelihood differentiable, for torch."""

import dataclasses
from typing import Any

import torch
from torch import Tensor

from scifuse._adapters.torch import define, is_capturing, missing_gradient
from scifuse.smc._inputs import Input, read
from scifuse.smc._linear_gaussian import NAMES, RANKS, LinearGaussian
from scifuse.smc._model import parameters_of
from scifuse.smc._result import FilterResult
from scifuse.smc._run import DEFAULTS, Run
from scifuse.smc._score import scores, when_any

_SETTINGS = ("scheme", "ess_threshold", "replicates", "first_filter", "common_noise", "dtype")


def _estimate(log_likelihood: Tensor, gradient: Tensor, *problem: Any) -> list[Tensor]:
    """The arguments are those of `scores`. A CUDA graph cannot look at values."""
    capturing = is_capturing(log_likelihood.device)
    when = (lambda _, compute, __: compute()) if capturing else when_any
    return list(scores(*problem, log_likelihood, gradient, when).values())  # type: ignore[call-arg]


def _run_built_in(
    log_likelihood: Tensor, gradient: Tensor, tensors: Any, *rest: Any
) -> list[Tensor]:
    wanted, varying, before, size, number, *options = rest
    *arrays, observations, inputs, _, key = tensors
    model = LinearGaussian(
        **dict(zip(NAMES, arrays, strict=True)),
        time_varying=[NAMES[k] for k in varying],
        starts_before_data=before,
    )
    settings = DEFAULTS | dict(zip(_SETTINGS, options, strict=True))
    settings |= {"key": number if key is None else key, "device": log_likelihood.device}
    names = [NAMES[k] for k in wanted]
    data = (observations, inputs, None)
    found = _estimate(log_likelihood, gradient, model, names, data, settings, size)
    return [own.clone(memory_format=torch.contiguous_format) for own in found]  # share no memory


def _fake_built_in(
    log_likelihood: Tensor, gradient: Tensor, tensors: Any, *rest: Any
) -> list[Tensor]:
    wanted, varying = rest[:2]
    shapes = [tensors[k].shape[-RANKS[NAMES[k]] - (k in varying) :] for k in wanted]
    return [gradient.new_empty((*log_likelihood.shape, *shape)) for shape in shapes]


# An operator, so that torch.compile can keep the built-in model's backward pass in its graph.
_built_in = define(
    "smc_score(Tensor log_likelihood, Tensor gradient, Tensor?[] tensors, int[] wanted, "
    "int[] varying, bool starts_before_data, SymInt[] size, SymInt key, str scheme, "
    "float ess_threshold, SymInt? replicates, SymInt first_filter, bool common_noise, str dtype) "
    "-> Tensor[]",
    _run_built_in,
    _fake_built_in,
)


@dataclasses.dataclass
class _Call:
    """What the backward pass needs besides tensors."""

    model: Any
    names: tuple[str, ...]
    settings: dict[str, Any]
    size: list[int]
    key: int

    def gradients(
        self, log_likelihood: Tensor, gradient: Tensor, tensors: Any, wanted: list[int]
    ) -> Any:
        model, settings = self.model, self.settings
        if not isinstance(model, LinearGaussian):
            names, data = [self.names[k] for k in wanted], tensors[len(self.names) : -1]
            return _estimate(log_likelihood, gradient, model, names, data, settings, self.size)
        varying = [NAMES.index(name) for name in model.time_varying]
        options = [settings[name] for name in _SETTINGS]
        layout = (wanted, varying, model.starts_before_data, self.size, self.key)
        return _built_in(log_likelihood, gradient, list(tensors), *layout, *options)


class _Scored(torch.autograd.Function):
    """`tensors` are the parameters, the observations, the inputs, y_prev and the key."""

    @staticmethod
    def forward(ctx: Any, call: _Call, log_likelihood: Tensor, *tensors: Any) -> Tensor:
        ctx.call = call
        ctx.save_for_backward(log_likelihood, *tensors)
        return log_likelihood.clone()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        log_likelihood, *tensors = ctx.saved_tensors
        call, needed = ctx.call, ctx.needs_input_grad[2:]
        wanted = [k for k in range(len(call.names)) if needed[k]]
        if torch.is_grad_enabled():
            raise NotImplementedError("log_likelihood has no second derivative")
        found: list[Any] = [None] * len(tensors)
        for k, name in enumerate(("observations", "inputs", "y_prev"), len(call.names)):
            if needed[k]:
                message = f"log_likelihood has no gradient by {name}; detach them"
                found[k] = missing_gradient(gradient, tensors[k].shape, message)
        each = call.gradients(log_likelihood, gradient, tensors, wanted)
        for k, own in zip(wanted, each, strict=True):
            found[k] = own.sum_to_size(tensors[k].shape).to(tensors[k])
        return None, None, *found


def attach(result: FilterResult, run: Run, data: tuple[Any, Any, Any]) -> None:
    """`data` is as for `scores`, and the run began the series."""
    model, backend = run.model, run.backend
    built_in = isinstance(model, LinearGaussian)
    given = model._inputs if built_in else tuple(parameters_of(model).inputs)
    if True not in [own is not None and getattr(own.array, "requires_grad", 0) for own in given]:
        return

    def kept(own: Input | None) -> Any:
        """A tensor, which the caller cannot change unnoticed."""
        if own is None or not isinstance(own.array, Tensor):
            return backend.put(own, "float64")
        return own.array[...]  # torch.compile drops a gradient of a tensor that is passed twice

    # Those on the host have no gradient. Only the built-in model is made again from these.
    fixed = backend.parameters(model) if built_in else [None] * len(given)
    parameters = [
        kept(own) if own and isinstance(own.array, Tensor) else other
        for own, other in zip(given, fixed, strict=True)
    ]
    rest = [None if value is None else kept(read("data", value)) for value in data]
    if built_in:
        rest[:2] = kept(run.series), kept(run.controls)
    names = NAMES if built_in else tuple(own.name for own in given if own)
    call = _Call(model, names, dict(run.settings), list(result._size()), run.key[1])
    result._outputs["log_likelihood"] = _Scored.apply(
        call, result._outputs["log_likelihood"].detach(), *parameters, *rest, run.key[0]
    )
