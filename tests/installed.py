"""Runs both operators and a traced model, with only NumPy beside the installed package."""

import pathlib
import sys

import numpy as np

import scifuse
from scifuse import paths, smc


@smc.model
class Walk:
    def initial(self, rng):
        return rng.normal()

    def transition(self, x, rng):
        return rng.normal(x)

    def log_likelihood(self, y, x):
        return smc.logpdf.normal(y, x)


def check_filters(device):
    y, one = np.array([0.5, -0.3, 1.2]), np.ones((1, 1))
    covariance = np.minimum.outer(np.arange(3), np.arange(3)) + 1 + np.eye(3)
    exact = -(y @ np.linalg.solve(covariance, y) + np.linalg.slogdet(2 * np.pi * covariance)[1]) / 2
    linear = smc.LinearGaussian(A=one, C=one, Q=one, R=one, initial_mean=[0], initial_cov=one)
    for model in (linear, Walk()):
        found = smc.filter(model, y, num_particles=100_000, key=0, device=device)
        np.testing.assert_allclose(found.log_likelihood, exact, atol=0.02)


def check_pairs():
    normal = np.random.default_rng(0).standard_normal
    msa, a, b, out = normal((9, 7, 16)), normal((4, 16)), normal((4, 16)), normal((5, 16))
    biases = dict.fromkeys(["norm_bias", "a_bias", "b_bias", "out_bias"])
    weights = scifuse.OpmWeights(
        norm_weight=np.ones(16), a_weight=a, b_weight=b, out_weight=out, **biases
    )
    x = (msa - msa.mean(-1, keepdims=True)) / np.sqrt(msa.var(-1, keepdims=True) + 1e-5)
    exact = np.einsum("sih,sjk,zhk->ijz", x @ a.T, x @ b.T, out.reshape(5, 4, 4)) / (9 + 1e-3)
    found = scifuse.outer_product_mean(msa, None, weights, convention="alphafold")
    np.testing.assert_allclose(found, exact, atol=1e-9)


if __name__ == "__main__":
    for device in paths.devices():
        check_filters(device)
    check_pairs()
    assert "torch" not in sys.modules
    print(f"{pathlib.Path(scifuse.__file__).parent} works on {', '.join(paths.devices())}")
