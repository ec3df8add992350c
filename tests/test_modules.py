"""The two modules as parts of a PyTorch program."""

import copy
import pickle
import subprocess
import sys

import pytest
import torch
from torch.nn.utils import parametrizations, prune

from opm_reference import exact, relative_error
from scifuse import smc
from scifuse.bench import plain_torch
from scifuse.nn import OuterProductMean, ParticleFilterStep
from scifuse.smc import _torch_stream
from smc_reference import assert_same_bits, problem


def filter_case(device, dtype=torch.float32, count=1024, size=4):
    module = ParticleFilterStep(size, 2, count).to(device, dtype)
    module.A += torch.randn_like(module.A) / 10
    return module, problem(device, (3,), count, size, 2, dtype)[:3]


def opm_case(device, depth=8):
    msa, mask = torch.randn(2, depth, 20, 64), torch.rand(2, depth, 20) < 0.9
    return OuterProductMean(64, 64).to(device), [msa.to(device), mask.float().to(device)]


def seeded(function, *arguments, **options):
    torch.manual_seed(1)
    result = function(*arguments, **options)
    return result if isinstance(result, tuple) else (result,)


def plain_step(module, *inputs):
    return seeded(
        plain_torch.step, *inputs, module.A, module.C, module.process_noise, module.obs_noise
    )


@pytest.fixture(params=[filter_case, opm_case])
def case(request, device):
    return request.param(device)


@pytest.mark.parametrize(("count", "size"), [(1024, 4), (777, 5), (3, 1), (2000, 20)])
def test_filter_follows_torchs_random_stream(smc_device, count, size):
    module, inputs = filter_case(smc_device, count=count, size=size)
    for module.process_noise, module.obs_noise in ((0.1, 0.5), (0.7, 2.0)):
        particles, log_weights = seeded(module, *inputs)
        after = torch.rand(4, device=smc_device)
        expected, expected_log_weights = plain_step(module, *inputs)
        assert torch.equal(torch.rand(4, device=smc_device), after)
        # The plain float32 running sum puts a few slots on a neighbour.
        assert ((particles - expected).abs().amax(-1) < 1e-5).float().mean() > 0.995
        torch.testing.assert_close(log_weights, expected_log_weights)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (3, 777, 5), (300, 3, 2), (2, 3, 100, 4), (700, 1024, 4), (1, 300_001, 3)]
)
@pytest.mark.parametrize("transposed", [False, True])
def test_filter_draws_the_bits_that_torch_would(device, shape, transposed, monkeypatch):
    monkeypatch.setattr(_torch_stream, "is_only_drawer", lambda: True)  # whatever threads are left
    module = ParticleFilterStep(shape[-1], 2, shape[-2]).to(device)
    x = torch.randn(shape, device=device)
    x = x.mT.contiguous().mT if transposed else x
    log_w, y = x[..., 0].clone(), torch.randn(*shape[:-2], 2, device=device)

    def twice(particles):
        torch.manual_seed(2**63 + 5)
        results = [module(particles, log_w, y)[0].detach() for _ in range(2)]
        return *results, torch.rand(3, device=device)

    # A call that autograd records always asks torch for its draws.
    assert_same_bits(twice(x), twice(x.detach().requires_grad_()))
    if x.is_cuda:
        assert _torch_stream.stream_of(x.device) is not None


def test_filter_does_not_wait_where_that_is_an_error(cuda, monkeypatch):
    monkeypatch.setattr(_torch_stream, "_streams", {})
    module, x = ParticleFilterStep(4, 2, 50).cuda(), torch.randn(3, 50, 4, device=cuda)
    torch.cuda.set_sync_debug_mode("error")
    try:
        moved, _ = module(x, x[..., 0], x[:, 0, :2])
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert moved.isfinite().all()


@pytest.mark.parametrize("key", [0, -1, 2**63 - 1, 2**63, 2**64 - 1, True])
def test_filter_has_the_same_bits_whatever_it_must_convert(device, key):
    module = ParticleFilterStep(3, 2, 70).to(device)
    x, y = torch.randint(-9, 9, (2, 70, 3), device=device), torch.ones(2, device=device)
    log_w = torch.zeros(70, device=device)
    expected = module(x.float(), log_w, y, key=key)
    for given in (x, x.tolist(), x.float().requires_grad_(), torch._neg_view(-x.float())):
        assert_same_bits([own.detach() for own in module(given, log_w, y, key=key)], expected)


