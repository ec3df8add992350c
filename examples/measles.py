"""The measles model of He, Ionides and King (2010, J. R. Soc. Interface 7, 271).

It simulates weekly reports from a city, filters them, and forecasts the two years after.
"""

import argparse
import pathlib
import time
from typing import Any, ClassVar, NamedTuple

import matplotlib.pyplot as plt
import numpy as np

from scifuse import smc

SCHOOL_TERMS = ((7, 100), (115, 199), (252, 300), (308, 356))  # days of the year
SCHOOL_SHARE = 0.7589
ENTRY_DAY = 251


class People(NamedTuple):
    susceptible: Any
    exposed: Any
    infectious: Any
    recoveries: Any  # since the last report


@smc.model
class Measles:
    """Rates are for a year, and the defaults are the paper's estimates for London.

    The inputs are the calendar times at which each report's period begins and ends.
    """

    years: smc.Vector  # of the next two
    population: smc.Vector
    births: smc.Vector  # of those who are now old enough for school
    r0: float = 56.8
    amplitude: float = 0.554  # of the terms' effect on contact
    mixing: float = 0.976
    visitors: float = 2.9  # who are infectious
    cohort: float = 0.557  # the share of children who join on the entry day
    noise: float = 0.0878  # in transmission
    onset: float = 28.9
    recovery: float = 30.4
    death: float = 0.02
    reporting: float = 0.488
    overdispersion: float = 0.116
    first_shares: smc.Vector = (0.0297, 5.17e-5, 5.14e-5)
    starts_before_data: ClassVar[bool] = True

    def initial(self, u: Any) -> People:
        counts = np.rint(self.first_shares * np.interp(u[0], self.years, self.population))
        return People(counts[0], counts[1], counts[2], 0)

    def transition(self, x: People, u: Any, rng: Any) -> People:
        steps = np.ceil((u[1] - u[0]) * 365.25 - 1e-6)  # of at most a day
        dt = (u[1] - u[0]) / steps

        def step(i: Any, now: People) -> People:
            year = u[0] + i * dt
            day = year % 1 * 365.25
            in_term = np.any(
                np.stack([(first <= day) & (day <= last) for first, last in SCHOOL_TERMS])
            )
            season = 1 + self.amplitude * np.where(in_term, 1 / SCHOOL_SHARE - 1, -1)
            contact = self.r0 * season * -np.expm1(-(self.recovery + self.death) * dt) / dt
            each = contact / np.interp(year, self.years, self.population)
            force = each / dt * (now.infectious + self.visitors) ** self.mixing
            force *= rng.gamma_noise(self.noise, dt)

            entering = abs(year % 1 - ENTRY_DAY / 365) < dt / 2
            share = (1 - self.cohort) * dt + np.where(entering, self.cohort, 0)
            recruits = rng.poisson(share * np.interp(year, self.years, self.births))
            infected = rng.euler_multinomial(now.susceptible, [force, self.death], dt)
            ill = rng.euler_multinomial(now.exposed, [self.onset, self.death], dt)
            well = rng.euler_multinomial(now.infectious, [self.recovery, self.death], dt)
            return People(
                now.susceptible + recruits - infected.sum(),
                now.exposed + infected[0] - ill.sum(),
                now.infectious + ill[0] - well.sum(),
                now.recoveries + well[0],
            )

        moved: People = smc.loop(steps, step, x._replace(recoveries=0))
        return moved

    def reports(self, x: People) -> tuple[Any, Any]:
        """Their mean and standard deviation."""
        mean = self.reporting * x.recoveries
        return mean, np.sqrt(mean * (1 - self.reporting + self.overdispersion**2 * mean))

    def log_likelihood(self, y: Any, x: People) -> Any:
        # The paper's floor lets a filter survive a report that no particle can explain.
        exact = smc.logpdf.discretised_normal(y, *self.reports(x), low=0)
        return np.logaddexp(exact, np.log(1e-18))

    def observe(self, x: People, rng: Any) -> Any:
        return rng.discretised_normal(*self.reports(x), low=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--particles", type=int, default=2000)
    parser.add_argument("--plot", type=pathlib.Path, default="measles.png")
    options = parser.parse_args()

    model = Measles(
        years=[1950, 1955, 1961], population=[3.39e6, 3.3e6, 3.18e6], births=[6.6e4, 5.2e4, 5.3e4]
    )
    edges = 1950 + np.arange(10 * 52 + 1) * 7 / 365.25
    weeks, known = np.stack([edges[:-1], edges[1:]], 1), 8 * 52
    cases = smc.simulate(model, len(weeks), inputs=weeks, key=0).observations[:, 0]

    settings = {"num_particles": options.particles, "device": options.device}
    smc.filter(model, cases[:1], inputs=weeks[:1], **settings)  # compiles, or loads
    begin = time.perf_counter()
    result = smc.filter(model, cases[:known], inputs=weeks[:known], key=1, **settings)
    print(f"log-likelihood: {result.log_likelihood:.1f}, in {time.perf_counter() - begin:.3f} s")
    paths = smc.simulate(
        model, len(weeks) - known, num_paths=1000, inputs=weeks[known:], start=result, key=2
    )
    low, high = np.quantile(paths.observations[..., 0], [0.05, 0.95], axis=0)
    inside = (low <= cases[known:]) & (cases[known:] <= high)
    print(f"within the forecast's 90% band: {inside.mean():.0%}")

    figure, axes = plt.subplots(figsize=(9, 4), layout="constrained")
    axes.plot(edges[1:], cases, ".", markersize=3, color="0.3", label="simulated reports")
    axes.plot(edges[1 : known + 1], model.reporting * result.mean[:, 3], label="filtered mean")
    axes.fill_between(edges[known + 1 :], low, high, alpha=0.3, label="forecast, 5% to 95%")
    axes.set(xlabel="year", ylabel="cases a week")
    axes.legend()
    figure.savefig(options.plot, dpi=120)


if __name__ == "__main__":
    main()
