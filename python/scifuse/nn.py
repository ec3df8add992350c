"""PyTorch modules."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from scifuse import _core
from scifuse._adapters.torch import HOST
from scifuse.opm._options import KEEP_BYTES, allows_int8
from scifuse.opm._torch import outer_product_mean
from scifuse.smc import _operators, _torch_stream
from scifuse.smc._inputs import split_key
from scifuse.smc._torch import agree, as_tensors

__all__ = ["OuterProductMean", "ParticleFilterStep"]


_PLAIN_FORWARDS = (nn.Linear.forward, nn.LayerNorm.forward)
_STEP_INPUTS = ("particles", "log_weights", "observation", "A", "C")


class ParticleFilterStep(nn.Module):
    """Predicts, weights and resamples a bootstrap filter for `x' = A x + w`, `y = C x' + v`.

    `process_noise` and `obs_noise` are the standard deviations of `w` and `v`, and are read at
    every call.
    """

    A: Tensor
    C: Tensor

    def __init__(self, state_dim: int, obs_dim: int, num_particles: int) -> None:
        super().__init__()
        self.state_dim = state_dim
        self.obs_dim = obs_dim
        self.num_particles = num_particles
        self.register_buffer("A", torch.eye(state_dim) * 0.9)
        self.register_buffer("C", torch.randn(obs_dim, state_dim) / 2)
        self.process_noise: float | Tensor = 0.1
        self.obs_noise: float | Tensor = 0.5

    def forward(
        self, particles: Tensor, log_weights: Tensor, observation: Tensor, key: Any = None
    ) -> tuple[Tensor, Tensor]:
        """Takes `[..., P, D]`, `[..., P]` and `[..., O]`; returns new particles and log-weights.

        Without a key, the noise is `randn_like(particles)` and then one `rand` for each filter,
        from torch's generator. With one (an integer, or a tensor of one) the kernel draws its own,
        which is faster; each call then needs a new key.
        """
        if not is_dynamo_compiling() and (
            found := _STEP.forward(self, particles, log_weights, observation, key)
        ):
            return found

        A, C, process_noise, obs_noise = self.A, self.C, self.process_noise, self.obs_noise
        given = (particles, log_weights, observation, A, C)
        if not agree(given, A.dtype):
            particles, log_weights, observation, A, C = as_tensors(_STEP_INPUTS, given, A)
        (Q, process_noise), (R, obs_noise) = _noise(process_noise, A), _noise(obs_noise, C)
        data, arrays = (particles, log_weights, observation, None), (A, C, Q, R, None, None, None)
        key_array, number = split_key(0 if key is None else key)
        draws = _torch_stream.draw(*data[:3]) if key is None else (None, None)
        options = (process_noise, obs_noise, True, False)
        outputs = _operators.step(data, arrays, (*draws, key_array), (number, 0, 0, False), options)
        return outputs[0], outputs[1]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A module's own call is a tenth of a small step's time.
        if not is_dynamo_compiling() and (found := _STEP.call(self, args, kwargs)):
            return found
        return super().__call__(*args, **kwargs)

    def extra_repr(self) -> str:
        return f"{self.state_dim}, {self.obs_dim}, {self.num_particles}"


def _hooks(names: Iterable[str]) -> list[str]:
    """Found by name, so that a kind which a later torch adds is not skipped."""
    return [name for name in names if name.endswith("_hooks") and "state_dict" not in name]


_MODULES = vars(nn.modules.module)
_STEP = _core.ModuleStep(
    HOST,
    ParticleFilterStep.forward,
    _hooks(vars(nn.Module())),
    [_MODULES[name] for name in _hooks(_MODULES)],
    _torch_stream.for_core,
)


def _noise(deviation: Any, matrix: Tensor) -> tuple[Tensor | None, float]:
    """A covariance for the rows of `matrix`, or else one standard deviation for them all."""
    if not isinstance(deviation, Tensor):
        return None, float(deviation)
    return torch.diag(deviation.to(matrix).square().expand(matrix.shape[-2])), 1.0


class OuterProductMean(nn.Module):
    """Turns an alignment into an update of the pair representation.

    The options are those of `scifuse.outer_product_mean`, and are attributes too.
    """

    # A module that 0.1.0 pickled lacks these.
    precision = "full"
    keep_bytes = KEEP_BYTES

    def __init__(
        self,
        msa_dim: int,
        pair_dim: int,
        hidden_dim: int = 32,
        convention: str = "per_residue",
        *,
        precision: str = "full",
        keep_bytes: int = KEEP_BYTES,
    ) -> None:
        super().__init__()
        _core.check_convention(convention)
        allows_int8(precision)
        self.convention = convention
        self.precision = precision
        self.keep_bytes = keep_bytes
        self.count_eps = 1e-3
        self.layer_norm = nn.LayerNorm(msa_dim)
        self.proj_a = nn.Linear(msa_dim, hidden_dim)
        self.proj_b = nn.Linear(msa_dim, hidden_dim)
        self.out_proj = nn.Linear(hidden_dim**2, pair_dim)

    def forward(
        self,
        msa_repr: Tensor,
        msa_mask: Tensor | None = None,
        *,
        residual: Tensor | None = None,
        inplace: bool = False,
    ) -> Tensor:
        """Takes `[..., S, N, msa_dim]` and `[..., S, N]`; returns `[..., N, N, pair_dim]`."""
        layers: Any = self._modules
        weights: tuple[Any, ...] = ()
        for name in ("layer_norm", "proj_a", "proj_b", "out_proj"):
            layer = layers[name]
            attributes = layer.__dict__
            # Only the parameters are used, so a wrapper's own forward would be skipped silently.
            if type(layer).forward not in _PLAIN_FORWARDS or "forward" in attributes:
                raise TypeError(
                    f"{name} is a {type(layer).__name__}; expected torch's own layer and forward"
                )
            store = layer._parameters
            if "weight" in store and "bias" in store:  # without the module's slow look-up
                weights += (store["weight"], store["bias"])
                continue
            if layer._forward_pre_hooks and ("weight" in attributes or "bias" in attributes):
                raise TypeError(
                    f"{name}'s weight is computed by a hook, which would not run; use "
                    "prune.remove, or torch.nn.utils.parametrizations"
                )
            weights += (layer.weight, layer.bias)
        options = (
            self.convention,
            layers["layer_norm"].eps,
            self.count_eps,
            allows_int8(self.precision),
        )
        result: Tensor = outer_product_mean(
            (msa_repr, msa_mask, *weights, residual), options, inplace, self.keep_bytes
        )
        return result

    def extra_repr(self) -> str:
        return f"convention={self.convention!r}"
