"""Calls of random sizes, types and schemes, from each array library, beside eager PyTorch."""

import dataclasses
import functools
import math
import random
from collections.abc import Callable
from typing import Any

import torch

import scifuse
from scifuse import smc
from scifuse.bench import floors, plain_torch
from scifuse.bench.jax_cases import jitted
from scifuse.bench.opm_cases import with_backward
from scifuse.bench.smc_cases import has_jax
from scifuse.bench.timing import Candidate, Candidates
from scifuse.nn import OuterProductMean
from scifuse.opm._options import WEIGHTS

_LENGTH = 30  # of a series
_SCHEMES = ("systematic", "stratified", "multinomial")
# A draw of more operations is drawn again.
_MOST = {"cpu": 1e9, "cuda": 1e11}


@dataclasses.dataclass
class _Problem:
    tensors: list[Any]
    ours: Callable[..., Callable[[], Any]]  # binds the arrays, from any library
    plain: Callable[[], Any]
    floor: float | None = None
    repeats: int = 1
    training: bool = False


def _filter(
    like: dict[str, Any], filters: int, count: int, D: int, O: int, scheme: str | None = None
) -> _Problem:
    """One step or, with a scheme, a series, whose baseline is a step all the same."""
    x, y = torch.randn(filters, count, D, **like), torch.randn(filters, _LENGTH, O, **like)
    A, C = torch.randn(D, D, **like) / (2 * D**0.5), torch.randn(O, D, **like) / (D * O) ** 0.5
    data = (x, x[..., 0] / 10, y[:, 0].clone())

    def ours(A: Any, C: Any, Q: Any, R: Any, *data: Any) -> Callable[[], Any]:
        model = smc.LinearGaussian(A=A, C=C, Q=Q, R=R, initial_mean=Q[0], initial_cov=Q)
        if scheme is None:
            return functools.partial(smc.step, model, *data, key=0, t=1)
        options: Any = {"num_particles": count, "key": 0, "scheme": scheme, "ess_threshold": 1}
        return lambda: smc.filter(model, *data, **options).log_likelihood

    matrices = [A, C, torch.eye(D, **like), torch.eye(O, **like)]
    plain = functools.partial(plain_torch.step, *data, A, C, 1.0, 1.0)
    if scheme is not None:
        return _Problem([*matrices, y], ours, plain, repeats=_LENGTH)
    floor = floors.microseconds(x.numel() * (D + O), 2 * (x.numel() + filters * count), **like)
    return _Problem([*matrices, *data], ours, plain, floor)


def _resample(like: dict[str, Any], filters: int, count: int, scheme: str) -> _Problem:
    log_w = torch.randn(filters, count, **like)
    return _Problem(
        [log_w],
        lambda own: functools.partial(smc.resample, own, key=0, scheme=scheme),
        functools.partial(plain_torch.resample, log_w, scheme),
        floors.microseconds(0, 1.5 * log_w.numel(), **like),
    )


def _pairs(
    like: dict[str, Any], S: int, N: int, c: int, H: int, c_z: int, training: bool
) -> _Problem:
    weights = tuple(OuterProductMean(c, c_z, H).to(**like).requires_grad_(training).parameters())
    msa, mask = torch.randn(1, S, N, c, **like, requires_grad=training), torch.ones(1, S, N, **like)
    gradient = torch.randn(1, N, N, c_z, **like)

    def passes(forward: Callable[[], Any]) -> Callable[[], Any]:
        return with_backward(forward, (msa, *weights), gradient) if training else forward

    def ours(msa: Any, mask: Any, *values: Any) -> Callable[[], Any]:
        named = scifuse.OpmWeights(**dict(zip(WEIGHTS, values, strict=True)))
        return passes(
            lambda: scifuse.outer_product_mean(msa, mask, named, convention="per_residue")
        )

    plain = passes(lambda: plain_torch.outer_product_mean(msa, mask, weights, divide_first=False))
    floor = floors.of_pairs(S, N, c, H, c_z, **like) * (3 if training else 1)
    return _Problem([msa, mask, *weights], ours, plain, floor, training=training)


@dataclasses.dataclass
class DrawnCase:
    device: str
    kind: str
    dtype: str
    make: Callable[..., _Problem]
    sizes: tuple[Any, ...]
    floor: float | None = None
    targets: dict[str, float | None] = dataclasses.field(default_factory=dict)

    @property
    def name(self) -> str:
        return f"{self.kind}, {', '.join(map(str, self.sizes))}, {self.dtype}"

    def candidates(self) -> tuple[Candidates, Candidates]:
        own = self.make({"device": self.device, "dtype": getattr(torch, self.dtype)}, *self.sizes)
        ours = {"torch": Candidate(own.ours(*own.tensors), own.repeats)}
        if self.device == "cpu" and not own.training:
            ours["NumPy"] = Candidate(own.ours(*(x.numpy() for x in own.tensors)), own.repeats)
        if has_jax(self.device) and self.dtype != "float64" and not own.training:
            ours["jit"] = jitted(lambda *x: own.ours(*x)(), *own.tensors, repeats=own.repeats)
        self.floor, self.targets = own.floor, dict.fromkeys(ours, 1)
        return ours, {"eager": Candidate(own.plain)}


def cases(device: str, count: int) -> list[DrawnCase]:
    """That many of each kind, with sizes on a logarithmic scale."""
    rng = random.Random(0)

    def size(least: int, most: int) -> int:
        return round(least * math.pow(most / least, rng.random()))

    def draw(kind: str) -> DrawnCase:
        dtype = rng.choice(["float32", "float32", "float64"])
        filters, particles, D = size(1, 4096), size(2, 1 << 22), size(1, 64)
        make: Callable[..., _Problem] = _filter
        sizes: tuple[Any, ...] = (filters, particles, D, size(1, D))
        work: float = filters * particles * (D + 8) * (D + 50) * (4 if device == "cuda" else 1)
        if kind == "series":
            sizes, work = (*sizes, rng.choice(_SCHEMES)), work * _LENGTH / 4
        elif kind == "resample":
            make, sizes = _resample, (filters, particles, rng.choice(_SCHEMES))
        elif kind != "step":
            S, N, H = size(1, 4096), size(4, 1024), rng.choice([8, 12, 16, 32, 32, 32])
            c, c_z = rng.choice([20, 64, 256]), rng.choice([16, 64, 100, 128])
            make, sizes = _pairs, (S, N, c, H, c_z, kind == "opm training")
            dtype = rng.choice([dtype, "bfloat16"]) if device == "cuda" else dtype
            work = N * N * H * H * (S + c_z) / (4 if dtype == "bfloat16" else 1)
        return DrawnCase(device, kind, dtype, make, sizes) if work < _MOST[device] else draw(kind)

    kinds = ("step", "series", "resample", "opm", "opm training")
    return [draw(kind) for _ in range(count) for kind in kinds]
