"""Filters the annual flow of the Nile, and plots the result against the exact Kalman filter.

The series is statsmodels' `nile` data set (Cobb, 1978; public domain).
"""

import argparse
import pathlib

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import nile
from statsmodels.tsa.statespace.kalman_filter import KalmanFilter

from scifuse import smc

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--device", default="cpu", help="cpu or cuda")
parser.add_argument("--particles", type=int, default=100_000)
parser.add_argument("--plot", type=pathlib.Path, default=pathlib.Path("nile.png"))
options = parser.parse_args()

data = nile.load().data
years, flow = data["year"].to_numpy(), data["volume"].to_numpy(copy=True)
model = smc.LinearGaussian(A=1, C=1, Q=1469.1, R=15099, initial_mean=1000, initial_cov=1e5)

kalman = KalmanFilter(
    1, 1, transition=model.A, design=model.C, selection=[[1]], state_cov=model.Q, obs_cov=model.R
)
kalman.bind(flow)
kalman.initialize_known(model.initial_mean, model.initial_cov)
exact = kalman.filter()

# One observation at a time, keeping the particles ourselves.
particles = np.random.default_rng(0).normal(1000, np.sqrt(1e5), (options.particles, 1))
log_weights, stepped, means = np.zeros(options.particles), 0.0, []
for t, y in enumerate(flow):
    particles, log_weights, term = smc.step(
        model, particles, log_weights, y, key=0, t=t, device=options.device
    )
    stepped += term
    means.append(particles.mean())

# The whole series in one call.
result = smc.filter(model, flow, num_particles=options.particles, key=0, device=options.device)

print(f"Nile log-likelihood, {options.particles:,} particles")
for name, value in (
    ("smc.step", stepped),
    ("smc.filter", result.log_likelihood),
    ("Kalman", exact.llf),
):
    print(f"  {name:<12}{value:.6f}")

mean, spread = result.mean[:, 0], 2 * np.sqrt(result.variance[:, 0])
figure, axes = plt.subplots(figsize=(9, 4.5), layout="constrained")
axes.plot(years, flow, ".", color="gray", label="observed")
axes.fill_between(
    years, mean - spread, mean + spread, alpha=0.25, label="smc.filter, two standard deviations"
)
axes.plot(years, means, linewidth=3, label="smc.step, mean")
axes.plot(years, exact.filtered_state[0], "k--", linewidth=1, label="Kalman filter")
axes.set(xlabel="year", ylabel="flow at Aswan ($10^8$ m$^3$)")
axes.legend()
figure.savefig(options.plot)
print(f"Wrote {options.plot}")
