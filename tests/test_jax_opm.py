"""The outer-product mean on JAX arrays, against plain PyTorch in float64."""

# ruff: noqa: F811

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

import opm_reference as reference
import scifuse
from jax_helpers import custom_calls, jax_device, run_blocks  # noqa: F401
from protein_models import load
from scifuse.opm._options import WEIGHTS


def to_jax(tensor):
    dtype = str(tensor.dtype).removeprefix("torch.")
    return jnp.asarray(tensor.detach().double().numpy(), dtype)


def to_torch(array):
    return torch.tensor(np.asarray(array).astype(float)).to(getattr(torch, array.dtype.name))


def named(weights):
    return scifuse.OpmWeights(**dict(zip(WEIGHTS, weights, strict=True)))


def problem(shape=(70, 9, 16), dtype=torch.float32, H=8, c_z=12):
    """For torch, and the same for JAX."""
    msa, mask, weights = given = reference.problem("cpu", dtype, shape, H, c_z)
    return given, (to_jax(msa), to_jax(mask), named(map(to_jax, weights)))


def opm(msa, mask, weights, **options):
    return scifuse.outer_product_mean(msa, mask, weights, convention="alphafold", **options)


def exact_gradients(msa, mask, weights):
    """Of `loss`, by the alignment and each weight."""
    leaves = [x.double().requires_grad_() for x in (msa, *weights)]
    total = reference.plain(leaves[0], mask, leaves[1:], "alphafold").sin().sum()
    return torch.autograd.grad(total, leaves)


def loss(msa, mask, weights, **options):
    return jnp.sin(opm(msa, mask, weights, **options)).sum()


def assert_close(found, exact, bound=1e-5):
    for own, truth in zip(jax.tree.leaves(found), exact, strict=True):
        assert own.shape == truth.shape
        assert reference.relative_error(to_torch(own), truth) < bound


@pytest.mark.parametrize("dtype", reference.DTYPES)
@pytest.mark.parametrize("depth", [3, 70])
def test_every_type(jax_device, dtype, depth):
    with jax.enable_x64(dtype == torch.float64):
        theirs, ours = problem((2, depth, 9, 16), dtype, H=32)
        result = opm(*ours)
        assert (isinstance(result, jax.Array), result.device) == (True, jax_device)
        np.testing.assert_array_equal(jax.jit(opm)(*ours), result)
    reference.assert_accurate(to_torch(result), *theirs, "alphafold")


def test_numpy_inputs_a_residual_and_no_mask(jax_device):
    (msa, _, weights), (jax_msa, *_) = problem()
    weights[1] = weights[7] = None
    residual = torch.randn(9, 9, 12)
    on_host = named([w if w is None else w.double().numpy() for w in weights])
    result = opm(jax_msa, None, on_host, residual=residual.numpy())
    assert_close(result, [reference.exact(msa, None, weights, "alphafold") + residual])


def test_vmap_is_one_call(jax_device):
    (msa, mask, weights), (jax_msa, jax_mask, jax_weights) = problem((2, 3, 70, 9, 16))
    residual = torch.randn(2, 9, 9, 12)

    def inner(msa, mask, residual):
        return opm(msa, mask, jax_weights, residual=residual)

    mapped = jax.vmap(jax.vmap(inner, (1, None, None)), (None, 0, 0))
    arguments = jax_msa[0].swapaxes(0, 1), jax_mask[:, 0], to_jax(residual)
    exact = reference.exact(msa[0], mask[:, :1], weights, "alphafold") + residual[:, None]
    assert_close(mapped(*arguments), [exact])
    assert custom_calls(mapped, *arguments) == 1


def test_vmap_over_weights(jax_device):
    (msa, mask, first), (jax_msa, jax_mask, _) = problem()
    second = reference.random_weights("cpu", torch.float32, 16, 8, 12)
    stacked = named([to_jax(torch.stack(pair)) for pair in zip(first, second, strict=True)])
    exact = [reference.exact(msa, mask, weights, "alphafold") for weights in (first, second)]
    assert_close(jax.vmap(opm, (None, None, 0))(jax_msa, jax_mask, stacked), [torch.stack(exact)])


