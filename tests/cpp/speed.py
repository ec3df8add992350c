"""Times each call from C++ (speed.cpp) beside the same call from PyTorch, on the same arrays.

It fails if their results differ, or if C++ takes over 10% longer.
"""

import argparse
import ctypes
import dataclasses
import random
import sys

import torch

import scifuse
from scifuse import smc
from scifuse.bench.timing import Candidate, microseconds
from scifuse.nn import OuterProductMean

CALLS = 4  # in each C++ loop
DTYPES = "float16 bfloat16 float32 float64 uint8 int8 int16 int32 int64".split()
WEIGHTS = "norm_weight norm_bias a_weight a_bias b_weight b_bias out_weight out_bias".split()


@dataclasses.dataclass
class Case:
    function: str  # of speed.cpp
    inputs: list
    outputs: list
    call: object  # gives what the outputs should hold, or None for one that is not compared
    tolerance: float = 0


def pairs(depth, residues, channels, pair_channels, training=False):
    dtype = torch.bfloat16 if torch.get_default_device().type == "cuda" else torch.float32
    values = list(OuterProductMean(channels, pair_channels).to(dtype).parameters())
    weights = scifuse.OpmWeights(**dict(zip(WEIGHTS, values, strict=True)))
    msa = torch.randn(depth, residues, channels, dtype=dtype, requires_grad=True)
    mask = torch.ones(depth, residues, dtype=dtype)
    gradient = torch.randn(residues, residues, pair_channels, dtype=dtype)

    def call():
        with torch.set_grad_enabled(training):
            z = scifuse.outer_product_mean(msa, mask, weights, convention="alphafold", keep_bytes=0)
        return [z, *torch.autograd.grad(z, [msa, *values], gradient)] if training else [z]

    function = "pairs_and_gradients" if training else "pairs"
    return Case(function, [msa, mask, *values, gradient], list(map(torch.empty_like, call())), call)


def linear_gaussian(state, observed):
    arrays = {
        "A": 0.9 * torch.eye(state),
        "C": torch.randn(observed, state) / state**0.5,
        "Q": 0.1 * torch.eye(state),
        "R": torch.eye(observed),
        "initial_mean": torch.zeros(state),
        "initial_cov": torch.eye(state),
    }
    return smc.LinearGaussian(**arrays), list(arrays.values())


def step(filters, particles, state=4, observed=2):
    model, arrays = linear_gaussian(state, observed)
    x, log_w = torch.randn(filters, particles, state), torch.randn(filters, particles) / 10
    y = torch.randn(filters, observed)

    def call():
        s = smc.step(model, x, log_w, y, key=0, t=1)
        return s.particles, s.log_weights, s.log_likelihood

    return Case("step", [*arrays, x, log_w, y], list(map(torch.empty_like, call())), call)


def series(function, model, arrays, y, particles, state):
    def call():
        r = smc.filter(model, y, num_particles=particles, key=0, ess_threshold=1, keep="likelihood")
        return None, None, None, r.log_likelihood, r.failed_at

    shape = (len(y), particles)
    totals = [torch.empty(len(y), dtype=dtype) for dtype in (float, float, int)]
    outputs = [torch.empty(*shape, state), torch.empty(shape), *totals]
    return Case(function, [*arrays, y], outputs, call)


def linear_series(filters, particles):
    y = torch.randn(filters, 100, 2)
    return series("linear_series", *linear_gaussian(4, 2), y, particles, 4)


def volatility_series(filters, particles):
    """A struct against a traced model. They round differently, so resampling parts their ways."""
    model = smc.models.StochasticVolatility(mu=-1, rho=0.97, sigma=0.2)
    y = 0.6 * torch.randn(filters, 100, 1)
    case = series("volatility_series", model, [], y, particles, 1)
    return dataclasses.replace(case, tolerance=0.5)


CASES = {
    "cuda": [
        (step, 4096, 1024),
        (step, 256, 16_384),
        (step, 1, 4_194_304),
        (step, 256, 4096, 16, 8),
        (linear_series, 4096, 1024),
        (linear_series, 256, 16_384),
        (linear_series, 1, 4_194_304),
        (volatility_series, 1024, 4096),
        (pairs, 1, 768, 64, 128),
        (pairs, 128, 256, 256, 128),
        (pairs, 1000, 391, 64, 128),
        (pairs, 1024, 384, 128, 256),
        (pairs, 1024, 768, 64, 128),
        (pairs, 4096, 384, 64, 128),
        (pairs, 1024, 768, 64, 128, True),
    ],
    "cpu": [
        (linear_series, 1, 1_048_576),
        (volatility_series, 16, 4096),
        (pairs, 1, 256, 64, 128),
        (pairs, 128, 256, 256, 128),
    ],
}


def drawn(count):
    """Sizes on a logarithmic scale."""
    rng = random.Random(0)

    def sizes(*most):
        return [round(own ** rng.random()) for own in most]

    for _ in range(count):
        yield step, *sizes(300, 20_000, 20, 8)
        yield linear_series, *sizes(300, 20_000)
        yield pairs, *sizes(500, 200), 64, 128, rng.random() < 0.5


def views(tensors):
    """As an array of speed.cpp's View."""
    words = []
    for tensor in tensors:
        dtype = DTYPES.index(str(tensor.dtype).removeprefix("torch."))
        sizes = [*tensor.shape, 0, 0, 0, 0][:4]
        words += [tensor.data_ptr(), dtype, tensor.get_device(), tensor.ndim, *sizes]
    return (ctypes.c_int64 * len(words))(*words)


def measure(library, case, workspace, seconds):
    function = getattr(library, case.function)
    arrays = [views(case.inputs), views(case.outputs), views([workspace])]

    def from_cpp():
        if function(CALLS, *arrays):
            raise RuntimeError(f"{case.function} failed")

    candidates = {"C++": Candidate(from_cpp, CALLS), "PyTorch": Candidate(case.call)}
    times = microseconds(candidates, seconds)
    for found, expected in zip(case.outputs, case.call(), strict=True):
        if expected is not None:
            torch.testing.assert_close(found, expected, rtol=0, atol=case.tolerance)
    return times["C++"], times["PyTorch"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", help="speed.cpp, built")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--seconds", type=float, default=1, help="for each side of a case")
    parser.add_argument(
        "--drawn", type=int, help="instead time that many random calls of each kind"
    )
    options = parser.parse_args()
    library = ctypes.CDLL(options.library)
    torch.manual_seed(0)
    ratios = []
    for make, *sizes in drawn(options.drawn) if options.drawn else CASES[options.device]:
        with torch.device(options.device):
            case, workspace = make(*sizes), torch.empty(2**31, dtype=torch.uint8)
        cpp, pytorch = measure(library, case, workspace, options.seconds)
        ratios.append(cpp / pytorch)
        name = f"{make.__name__}{tuple(sizes)}"
        print(
            f"{name:<36} C++ {cpp:9.1f} us  PyTorch {pytorch:9.1f} us  {ratios[-1]:.3f}", flush=True
        )
    sys.exit(max(ratios) > 1.1)


if __name__ == "__main__":
    main()