def test_filter_leaves_the_generator_to_torch_beside_another_thread():
    script = (
        "import threading; from scifuse.smc._torch_stream import is_only_drawer\n"
        "print(is_only_drawer())\n"
        "for name in ('tqdm_monitor', 'loader'):\n"
        "    threading.Thread(target=threading.Event().wait, name=name, daemon=True).start()\n"
        "    print(is_only_drawer())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.split() == ["True", "True", "False"]


def test_filter_takes_tensors_as_noise_and_broadcasts(device):
    module, (x, log_w, y) = filter_case(device, torch.float64)
    expected = seeded(module, x[0].repeat(3, 1, 1), log_w, y)
    module.process_noise = torch.full((4,), 0.1, dtype=torch.float64)
    module.obs_noise = torch.tensor(0.5)
    torch.testing.assert_close(seeded(module, x[0], log_w, y), expected)


def test_filter_with_a_key_is_the_functional_step(device):
    module, inputs = filter_case(device, torch.float64)
    Q, R = (torch.eye(n).to(module.A) * s**2 for n, s in ((4, 0.1), (2, 0.5)))
    model = smc.LinearGaussian(A=module.A, C=module.C, Q=Q, R=R, starts_before_data=True)
    torch.testing.assert_close(module(*inputs, key=9), smc.step(model, *inputs, key=9, t=0)[:2])


@pytest.mark.parametrize("name", ["process_noise", "obs_noise"])
def test_bad_noise_is_named(name):
    module, inputs = filter_case("cpu")
    setattr(module, name, float("nan"))
    with pytest.raises(ValueError, match=f"^{name} "):
        module(*inputs)


def test_gradient_matches_plain_pytorch(smc_device):
    module, inputs = filter_case(smc_device, torch.float64, count=300)
    leaves = [inputs[0].requires_grad_(), module.A.requires_grad_()]
    direction = torch.randn_like(inputs[0])
    outputs = seeded(module, *inputs)
    assert not outputs[1].requires_grad
    torch.testing.assert_close(
        torch.autograd.grad(outputs[0], leaves, direction),
        torch.autograd.grad(plain_step(module, *inputs)[0], leaves, direction),
    )


@pytest.mark.parametrize("t", [0, 1])
def test_gradient_of_a_broadcast_step_to_second_order(device, t):
    x, log_w, y, A, C, Q, R = problem(device, (2,), 5, 2, 1, torch.float64)

    def particles(x, A):
        return smc.step(smc.LinearGaussian(A=A, C=C, Q=Q, R=R), x, log_w, y, key=0, t=t).particles

    leaves = (x[0].clone().requires_grad_(), A.requires_grad_())
    assert torch.autograd.gradcheck(particles, leaves)
    assert torch.autograd.gradgradcheck(particles, leaves)


def test_gradients_that_do_not_exist_are_errors(device):
    x, log_w, y, A, C, Q, R = problem(device, (), 5, 2, 1)
    model = smc.LinearGaussian(A=A, C=C.requires_grad_(), Q=Q.requires_grad_(), R=R)
    with pytest.raises(NotImplementedError, match="log_likelihood"):
        smc.step(model, x, log_w, y).log_likelihood.backward()
    with pytest.raises(NotImplementedError, match="process noise"):
        smc.step(model, x, log_w, y).particles.sum().backward()
    module, (msa, mask) = opm_case(device)
    with pytest.raises(NotImplementedError, match="forward-mode"):
        torch.func.jvp(lambda msa: module(msa, mask), (msa,), (msa,))


def test_state_dicts():
    assert list(ParticleFilterStep(4, 2, 8).state_dict()) == ["A", "C"]
    layers = ("layer_norm", "proj_a", "proj_b", "out_proj")
    keys = [f"{layer}.{name}" for layer in layers for name in ("weight", "bias")]
    assert list(OuterProductMean(8, 4).state_dict()) == keys


@pytest.mark.parametrize("convention", ["per_residue", "esmfold"])
def test_opm_module_uses_its_convention_and_current_weights(device, convention):
    _, (msa, mask) = opm_case(device)
    module = OuterProductMean(64, 24, 8, convention=convention).to(device)
    torch.nn.utils.parametrizations.weight_norm(module.proj_a)
    layers = (module.layer_norm, module.proj_a, module.proj_b, module.out_proj)
    with torch.no_grad():
        for _ in range(2):
            module.out_proj.weight.normal_()
            weights = [w for layer in layers for w in (layer.weight, layer.bias)]
            assert relative_error(module(msa, mask), exact(msa, mask, weights, convention)) < 1e-6


def test_opm_module_refuses_layers_that_compute_more():
    class Shifted(torch.nn.Linear):
        def forward(self, x):
            return super().forward(x) + 1

    layer, msa = OuterProductMean(8, 8, 4), torch.randn(2, 3, 8)
    prune.l1_unstructured(layer.out_proj, "weight", 0.5)
    with pytest.raises(TypeError, match="weight is computed by a hook"):
        layer(msa)
    prune.remove(layer.out_proj, "weight")
    expected = layer(msa)
    parametrizations.weight_norm(layer.proj_b).register_forward_pre_hook(lambda *_: None)
    torch.testing.assert_close(layer(msa), expected)
    layer.out_proj.forward = abs
    with pytest.raises(
        TypeError, match="out_proj is a Linear; expected torch's own layer and forward"
    ):
        layer(msa)
    layer.proj_a = Shifted(8, 4)
    with pytest.raises(TypeError, match="proj_a is a Shifted"):
        layer(msa)


def test_opm_module_refuses_what_it_would_ignore():
    with pytest.raises(ValueError, match=r"^convention "):
        OuterProductMean(8, 4, convention="alphafold2")
    module, inputs = opm_case("cpu")
    module.proj_a = torch.nn.Sequential(module.proj_a)
    with pytest.raises(TypeError, match=r"^proj_a "):
        module(*inputs)


def test_copies_and_pickles(case):
    module, inputs = case
    expected = seeded(module, *inputs)
    for clone in (copy.deepcopy(module), pickle.loads(pickle.dumps(module))):
        assert_same_bits(seeded(clone, *inputs), expected)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_without_gradients(case, mode):
    module, inputs = case
    expected = seeded(module, *inputs)
    with mode():
        assert_same_bits(seeded(module, *inputs), expected)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_opm_under_autocast(opm_device, dtype):
    module, (msa, mask) = opm_case(opm_device)
    weights = tuple(module.parameters())
    for given in (msa, msa.half(), msa.bfloat16()):
        truth = exact(given, mask, weights, "per_residue")
        with torch.autocast(opm_device, dtype):
            result = module(given, mask)
            theirs = plain_torch.outer_product_mean(given.float(), mask, weights)
        assert result.dtype == theirs.dtype == dtype
        assert relative_error(result, truth) <= 2 * relative_error(theirs, truth)


def test_filter_stays_in_float32_under_autocast(device):
    module, (x, log_w, y) = filter_case(device)
    y = y.bfloat16()
    expected = seeded(module, x, log_w, y.float())
    with torch.autocast(device, torch.bfloat16):
        assert_same_bits(seeded(module, x, log_w, y), expected)


def test_side_stream(cuda, case):
    module, inputs = case
    module.to(cuda)
    inputs = [array.to(cuda) for array in inputs]
    expected = seeded(module, *inputs)
    late = torch.zeros_like(inputs[0])
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)  # a launch on any other stream would read the zeros
        result = seeded(module, late.copy_(inputs[0]), *inputs[1:])
    torch.cuda.synchronize()
    assert_same_bits(result, expected)


