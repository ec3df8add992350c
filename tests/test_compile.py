"""The operators under torch.compile and the other tracers."""

import jax  # noqa: F401 - once it is loaded, calls look for its arrays too
import numpy as np
import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import opm_reference
from opm_reference import ours
from scifuse import smc
from smc_reference import assert_same_bits, problem
from test_modules import filter_case, opm_case, seeded


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_filter_module(device):
    module, inputs = filter_case(device)
    compiled = torch.compile(module, fullgraph=True, options={"fallback_random": True})
    inputs[0].requires_grad_()
    for module.process_noise in (0.1, 0.3):
        found, expected = seeded(compiled, *inputs), seeded(module, *inputs)
        assert_same_bits(found, expected)
        gradients = (
            torch.autograd.grad(out[0].square().sum(), inputs[0]) for out in (found, expected)
        )
        torch.testing.assert_close(*gradients)


def test_identical_calls_draw_different_noise(device):
    module, inputs = filter_case(device)
    model = smc.LinearGaussian(A=module.A, C=module.C, Q=np.eye(4).tolist(), R=np.eye(2).tolist())

    def twice_each():
        return [module(*inputs)[0] for _ in range(2)] + [
            smc.step(model, *inputs)[0] for _ in range(2)
        ]

    a, b, c, d = torch.compile(twice_each, fullgraph=True)()
    assert (a != b).float().mean() > 0.99
    assert (c != d).float().mean() > 0.99


def test_new_keys_and_times_do_not_recompile(device):
    x, log_w, y, A, C, Q, R = problem(device, (2,), 50, 3, 2)

    def step(key, t):
        return smc.step(smc.LinearGaussian(A=A, C=C, Q=Q, R=R), x, log_w, y, key=key, t=t)

    compiled = torch.compile(step, fullgraph=True, backend="aot_eager")
    for k in range(2, 20):  # more than the compiler's limit on recompilations
        assert_same_bits(compiled(k, k + 1), step(k, k + 1))


@pytest.mark.parametrize("autocast", [False, True])
def test_opm_module(device, autocast):
    module, _ = opm_case(device)
    compiled = torch.compile(module, fullgraph=True)
    for depth in (8, 70):
        msa, mask = opm_case(device, depth)[1]
        inputs = (msa.requires_grad_(), *module.parameters())
        with torch.autocast(device, torch.bfloat16, autocast):
            results = compiled(msa, mask), module(msa, mask)
        assert_same_bits(*((z, *torch.autograd.grad(z.square().sum(), inputs)) for z in results))


def test_opm_training_with_symbolic_widths(device):
    """Past 64 rows the call asks the core, with constants, whether to keep the outer product."""
    msa, mask, weights = opm_reference.problem(device, torch.bfloat16, (70, 20, 16), 32, 24)
    weights = [weight.requires_grad_() for weight in weights]
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True, dynamic=True)
    found, expected = (function(msa, mask, weights, "boltz") for function in (compiled, ours))
    assert torch.equal(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(z.sum(), weights) for z in (found, expected)))


def test_opm_residual_in_place(device):
    module, (msa, mask) = opm_case(device)

    def block(z):
        z = z.sin()
        module(msa, mask, residual=z, inplace=True)
        return z

    z = torch.randn(2, 20, 20, 64, device=device, requires_grad=True)
    results = torch.compile(block, fullgraph=True)(z), block(z)
    inputs = (z, module.proj_a.weight)
    torch.testing.assert_close(*((y, *torch.autograd.grad(y.sum(), inputs)) for y in results))


def test_opm_operator_is_well_formed(device):
    module, (msa, mask) = opm_case(device, 70)
    arrays = (msa[0].requires_grad_(), mask, *module.parameters())
    options = ("boltz", 1e-5, 1e-3, None, False, False, -1)
    torch.library.opcheck(torch.ops.scifuse.outer_product_mean, (*arrays, None, *options, 0))


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::torch.jit.TracerWarning")
def test_tracers_see_the_operator(device):
    module, (msa, mask) = opm_case(device)
    module.requires_grad_(False)
    weights = tuple(module.parameters())
    for traced in (
        *([torch.jit.trace(module, (msa, mask))] if hasattr(torch.jit, "trace") else []),
        torch.export.export(module, (msa, mask)).module(),
        torch.compile(lambda *x: ours(*x, weights, "per_residue"), fullgraph=True, backend="eager"),
    ):
        assert torch.equal(traced(-msa, mask), module(-msa, mask))
    assert module.to("meta")(msa.to("meta"), mask.to("meta")).shape == (2, 20, 20, 64)


def test_step_operator_is_well_formed(device):
    x, *rest = problem(device, (2,), 50, 3, 2)
    options = (*[None] * 6, 3, 1, 0, False, 1.0, 1.0, True, False, True)
    arguments = (x.requires_grad_(), *rest[:2], None, *rest[2:], *options)
    torch.library.opcheck(torch.ops.scifuse.smc_step.default, arguments)


def test_tensors_of_no_axes(device):
    q, y = torch.ones((), device=device), torch.randn(5, device=device)

    def make():
        return smc.LinearGaussian(A=1, C=1, Q=q, R=q, initial_mean=0, initial_cov=1)

    def likelihood(model):
        return smc.filter(model, y, num_particles=50, key=0).log_likelihood

    model = make()
    compiled = torch.compile(likelihood, backend="aot_eager", fullgraph=True)
    for _ in range(2):
        assert compiled(model) == likelihood(make())
        q.data = q.data + 1


def test_a_step_has_its_gradient_after_export_and_under_vmap(device):
    class Step(torch.nn.Module):
        def forward(self, x):
            return smc.step(model, x, x[..., 0].detach(), x.new_ones(1), key=0, t=1).particles

    one = torch.ones(1, 1, device=device)
    model, x = smc.LinearGaussian(A=one / 2, C=one, Q=one, R=one), torch.randn(9, 1, device=device)
    exported = torch.export.export(Step(), (x,)).module()
    x.requires_grad_()
    expected = torch.autograd.grad(Step()(x).sum(), x)
    mapped = torch.vmap(Step())
    compiled = torch.compile(mapped, backend="aot_eager", fullgraph=True)
    for found in (exported(x), mapped(x[None]), compiled(x[None]), make_fx(Step())(x.detach())(x)):
        torch.testing.assert_close(torch.autograd.grad(found.sum(), x), expected)


def test_a_model_outlives_a_trace_of_fake_tensors(device):
    def step(x):
        return smc.step(model, x, x[..., 0], x.new_ones(1), key=0, t=1).particles

    model, x = smc.LinearGaussian(A=1, C=1, Q=1, R=1), torch.randn(9, 1, device=device)
    traced = make_fx(step, tracing_mode="fake")(x)
    assert torch.equal(step(x), traced(x))


def test_series_and_resampling(device):
    _, log_w, _, A, C, Q, R = problem(device, (), 50, 3, 2)
    model = smc.LinearGaussian(A=A, C=C, Q=Q, R=R, initial_mean=A[0], initial_cov=Q)

    def run(y):
        first = smc.filter(model, y[:3], num_particles=50, key=1, replicates=2)
        result = smc.filter(model, y[3:], start=first, keep="history")
        chosen = smc.resample(log_w, key=2, scheme="stratified", num_samples=7)
        last = smc.filter(model, y[3:], start=first, keep="last").mean
        kept = result.log_likelihood, result.mean, result.log_weights, *result.history
        return *kept, last, *chosen

    y = torch.randn(5, 2, device=device)
    assert_same_bits(torch.compile(run, fullgraph=True, backend="aot_eager")(y), run(y))
