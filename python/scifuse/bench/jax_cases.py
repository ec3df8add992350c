"""Calls from JAX, under `jit`, beside the same calls from PyTorch. Both are wall time."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import torch

import scifuse
from scifuse import smc
from scifuse._adapters import type_name
from scifuse.bench.smc_cases import has_jax
from scifuse.bench.timing import Candidate, Candidates
from scifuse.nn import OuterProductMean
from scifuse.opm._options import WEIGHTS

_LENGTH = 100  # of a series


class _FromJax:
    device: ClassVar[str] = "cuda"
    targets: ClassVar[dict[str, float | None]] = {"jit": 0.91, "vmap over keys": 0.91, "scan": 0.91}

    def candidates(self) -> tuple[Candidates, Candidates]:
        return self._candidates() if has_jax(self.device) else ({}, {})

    def _candidates(self) -> tuple[Candidates, Candidates]:
        raise NotImplementedError


def jitted(function: Callable[..., Any], *arguments: Any, repeats: int = 1) -> Candidate:
    """On copies of the tensors among `arguments`, on their kind of device."""
    import jax

    def copied(x: Any) -> Any:
        if not torch.is_tensor(x):
            return x
        device = jax.devices("gpu" if x.is_cuda else "cpu")[0]
        return jax.device_put(x.detach().float().cpu().numpy(), device).astype(type_name(x.dtype))

    call = functools.partial(jax.jit(function), *jax.tree.map(copied, arguments))
    return Candidate(call, repeats, jax.block_until_ready)


@dataclasses.dataclass(frozen=True)
class JaxFilterCase(_FromJax):
    kind: str  # "step" or "series"
    filters: int
    particles: int
    state: int = 4

    @property
    def name(self) -> str:
        return f"jax {self.kind} {self.filters} x {self.particles}, D={self.state}"

    def _candidates(self) -> tuple[Candidates, Candidates]:
        import jax

        D, eye = self.state, torch.eye(self.state, device=self.device)
        C, R = eye[: D // 2].clone(), eye[: D // 2, : D // 2].clone()
        model = smc.LinearGaussian(
            A=0.9 * eye, C=C, Q=eye / 4, R=R, initial_mean=0 * eye[0], initial_cov=eye
        )
        y = torch.randn(self.filters, _LENGTH, D // 2, device=self.device)
        x = torch.randn(self.filters, self.particles, D, device=self.device)

        def step(key: Any, model: Any, x: Any, log_w: Any, y: Any, t: Any = 1) -> Any:
            return smc.step(model, x, log_w, y, key=key, t=t)

        def series(key: Any, model: Any, y: Any) -> Any:
            options: Any = {"key": key, "ess_threshold": 1, "keep": "likelihood"}
            return smc.filter(model, y, num_particles=self.particles, **options).log_likelihood

        def steps(key: Any, model: Any, x: Any, log_w: Any, y: Any) -> Any:
            def advance(state: Any, t: Any) -> Any:
                return step(key, model, state[0], state[1], y, t)[:2], None

            return jax.lax.scan(advance, (x, log_w), jax.numpy.arange(_LENGTH), unroll=10)[0]

        run: Callable[..., Any] = step
        data: tuple[Any, ...] = (x, x[..., 0] / 10, y[:, 0].clone())
        if self.kind == "series":
            run, data = series, (y,)
        repeats, key = _LENGTH if self.kind == "series" else 1, jax.random.key(1)
        mapped = jax.vmap(run, (0, None, *[0] * len(data)))
        keys = jax.random.split(key, self.filters)
        ours = {
            "jit": jitted(run, key, model, *data, repeats=repeats),
            "vmap over keys": jitted(mapped, keys, model, *data, repeats=repeats),
        }
        if self.kind == "step":
            ours["scan"] = jitted(steps, key, model, *data, repeats=_LENGTH)
        return ours, {"from torch": Candidate(functools.partial(run, 1, model, *data), repeats)}


@dataclasses.dataclass(frozen=True)
class JaxOpmCase(_FromJax):
    shape: tuple[int, int, int, int]  # S, N, c, c_z
    dtype: str = "bfloat16"
    training: bool = False  # forward and backward

    @property
    def name(self) -> str:
        sizes = ", ".join(map(str, self.shape))
        return f"jax opm {'training ' * self.training}{sizes}, {self.dtype}"

    def _candidates(self) -> tuple[Candidates, Candidates]:
        import jax

        depth, residues, channels, pair_channels = self.shape
        like: dict[str, Any] = {"device": self.device, "dtype": getattr(torch, self.dtype)}
        tensors = tuple(OuterProductMean(channels, pair_channels).to(**like).parameters())
        weights = scifuse.OpmWeights(**dict(zip(WEIGHTS, tensors, strict=True)))
        msa = torch.randn(depth, residues, channels, **like).requires_grad_(self.training)
        mask = torch.ones(depth, residues, **like)
        run = functools.partial(scifuse.outer_product_mean, convention="alphafold")
        if not self.training:
            plain = functools.partial(run, msa, mask, weights)
            return {"jit": jitted(run, msa, mask, weights)}, {"from torch": Candidate(plain)}

        gradient = torch.randn(residues, residues, pair_channels, **like)

        def from_torch() -> Any:
            with torch.enable_grad():
                return torch.autograd.grad(run(msa, mask, weights), (msa, *tensors), gradient)

        def from_jax(msa: Any, mask: Any, weights: Any, gradient: Any) -> Any:
            result, backward = jax.vjp(lambda x, w: run(x, mask, w), msa, weights)
            return result, backward(gradient)

        ours = {"jit": jitted(from_jax, msa, mask, weights, gradient)}
        return ours, {"from torch": Candidate(from_torch)}


JaxCase = JaxFilterCase | JaxOpmCase

_FILTERS = ((4096, 1024), (256, 16_384), (1, 4_194_304))
JAX_CASES: list[JaxCase] = [
    *(JaxFilterCase("step", *size) for size in _FILTERS),
    JaxFilterCase("step", 256, 4096, state=16),
    *(JaxFilterCase("series", *size) for size in _FILTERS),
    JaxOpmCase((128, 256, 256, 128)),
    JaxOpmCase((128, 256, 256, 128), "float32"),
    JaxOpmCase((1000, 391, 64, 128)),
    JaxOpmCase((1024, 384, 128, 256)),
    JaxOpmCase((1024, 768, 64, 128)),
    JaxOpmCase((4096, 384, 64, 128)),
    JaxOpmCase((128, 256, 256, 128), training=True),
    JaxOpmCase((1024, 768, 64, 128), training=True),
]
