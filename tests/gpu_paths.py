"""Launches the GPU's kernels at small, odd sizes, for compute-sanitizer. Name one of GROUPS.

It launches few of torch's kernels, which are slow under a sanitizer. The suite checks the results.
"""

import itertools
import sys

import numpy as np

from scifuse import paths, smc

SCHEMES = ("systematic", "stratified", "multinomial", "residual")
REALS = ("float32", "float64")
RNG = np.random.default_rng(0)


def linear(size):
    eye = np.eye(size)
    A = 0.8 * eye + RNG.normal(size=eye.shape) / (20 * size)
    C = RNG.normal(size=(2, size)) / size
    return smc.LinearGaussian(A=A, C=C, Q=eye, R=np.eye(2), initial_mean=eye[0], initial_cov=eye)


def wide_models():
    """Each of A and Q is diagonal or dense, and there are several runs of observed components."""
    eye, C = np.eye(37), RNG.normal(size=(41, 37)) / 37
    for A, Q in itertools.product((0.8 * eye, 0.8 * eye + 0.001), (eye, eye + 0.5)):
        yield smc.LinearGaussian(A=A, C=C, Q=Q, R=np.eye(41), initial_mean=eye[0], initial_cov=Q)


@smc.model
class Wide:
    def initial(self, rng):
        return rng.normal(np.zeros(19), 1.0)

    def transition(self, x, rng):
        return rng.normal(0.9 * x, 0.5)

    def log_likelihood(self, y, x):
        return smc.logpdf.normal(y, x[-1], 1.0).sum()


@smc.model
class Drifting:
    def initial(self, rng):
        return rng.normal(np.zeros(3), 1.0)

    def transition(self, x, rng):
        return rng.normal(x, 0.5)

    def log_likelihood(self, y, x):
        return smc.logpdf.normal(y, x[-1], 1.0).sum()


def series(model, filters, count, observed=2, **options):
    """The first filter fails, and the second misses an observation."""
    y = RNG.integers(0, 3, (filters, 4, observed)).astype(float)
    y[0, 2], y[1, 1] = np.inf, np.nan
    result = smc.filter(model, y, num_particles=count, key=0, device="cuda", **options)
    assert result.failed_at[0] == 2
    assert np.isfinite(result.log_likelihood[1:]).all()


def steps():
    for size, count, dtype in itertools.product((1, 4, 7, 16, 20), (33, 700, 2100), REALS):
        particles = RNG.normal(size=(3, count, size))
        for path in paths.smc_paths():
            with paths.prefer(smc=path):
                arguments = (linear(size), particles, particles[..., 0], np.ones(2))
                smc.step(*arguments, key=0, t=1, device="cuda", dtype=dtype)
    for filters, count, size in ((800, 300, 4), (140, 1100, 4), (70, 1100, 13), (1, 70_000, 4)):
        particles = RNG.normal(size=(filters, count, size)).astype(np.float32)
        smc.step(linear(size), particles, particles[..., 0], np.ones(2), key=0, t=1, device="cuda")
    for scheme, count in itertools.product(SCHEMES, (5, 3000, 40_000)):
        smc.resample(3 * RNG.normal(size=(2, count)), key=0, scheme=scheme, device="cuda")


def torch_stream():
    import torch

    from scifuse.nn import ParticleFilterStep

    for filters, count in ((1, 1), (300, 7), (3, 100_001)):
        inputs = (torch.ones(filters, count, 3), torch.ones(count), torch.ones(2))
        moved, _ = ParticleFilterStep(3, 2, count).cuda()(*(own.cuda() for own in inputs))
        assert moved.cpu().isfinite().all()


def few_series():
    for size, count, dtype in itertools.product((1, 4, 7, 16, 20), (33, 700, 2100), REALS):
        for path in paths.smc_paths():
            with paths.prefer(smc=path):
                series(linear(size), 3, count, dtype=dtype, keep="history", ess_threshold=0.8)
    for size, keep in itertools.product((4, 16), ("likelihood", "last")):
        series(linear(size), 3, 2100, dtype="float32", keep=keep, ess_threshold=0.8)
    for scheme in SCHEMES[1:]:
        series(linear(3), 3, 2100, scheme=scheme, ess_threshold=1)


def wide():
    for model, dtype in itertools.product(wide_models(), REALS):
        series(model, 2, 1030, observed=41, dtype=dtype)
        arguments = (model, np.ones((3, 150, 37)), np.ones(150), np.ones(41))
        smc.step(*arguments, key=0, t=1, device="cuda", dtype=dtype)


def many_series():
    keeps = ("likelihood", "last", "history")
    for size, count, keep in itertools.product((4, 7, 16), (300, 1100), keeps):
        series(linear(size), 140, count, dtype="float32", keep=keep, ess_threshold=0.8)
    for dtype, size in (("float32", 3), ("float64", 2), ("float64", 7)):
        series(linear(size), 540, 1100, dtype=dtype, ess_threshold=0.8)


def models():
    sir = smc.models.SIR(beta=0.9, gamma=0.3, population=500, infected=5, substeps=2)
    for model, count in itertools.product((smc.models.Growth(), sir, Wide()), (33, 1100)):
        series(model, 3, count, observed=1, dtype="float32")
    heavy = smc.models.SIR(beta=0.9, gamma=0.3, population=500, infected=5, substeps=8)
    series(heavy, 2, 1100, observed=1, keep="history")
    series(smc.models.Growth(), 800, 900, observed=1, dtype="float32")
    series(Drifting(), 540, 1100, observed=1, dtype="float32", ess_threshold=0.8)


def outer_products(path, training):
    import torch

    from opm_reference import DTYPES, ours, problem

    shapes = ((1, 1, 70, 64), (2, 3, 21, 40), (1, 5, 150, 64), (1, 70, 37, 64), (1, 70, 69, 256))
    # Past the fused backward pass, and past one block of the 8-bit columns.
    deep = [(shape, torch.bfloat16) for shape in ((1, 130, 69, 64), (1, 520, 9, 8))]
    for shape, dtype in [*itertools.product(shapes, DTYPES), *deep]:
        msa, mask, weights = problem("cpu", dtype, shape, c_z=72)
        msa, *weights = (own.cuda().requires_grad_(training) for own in (msa, *weights))
        options = [{}, {"keep_bytes": 0}] if training else [{}]
        if dtype.itemsize == 2 and not training:
            options.append({"precision": "int8"})
        with paths.prefer(opm=path):
            for option in options:
                z = ours(msa, mask.cuda(), weights, "alphafold", **option)
                found = [z]
                if training:
                    gradient = (torch.randn(z.shape) / 100).to(dtype).cuda()
                    found = torch.autograd.grad(z, [msa, *weights], gradient)
                assert all(own.cpu().isfinite().all() for own in found)


GROUPS = {
    group.__name__: group for group in (steps, torch_stream, few_series, wide, many_series, models)
} | {
    f"{path}{'_training' * training}": lambda own=(path, training): outer_products(*own)
    for path in ("shallow", "fused", "general")
    for training in (False, True)
}

if __name__ == "__main__":
    GROUPS[sys.argv[1]]()
