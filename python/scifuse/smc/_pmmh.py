"""Particle marginal Metropolis-Hastings, with every chain's filter in one batch."""

import dataclasses
import functools
import math
import warnings
import zlib
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from scifuse._adapters import type_name, uncompiled
from scifuse.smc._filter import filter
from scifuse.smc._inputs import at_least, read
from scifuse.smc._options import check_options, progress_bar, seed_of
from scifuse.smc._ranks import Alone, Ranks
from scifuse.smc._transforms import Interval
from scifuse.smc._unknowns import Unknowns, check_panel, on_host, total_over_rest

# Noise in the likelihood lowers the best rate of acceptance from 0.23 (Sherlock et al., 2015).
_ACCEPTANCE = 0.15
# Warm-up estimates the posterior's covariance this often, from the later half of its draws.
_WINDOW = 20


@dataclasses.dataclass(frozen=True, eq=False)
class PmmhResult:
    """`arviz.from_dict` takes `posterior` and `sample_stats` as the groups of those names.

    Attributes:
        posterior: For each parameter, `[chains, draws, ...]`, without the warm-up.
        sample_stats: `accepted`, `log_likelihood_estimate` and `lp`, each `[chains, draws]`.
        interrupted: Whether Ctrl-C ended the run. Passed as `start`, it goes on from there.
    """

    posterior: dict[str, Any]
    sample_stats: dict[str, Any]
    interrupted: bool
    _chains: dict[str, Any] = dataclasses.field(repr=False)  # all that a later run goes on from


class _Turn(NamedTuple):
    """The chains after one iteration, and the proposal for the next."""

    z: Any  # [chains, size]
    log_likelihood: Any
    log_prior: Any  # of z
    accepted: Any
    root: Any  # [size, size], of the posterior's covariance
    scale: float


def _is_dirichlet(prior: Any) -> bool:
    return type(prior).__name__.startswith("dirichlet")


def _log_density(name: str, prior: Any) -> Callable[[Any], Any]:
    if _is_dirichlet(prior):  # which takes its components along the first axis
        return lambda x: np.reshape(prior.logpdf(x.reshape(-1, x.shape[-1]).T), x.shape[:-1])
    if hasattr(prior, "logpdf"):  # those of vectors drop axes of size 1
        return lambda x: np.reshape(prior.logpdf(x), (len(x), -1))
    if not callable(prior):
        raise TypeError(f"the prior of {name} is {prior!r}; expected a SciPy law or a function")
    return prior  # type: ignore[no-any-return]


class _Sampler:
    """Every rank follows every chain, and runs the filters of its own share of them."""

    def __init__(
        self, unknowns: Unknowns, priors: Mapping[str, Any], run: Any, seed: int, ranks: Alone
    ) -> None:
        self.unknowns, self.seed, self.ranks = unknowns, seed, ranks
        self.priors = {name: _log_density(name, prior) for name, prior in priors.items()}
        # The given model shows the panel's shape, and sets the type: ours are all float64.
        trial = run(unknowns.model, key=0)
        self.trial = on_host(trial.log_likelihood)
        self.run = functools.partial(run, dtype=type_name(trial.particles.dtype))

    def log_prior(self, z: Any) -> Any:
        total, values = np.zeros(len(z)), self.unknowns.values(z.copy())
        with np.errstate(all="ignore"):
            for unknown, own in self.unknowns.split(z):
                # A value that has been rounded onto its bound is not one that z stands for.
                value = values[unknown.name]
                rounded = ~np.isfinite(total_over_rest(unknown.transform.free(value)))
                rounded |= total_over_rest(value < unknown.least) > 0
                value[rounded], total[rounded] = unknown.transform.value(unknown.first), -math.inf
                density = np.asarray(self.priors[unknown.name](value), float)
                if density.shape[:1] != (len(z),) or density.size > value.size:
                    raise ValueError(
                        f"the prior of {unknown.name} gives shape {density.shape} for values of "
                        f"shape {value.shape}; expected it to keep their first axis, and "
                        "to give no more numbers"
                    )
                total += total_over_rest(density) + total_over_rest(
                    unknown.transform.log_jacobian(own)
                )
        return np.where(np.isfinite(total), total, -math.inf)

    def log_likelihood(self, z: Any, rng: np.random.Generator) -> Any:
        own = self.ranks.share(len(z))
        values = {name: value[own] for name, value in self.unknowns.values(z).items()}
        model = self.unknowns.batch_of(values, self.trial.ndim)
        found = self.run(model, key=rng.integers(2**63), first_filter=own.start * self.trial.size)
        total = np.concatenate(self.ranks.gather(total_over_rest(on_host(found.log_likelihood))))
        return np.where(np.isnan(total), -math.inf, total)

    def first_turn(self, chains: int) -> _Turn:
        z = np.tile(self.unknowns.first(), (chains, 1))
        prior = self.log_prior(z)
        if prior[0] == -math.inf:
            raise ValueError(
                "the priors give no density to the model's own values, where chains start"
            )
        likelihood = self.log_likelihood(z, np.random.default_rng([self.seed, 0]))
        if (likelihood == -math.inf).all():
            raise ValueError("every filter fails at the model's own values, where chains start")
        # Only on a parameter's own scale does its size say anything of its spread.
        spread = [
            np.maximum(abs(u.first), 0.1) if u.transform == Interval() else np.ones_like(u.first)
            for u in self.unknowns.each
        ]
        root = 0.1 * np.diag(np.concatenate([own.ravel() for own in spread]))
        return _Turn(z, likelihood, prior, np.zeros(chains, bool), root, 1.0)

    def next_turn(self, turns: list[_Turn], warming: bool) -> _Turn:
        now, rng = turns[-1], np.random.default_rng([self.seed, len(turns)])
        z = now.z + now.scale * rng.standard_normal(now.z.shape) @ now.root.T
        prior = self.log_prior(z)
        # What the prior rules out might not even make a model.
        likelihood = self.log_likelihood(np.where(prior[:, None] > -math.inf, z, now.z), rng)
        with np.errstate(invalid="ignore"):
            gain = likelihood + prior - (now.log_likelihood + now.log_prior)
        accepted = -rng.standard_exponential(len(z)) < gain
        turn = now._replace(
            z=np.where(accepted[:, None], z, now.z),
            log_likelihood=np.where(accepted, likelihood, now.log_likelihood),
            log_prior=np.where(accepted, prior, now.log_prior),
            accepted=accepted,
        )
        return _adapted(turns, turn) if warming else turn