def capture(function):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = function()
    return lambda: (graph.replay(), output.clone())[1]


def test_graph_replays_draw_fresh_noise(cuda, smc_device):
    module, inputs = filter_case(cuda, count=3000)
    model = smc.LinearGaussian(
        A=module.A, C=module.C, Q=module.A @ module.A.T, R=module.C @ module.C.T
    )
    key = torch.tensor(0, device=cuda)
    for function in (
        lambda: module(*inputs)[0],
        lambda: module(*inputs, key=key.add_(1))[0],
        lambda: smc.step(model, *inputs)[0],
    ):
        replay = capture(function)
        first, second = replay(), replay()
        assert first.isfinite().all()
        assert (first != second).float().mean() > 0.99
    assert torch.equal(capture(lambda: module(*inputs, key=key)[0])(), module(*inputs, key=2)[0])


@pytest.mark.parametrize("autocast", [False, True])
def test_graph_replays_read_new_inputs(cuda, opm_device, autocast):
    module, (msa, mask) = opm_case(cuda)
    with torch.no_grad(), torch.autocast(cuda, torch.bfloat16, autocast):
        replay = capture(lambda: module(msa, mask))
        msa.normal_()
        module.out_proj.weight.normal_()
        assert torch.equal(replay(), module(msa, mask))