@pytest.mark.parametrize("keep_bytes", [0, float("inf")])
def test_gradients(jax_device, keep_bytes):
    (msa, mask, weights), (jax_msa, jax_mask, jax_weights) = problem((2, 70, 9, 16))
    gradient = jax.grad(lambda x, w: loss(x, jax_mask, w, keep_bytes=keep_bytes), (0, 1))
    found = gradient(jax_msa[:1], jax_weights)
    assert isinstance(found[1], scifuse.OpmWeights)
    assert_close(found, exact_gradients(msa[:1], mask, weights))
    kept = re.search(r"u8\[\d+\]", str(jax.make_jaxpr(gradient)(jax_msa, jax_weights)))
    assert bool(kept) == bool(keep_bytes)


def test_gradients_and_vmap_in_either_order(jax_device):
    (msa, mask, weights), ours = problem((2, 70, 9, 16))
    summed = jax.grad(lambda *given: jax.vmap(loss, (0, 0, None))(*given).sum(), (0, 2))
    assert_close(jax.jit(summed)(*ours), exact_gradients(msa, mask, weights))
    assert custom_calls(summed, *ours) == 2
    each = zip(*(exact_gradients(msa[k], mask[k], weights) for k in range(2)), strict=True)
    exact = list(map(torch.stack, each))
    assert_close(jax.vmap(jax.grad(loss, (0, 2)), (0, 0, None))(*ours), exact)
    assert_close(jax.vmap(jax.grad(loss), (0, 0, None))(*ours), exact[:1])


def test_gradients_through_a_checkpointed_scan(jax_device):
    (msa, mask, weights), (jax_msa, jax_mask, jax_weights) = problem((3, 70, 9, 16))

    def stack(layers, weights):
        def layer(pair, own):
            return opm(*own, weights, residual=pair), None

        pair, _ = jax.lax.scan(jax.checkpoint(layer), jnp.zeros((9, 9, 12)), (layers, jax_mask))
        return jnp.sin(pair).sum()

    leaves = [x.double().requires_grad_() for x in (msa, *weights)]
    total = reference.plain(leaves[0], mask, leaves[1:], "alphafold").sum(0).sin().sum()
    assert_close(jax.grad(stack, (0, 1))(jax_msa, jax_weights), torch.autograd.grad(total, leaves))


def test_other_derivatives_are_refused():
    _, (msa, mask, weights) = problem()
    with pytest.raises(NotImplementedError, match="no gradient for the mask"):
        jax.grad(loss, 1)(msa, mask * 1.0, weights)
    with pytest.raises(NotImplementedError, match="no second derivatives"):
        jax.grad(lambda x: jax.grad(loss)(x, mask, weights).sum())(msa)
    with pytest.raises(TypeError, match="forward-mode"):
        jax.jvp(lambda x: loss(x, mask, weights), (msa,), (msa,))


def test_bad_input_is_refused_while_tracing():
    _, (msa, mask, weights) = problem()
    cases = [
        (ValueError, r"mask has shape \[70, 8\]", (msa, mask[:, 1:], weights), {}),
        (TypeError, "norm_weight has type", (msa.astype("bfloat16"), mask, weights), {}),
        (TypeError, "msa has type complex64", (msa * 1j, mask, weights), {}),
        (TypeError, "inplace=True", (msa, mask, weights), {"residual": msa, "inplace": True}),
        (ValueError, "keep_bytes", (msa, mask, weights), {"keep_bytes": -1}),
    ]
    for error, message, arguments, options in cases:
        with pytest.raises(error, match=message):
            jax.eval_shape(lambda *given, options=options: opm(*given, **options), *arguments)
    assert opm(jnp.zeros((0, *msa.shape)), mask, weights).shape == (0, 9, 9, 12)