def _adapted(turns: list[_Turn], turn: _Turn) -> _Turn:
    (chains, size), count = turn.z.shape, len(turns)
    rate = min(1.0, math.sqrt(chains / count))
    scale, root = turn.scale * math.exp(rate * (turn.accepted.mean() - _ACCEPTANCE)), turn.root
    recent = turns[count // 2 :] if count % _WINDOW == 0 else []
    if sum(int(own.accepted.sum()) for own in recent) > 5 * size:
        # Within each chain, so that one that has yet to arrive does not widen the others' steps.
        z = np.stack([own.z for own in recent])
        spread = (z - z.mean(0)).reshape(-1, size)
        covariance = spread.T @ spread / len(spread)
        root = np.linalg.cholesky(covariance + 1e-3 * np.diag(np.diag(covariance)))
        # Where the likelihood's noise is what keeps acceptance low, shorter steps would not help.
        scale = max(
            scale * math.exp(np.log(np.diag(turn.root) / np.diag(root)).mean()), 1.5 / size**0.5
        )
    return turn._replace(root=root, scale=scale)


@uncompiled
def pmmh(
    model: Any,
    observations: Any,
    *,
    priors: Mapping[str, Any],
    num_particles: int,
    transforms: Mapping[str, Any] | None = None,
    num_chains: int | None = None,
    num_warmup: int | None = None,
    num_draws: int = 1000,
    key: Any = None,
    start: PmmhResult | None = None,
    progress: bool = False,
    group: Any = None,
    **options: Any,
) -> PmmhResult:
    """Draws a model's parameters from their posterior.

    A batch of series is a panel. A parameter that has the batch's axes has a value for each series,
    and one that lacks them is shared. A proposal whose filter fails is rejected.

    Args:
        model: Chains start at its values, and the parameters that have no prior keep theirs.
        observations: As for `filter`.
        priors: By parameter: a SciPy law, or a function from values `[chains, ...]` to
            log-densities, which are summed over all axes but the first.
        num_particles: For each filter.
        transforms: By parameter: "log", "logit", "simplex", `(low, high)` or None. Chains move on
            that scale. By default it follows from a SciPy law's support.
        num_chains: 16 by default.
        num_warmup: Iterations that tune the proposal, and are then dropped; 500 by default.
        num_draws: For each chain, those of `start` included.
        key: An integer. By default it is drawn from NumPy's generator.
        start: An earlier result of the same problem, to go on from with its key, chains and
            warm-up. The draws are those of one long run.
        progress: Shows a progress bar. It needs tqdm.
        group: A `torch.distributed` process group, whose ranks share the chains' filters. Each
            makes the same call, and gets the result that one process would.
        options: For `filter`: `inputs`, `device`, `dtype`, `scheme`, `ess_threshold` or `y_prev`.
    """
    check_options(options)
    ranks = Alone() if group is None else Ranks(group)
    if others := (transforms or {}).keys() - priors.keys():
        raise ValueError(f"transforms names {min(others)!r}, which has no prior")
    supports = {name: _support(prior) for name, prior in priors.items()}
    unknowns = Unknowns(model, supports | dict(transforms or {}))
    layout = [
        (u.name, u.first.shape, dataclasses.astuple(u.transform), type(u.transform).__name__)
        for u in unknowns.each
    ]
    given = {
        "key": key if key is None else seed_of(key),
        "num_chains": num_chains,
        "num_warmup": num_warmup,
    }
    fixed = unknowns.fixed() | {name: options.get(name) for name in ("inputs", "y_prev")}
    sums = [(name, _checksum(name, own)) for name, own in fixed.items() if own is not None]
    problem = {
        "parameters": layout,
        "the checksum of the observations": _checksum("observations", observations),
        "the checksum of the fixed parameters and inputs": zlib.crc32(repr(sums).encode()),
    }

    if start is None:
        settings: dict[str, Any] = {
            "key": seed_of(key),
            "num_chains": at_least("num_chains", 16 if num_chains is None else num_chains, 1),
            "num_warmup": at_least("num_warmup", 500 if num_warmup is None else num_warmup, 0),
            **problem,
        }
    elif not isinstance(start, PmmhResult):
        raise TypeError(f"start is a {type(start).__name__}; expected the result of smc.pmmh")
    else:
        settings = start._chains["settings"]
        for name, value in (given | problem).items():
            if value not in (None, settings.get(name, value)):
                raise ValueError(f"{name} is {value}, but start has {settings[name]}")
    warmup: int = settings["num_warmup"]
    end = 1 + warmup + at_least("num_draws", num_draws, 0)

    run = functools.partial(
        filter, observations=observations, num_particles=num_particles, keep="likelihood", **options
    )
    with ranks.together():
        drawn = ranks.gather(settings["key"])[0]
        if key is None and start is None:
            settings["key"] = drawn
        sampler = _Sampler(unknowns, priors, run, settings["key"], ranks)
        check_panel(observations, sampler.trial.shape)
        turns = [] if start is None else _unpacked(start._chains)
        if turns and not np.allclose(sampler.log_prior(turns[-1].z), turns[-1].log_prior):
            raise ValueError("priors differs from those that start was drawn with")
        ranks.check_same(
            settings
            | {
                "num_draws": num_draws,
                "start's iterations": len(turns),
                "the log-likelihood of the model and observations": sampler.trial.sum(),
            }
        )
        turns = turns or [sampler.first_turn(settings["num_chains"])]
    bar = progress_bar(max(end - len(turns), 0), "iteration", progress)
    try:
        with ranks.together(), bar as report:
            while len(turns) < end:
                turns.append(sampler.next_turn(turns, len(turns) <= warmup))
                if report:
                    report(1)
    except KeyboardInterrupt:
        warnings.warn("pmmh was interrupted; pass its result as start= to go on", stacklevel=3)

    chains: dict[str, Any] = {
        name: np.stack([getattr(turn, name) for turn in turns], 1) for name in _Turn._fields[:4]
    }
    z, likelihood, prior, accepted = (array[:, 1 + warmup :] for array in chains.values())
    statistics = {
        "accepted": accepted,
        "log_likelihood_estimate": likelihood,
        "lp": likelihood + prior,
    }
    chains |= {"settings": settings, "root": turns[-1].root, "scale": turns[-1].scale}
    return PmmhResult(unknowns.values(z.copy()), statistics, len(turns) < end, chains)


def _checksum(name: str, array: Any) -> int:
    values = on_host(read(name, array).array).astype(np.float32)
    return zlib.crc32(np.nan_to_num(values).tobytes())


def _support(prior: Any) -> Any:
    if not hasattr(prior, "support"):
        return "simplex" if _is_dirichlet(prior) else None
    low, high = prior.support()
    return np.min(low), np.max(high)


def _unpacked(chains: dict[str, Any]) -> list[_Turn]:
    columns = (chains[name].swapaxes(0, 1) for name in _Turn._fields[:4])
    return [
        _Turn(z, a, b, accepted, chains["root"], chains["scale"])
        for z, a, b, accepted in zip(*columns, strict=True)
    ]
