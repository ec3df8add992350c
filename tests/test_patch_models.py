"""The real packages' own modules agree with their patched copies."""

import copy
import inspect
import itertools
import sys
import types

import pytest
import torch
from torch import bfloat16, float16, float32, float64

import scifuse
from opm_reference import relative_error
from protein_models import MODELS, alignment, load, randomised


@pytest.fixture(params=MODELS)
def model(request):
    return MODELS[request.param]


def patched_copy(module):
    twin = copy.deepcopy(module)
    assert not scifuse.patch(twin).left
    return twin


def outcome(module, call, *inputs, autocast=None):
    """The result, and the gradients of the inputs and of every parameter."""
    inputs = [x.detach().requires_grad_() for x in inputs]
    torch.manual_seed(1)
    with torch.autocast(inputs[0].device.type, autocast, enabled=autocast is not None):
        result = call(module, *inputs)
    slope = torch.randn(result.shape, generator=torch.Generator().manual_seed(2))
    leaves = {**dict(enumerate(inputs)), **dict(module.named_parameters())}
    gradients = torch.autograd.grad(result, [*leaves.values()], slope.bfloat16().to(result))
    return {"result": result, **dict(zip(leaves, gradients, strict=True))}


def assert_as_accurate(ours, theirs, exact, floor):
    """At most twice the model's own error against float64, or `floor`. Theirs can be 7%."""
    for name, truth in exact.items():
        assert (ours[name].dtype, ours[name].shape) == (theirs[name].dtype, theirs[name].shape)
        error = relative_error(ours[name], truth)
        bound = max(min(2 * relative_error(theirs[name], truth), 0.03), floor)
        assert error <= bound, (name, error, bound)


def in_float64(module):
    """Several of the models call `float()` on the way, which would spoil the reference."""

    class KeepsPrecision(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, kinds, args=(), kwargs=None):
            return args[0] if function is torch.Tensor.float else function(*args, **kwargs or {})

    return copy.deepcopy(module).double(), KeepsPrecision()


@pytest.mark.parametrize(
    ("kind", "depth"),
    [
        ("full", 1),
        ("weighted", 9),
        ("one empty", 9),
        *itertools.product(("padded", "ragged"), (9, 70)),
    ],
)
def test_same_function_and_gradients(model, device, kind, depth, served):
    msa, mask = (x.to(device, float64) for x in alignment(kind, depth))
    original, keeps_precision = in_float64(model.build().to(device))
    patched = patched_copy(original)
    for options, training in itertools.product(model.options, (True, False)):

        def call(module, msa, options=options, training=training):
            return model.call(module.train(training), msa, mask, **options)

        with keeps_precision:
            expected = outcome(original, call, msa)
        served.clear()
        torch.testing.assert_close(outcome(patched, call, msa), expected, rtol=1e-10, atol=1e-10)
        assert len(served) == 1


@pytest.mark.parametrize(("kind", "depth"), [("ragged", 12), ("padded", 130)])
@pytest.mark.parametrize(
    ("dtype", "autocast"), [(float32, None), (float32, bfloat16), (bfloat16, None)], ids=str
)
def test_accuracy_at_the_real_widths(model, device, kind, depth, dtype, autocast, served):
    msa, mask = (x.to(device, dtype) for x in alignment(kind, depth, 20, c=64))
    original = model.build(64, 32, 128).to(device, dtype)
    if model is MODELS["transformers"]:
        original.norm.float()  # as its checkpoints are loaded

    def call(module, msa):
        return model.call(module, msa, mask.to(msa))

    reference, keeps_precision = in_float64(original)
    with keeps_precision:
        exact = outcome(reference, call, msa.double())
    theirs = outcome(original, call, msa, autocast=autocast)
    ours = outcome(patched_copy(original), call, msa, autocast=autocast)
    assert len(served) == 1
    assert_as_accurate(ours, theirs, exact, torch.finfo(autocast or dtype).eps)


@pytest.mark.filterwarnings("ignore:scifuse")
@pytest.mark.parametrize("autocast", [None, bfloat16, float16], ids=str)
def test_result_types(model, device, autocast, served):
    """Whatever the original accepts. Where the types agree, we serve the call."""
    floats = (float32, bfloat16, float16)
    compared = 0
    for weights in floats:
        original = model.build().to(device, weights).eval()
        patched = patched_copy(original)
        cases = itertools.product(floats, (*floats, torch.int64, torch.bool), (1, 3), model.options)
        for case in cases:
            msa_type, mask_type, depth, options = case
            msa, mask = alignment("full", depth, 5)
            inputs = msa.to(device, msa_type), mask.to(device, mask_type)
            served.clear()
            with torch.no_grad(), torch.autocast(device, autocast, enabled=autocast is not None):
                try:
                    expected = model.call(original, *inputs, **options)
                except RuntimeError:
                    continue
                result = model.call(patched, *inputs, **options)
            assert result.dtype == expected.dtype, (weights, case)
            assert relative_error(result, expected.double()) < 0.03, (weights, case)
            agree = mask_type == msa_type and msa_type in (weights, autocast)
            assert served or not agree or {autocast, msa_type} == {bfloat16, float16}, case
            compared += 1
    assert compared >= 10