@pytest.fixture
def alphafold(monkeypatch):
    """The real modules, their own outer-product mean, and the manual's replacement for it."""
    modules = load("alphafold.model.modules")
    original = modules.OuterProductMean
    monkeypatch.setattr(modules, "OuterProductMean", original)
    run_blocks("AlphaFold")
    assert modules.OuterProductMean is not original
    return modules, original, modules.OuterProductMean


def randomised(parameters):
    """AlphaFold starts its last layers at zero, which would hide any fault."""
    rng = np.random.default_rng(0)
    return jax.tree.map(lambda x: rng.normal(0, 0.3, x.shape).astype(x.dtype), parameters)


@jax.default_matmul_precision("highest")
def test_alphafolds_module_keeps_its_parameters(jax_device, alphafold):
    import haiku as hk
    from alphafold.model import config, utils

    model = config.model_config("model_1").model
    own = model.embeddings_and_evoformer.evoformer.outer_product_mean
    _, (msa, mask, _) = problem((40, 11, 24))
    inputs = msa, mask.at[:, -1].set(False) * 1.0, jnp.ones((11, 11, 16))

    def transformed(cls):
        def run(msa, mask, pair):
            with utils.bfloat16_context():
                return cls(own, model.global_config, 16)(msa, mask, False, residual=pair)

        return hk.without_apply_rng(hk.transform(run))

    theirs, ours = map(transformed, alphafold[1:])
    shapes = jax.eval_shape(theirs.init, jax.random.key(0), *inputs)
    assert jax.eval_shape(ours.init, jax.random.key(0), *inputs) == shapes
    parameters = randomised(shapes)

    def with_gradients(layer):
        result, back = jax.vjp(lambda p, x: layer.apply(p, x, *inputs[1:]), parameters, msa)
        return result[:-1, :-1], result[-1], back(jnp.cos(jnp.ones_like(result).cumsum(0)))

    exact = jax.tree.leaves(jax.jit(lambda: with_gradients(theirs))())
    assert_close(jax.jit(lambda: with_gradients(ours))(), [to_torch(x).double() for x in exact])

    halves = [x.astype("bfloat16") for x in inputs]
    errors = [
        jnp.linalg.norm(jax.jit(layer.apply)(parameters, *halves)[:-1, :-1] - exact[0])
        for layer in (ours, theirs)
    ]
    assert errors[0] < 2 * errors[1]


@jax.default_matmul_precision("highest")
def test_alphafolds_evoformer_block(alphafold, monkeypatch):
    import haiku as hk
    from alphafold.model import config

    modules, original, replacement = alphafold
    # It would decline too, but first imports a part of Pallas that JAX 0.12 lacks.
    monkeypatch.setattr(modules.fused_ops, "packed_attention", lambda *_: None)
    model = config.model_config("model_1").model
    model.global_config.deterministic = True
    _, (msa, mask, _) = problem((20, 6, 16))
    inputs = (
        {"msa": msa, "pair": jnp.ones((6, 6, 8))},
        {"msa": mask * 1.0, "pair": jnp.ones((6, 6))},
    )

    def block(*inputs):
        own = model.embeddings_and_evoformer.evoformer
        return modules.EvoformerIteration(own, model.global_config, False)(*inputs, False)["pair"]

    key, found = jax.random.key(0), []
    modules.OuterProductMean = original
    parameters = randomised(jax.eval_shape(hk.transform(block).init, key, *inputs))
    for modules.OuterProductMean in (original, replacement):
        lowered = jax.jit(hk.transform(block).apply).lower(parameters, key, *inputs)
        assert ("scifuse" in lowered.as_text()) == (modules.OuterProductMean is replacement)
        found.append(lowered.compile()(parameters, key, *inputs))
    assert_close(found[1], [to_torch(found[0]).double()])
