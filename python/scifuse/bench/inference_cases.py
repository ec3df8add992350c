"""What a gradient costs, and how fast PMMH samples."""

import dataclasses
import functools
import importlib.util
import math
from typing import Any

import numpy as np
import torch

from scifuse import smc
from scifuse.bench.model_cases import LocalLevel
from scifuse.bench.timing import Candidate, Candidates


@smc.model
class Returns:
    """Volatility with leverage, a risk premium and heavy tails: eight parameters."""

    mu: float
    rho: float
    sigma: float
    leverage: float
    drift: float
    premium: float
    momentum: float
    df: float

    def initial(self, rng: Any) -> Any:
        return rng.normal(self.mu, self.sigma / np.sqrt(1 - self.rho**2))

    def transition(self, x: Any, rng: Any, y_prev: Any) -> Any:
        return rng.normal(self.mu + self.rho * (x - self.mu) + self.leverage * y_prev, self.sigma)

    def log_likelihood(self, y: Any, x: Any, y_prev: Any) -> Any:
        mean = self.drift + self.momentum * y_prev + self.premium * np.exp(x)
        return smc.logpdf.student_t(y, self.df, mean, np.exp(x / 2))


def _local_level(Q: Any, R: Any) -> smc.LinearGaussian:
    return smc.LinearGaussian(A=1, C=1, Q=Q, R=R, initial_mean=0, initial_cov=1)


_VOLATILITY = {"mu": -1.0, "rho": 0.95, "sigma": 0.2}
_OTHERS = {"leverage": -0.05, "drift": 0.01, "premium": 0.02, "momentum": 0.05, "df": 8.0}
GRADIENTS: dict[str, tuple[Any, dict[str, float]]] = {
    "built-in": (_local_level, {"Q": 0.1, "R": 1.0}),
    "volatility": (smc.models.StochasticVolatility, _VOLATILITY),
    "returns": (Returns, _VOLATILITY | _OTHERS),
}


@dataclasses.dataclass(frozen=True)
class GradientCase:
    """The likelihood and its gradient, against the likelihood alone, in float32."""

    device: str
    model: str
    filters: int
    particles: int
    length: int

    @property
    def name(self) -> str:
        count = len(GRADIENTS[self.model][1])
        return f"gradient, {self.model} ({count}), {self.filters} x {self.particles}, per step"

    @property
    def targets(self) -> dict[str, float | None]:
        return {"with the gradient": 0.25}

    def candidates(self) -> tuple[Candidates, Candidates]:
        make, values = GRADIENTS[self.model]
        given = {n: torch.tensor(v, device=self.device).requires_grad_() for n, v in values.items()}
        y = 0.6 * torch.randn(self.filters, self.length, 1, device=self.device)
        options: dict[str, Any] = {"num_particles": self.particles, "keep": "likelihood", "key": 1}
        if make is Returns:
            options["y_prev"] = y[:, 0]

        def likelihood() -> Any:
            return smc.filter(make(**given), y, **options).log_likelihood

        @torch.enable_grad()
        def gradient() -> Any:
            return torch.autograd.grad(likelihood().sum(), list(given.values()))

        return (
            {"with the gradient": Candidate(gradient, self.length)},
            {"smc.filter": Candidate(likelihood, self.length)},
        )


def effective_size(draws: Any) -> float:
    """Of `[chains, draws]`, from the autocorrelations up to the first negative pair (Geyer)."""
    length = draws.shape[1]
    spectrum = abs(np.fft.rfft(draws - draws.mean(), 2 * length)) ** 2
    covariance = np.fft.irfft(spectrum.mean(0))[: length // 2 * 2]
    pairs = (covariance / covariance[0]).reshape(-1, 2).sum(1)
    return float(draws.size / (2 * pairs[np.cumprod(pairs > 0) > 0].sum() - 1))


@dataclasses.dataclass(frozen=True)
class PmmhCase:
    """Time for each effective sample of the local level's two scales, with the warm-up."""

    device: str
    chains: int
    target: float
    # Each side's best. With 128 the log-likelihood's standard deviation is 1.
    particles: int = 128
    their_particles: int = 256

    @property
    def name(self) -> str:
        return f"pmmh, {self.chains} chains, per effective sample"

    @property
    def targets(self) -> dict[str, float | None]:
        return {"float32": self.target, "float64": None}

    def candidates(self) -> tuple[Candidates, Candidates]:
        from scipy import stats

        model = LocalLevel()
        y = smc.simulate(model, 100, key=0).observations[:, 0]
        medians = {"level_noise": model.level_noise, "obs_noise": model.obs_noise}
        priors = {name: stats.lognorm(0.75, scale=value) for name, value in medians.items()}
        run = functools.partial(smc.pmmh, model, y, priors=priors, num_particles=self.particles)
        options: dict[str, Any] = {"num_chains": self.chains, "num_warmup": 100, "num_draws": 400}
        ours = {}
        for real in self.targets:
            call = functools.partial(run, **options, key=0, device=self.device, dtype=real)
            size = min(effective_size(np.log(own)) for own in call().posterior.values())
            ours[real] = Candidate(call, size)
        if not importlib.util.find_spec("particles"):
            return ours, {}
        from scifuse.bench import with_particles

        centre = [math.log(value) for value in medians.values()]
        sample = functools.partial(with_particles.pmmh, y, centre, 0.75, self.their_particles)
        # Its chains are too slow to time whole. A second core would run a second one.
        length, timed, cores = 4000, 50, 2
        rate = min(effective_size(own[None, 100:]) for own in sample(length)) / length
        baseline = Candidate(functools.partial(sample, timed), timed * rate * cores)
        return ours, {"particles, a chain on each of 2 cores": baseline}