def test_signature_and_report(model, served):
    original = model.build()
    patched = copy.deepcopy(original)
    assert scifuse.patch(patched) == scifuse.PatchReport({"": model.name}, {})
    assert inspect.signature(patched.forward) == inspect.signature(original.forward)

    given = []
    patched.register_forward_pre_hook(lambda module, arguments: given.extend(arguments))
    expected = model.call(patched, *alignment())
    names = ["msa"] if len(given) == 1 else inspect.signature(original.forward).parameters
    by_name = dict(zip(names, given, strict=False))
    assert torch.equal(patched(**by_name), expected)
    torch.testing.assert_close(original(**by_name), expected)
    assert len(served) == 2


@pytest.mark.parametrize("name", ["openfold", "openfold3", "protenix"])
@pytest.mark.parametrize("batch", [(), (2, 3)])
def test_no_mask_and_any_batch(name, batch, device, served):
    original = MODELS[name].build().to(device)
    patched = patched_copy(original)
    for depth in (1, 7, 80):
        msa = torch.randn(*batch, depth, 6, original.c_m, device=device)
        torch.testing.assert_close(patched(msa), original(msa))
    assert len(served) == 3


@pytest.mark.parametrize("name", ["openfold", "protenix"])
def test_float16_autocast_runs_in_float32_where_the_model_does(name, cuda, served):
    original = MODELS[name].build().to(cuda)
    msa, mask = (x.to(cuda) for x in alignment())
    with torch.autocast(cuda, float16):
        torch.testing.assert_close(patched_copy(original)(msa, mask), original(msa, mask))
    assert len(served) == 1


def test_the_default_layer_norm_of_protenix(monkeypatch, served):
    """Its kernel needs a compiler and a GPU, but a patched module does not call it."""
    monkeypatch.setitem(sys.modules, "fast_layer_norm_cuda_v2", types.ModuleType("kernel"))
    original = MODELS["protenix"].build()
    layer = copy.deepcopy(original)
    fused = load("protenix.model.layer_norm.layer_norm").FusedLayerNorm
    layer.layer_norm = fused(original.c_m, eps=original.layer_norm.eps)
    layer.load_state_dict(original.state_dict())
    inputs = alignment()
    torch.testing.assert_close(patched_copy(layer)(*inputs), original(*inputs))
    assert len(served) == 1


def test_some_rows_of_esmfold():
    original = MODELS["esm"].build()
    msa, mask = (x.transpose(1, 2) for x in alignment())
    with pytest.warns(UserWarning, match="some rows"):
        assert torch.equal(patched_copy(original)(msa, mask, (2, 5)), original(msa, mask, (2, 5)))


@pytest.mark.filterwarnings("ignore:.*use_reentrant")
def test_whole_msa_module_of_boltz(device, served):
    trunk = load("boltz.model.modules.trunkv2")
    module = trunk.MSAModule(16, 16, 12, 2, 0.0, 0.0, 8, 2, activation_checkpointing=True)
    original = randomised(module).to(device)
    _, mask = alignment("padded")
    features = {
        "msa": torch.randint(20, mask.shape),
        "msa_mask": mask.long(),
        "token_pad_mask": mask[:, 0],
        **{k: torch.rand_like(mask) for k in ("has_deletion", "deletion_value", "msa_paired")},
    }
    features = {name: x.to(device) for name, x in features.items()}
    inputs = [torch.randn(shape).to(device) for shape in ((2, 11, 11, 16), (2, 11, 12))]
    patched = copy.deepcopy(original)
    assert [*scifuse.patch(patched).replaced] == [f"layers.{k}.outer_product_mean" for k in (0, 1)]

    def trained(module):
        leaves = [x.clone().requires_grad_() for x in inputs]
        result = module(*leaves, features)
        result.square().mean().backward()
        return [result, *(x.grad for x in (*leaves, *module.parameters()))]

    ours, theirs = trained(patched), trained(original)
    largest = max(gradient.abs().max().item() for gradient in theirs[1:])
    assert relative_error(ours[0], theirs[0].double()) < 1e-5
    torch.testing.assert_close(ours[1:], theirs[1:], rtol=1e-4, atol=1e-5 * largest)
    assert len(served) == 4  # each block is computed again for its gradients
