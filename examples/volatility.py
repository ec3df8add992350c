"""Fits stochastic volatility to simulated returns, and plots the posterior and the volatility."""

import argparse
import dataclasses
import pathlib
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from scipy import stats

from scifuse import smc

PRIORS = {"mu": stats.norm(0, 2), "rho": stats.beta(9, 1), "sigma": stats.halfnorm(scale=0.5)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--draws", type=int, default=700)
    parser.add_argument("--plot", type=pathlib.Path, default="volatility.png")
    options = parser.parse_args()
    where: dict[str, Any] = {"device": options.device, "dtype": "float32"}

    truth = smc.models.StochasticVolatility(mu=-1, rho=0.95, sigma=0.3)
    states, returns = smc.simulate(truth, 500, key=1)
    guess = smc.models.StochasticVolatility(mu=0, rho=0.8, sigma=0.5)
    fit = smc.pmmh(
        guess,
        returns,
        priors=PRIORS,
        num_particles=256,
        num_warmup=200,
        num_draws=options.draws,
        key=0,
        **where,
    )
    for name, draws in fit.posterior.items():
        print(f"{name}: {draws.mean():.3f} +- {draws.std():.3f}, truly {getattr(truth, name):.3f}")

    # Smoothing under each chain's last draw carries the parameters' uncertainty into the paths.
    last = dataclasses.replace(guess, **{name: x[:, -1] for name, x in fit.posterior.items()})
    paths = smc.smooth(last, returns, num_particles=1000, num_paths=100, key=0, **where).paths
    low, middle, high = np.quantile(np.exp(paths[..., 0] / 2), [0.05, 0.5, 0.95], axis=(0, 1))

    figure, axes = plt.subplot_mosaic(
        [list(PRIORS), ["path"] * 3], figsize=(9, 6), layout="constrained"
    )
    for name, draws in fit.posterior.items():
        axes[name].hist(draws.ravel(), 40, density=True)
        axes[name].axvline(getattr(truth, name), color="k")
        axes[name].set(xlabel=name, yticks=[])
    axes["path"].plot(abs(returns), ".", markersize=2, color="0.6", label="size of the return")
    axes["path"].fill_between(range(len(low)), low, high, alpha=0.3, label="smoothed, 5% to 95%")
    axes["path"].plot(middle)
    axes["path"].plot(np.exp(states / 2), "k", linewidth=0.7, label="true volatility")
    axes["path"].set(xlabel="day")
    axes["path"].legend()
    figure.savefig(options.plot, dpi=120)


if __name__ == "__main__":
    main()
