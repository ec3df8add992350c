"""What `scifuse.patch` keeps, what it leaves alone, and how it lives with the rest of PyTorch."""

import copy
import importlib.util
import inspect
import pathlib
import pickle
from multiprocessing.reduction import ForkingPickler

import pytest
import torch
from torch import distributed, nn
from torch.distributed import fsdp
from torch.nn.utils import parametrizations, prune
from torch.utils.checkpoint import checkpoint

import scifuse
import scifuse.nn
from protein_models import MODELS, C, alignment
from test_process import python


class Trunk(nn.Module):
    def __init__(self, name="boltz"):
        super().__init__()
        self.embed = nn.Linear(C, C)
        self.blocks = nn.ModuleList(MODELS[name].build() for _ in range(2))

    def forward(self, msa, mask):
        return sum(block(self.embed(msa), mask) for block in self.blocks)


@pytest.fixture
def pair():
    """A model, and a patched copy."""
    original = Trunk()
    patched = copy.deepcopy(original)
    scifuse.patch(patched)
    return original, patched


def trained(model, inputs, steps=3):
    optimiser = torch.optim.SGD(model.parameters(), 0.05, momentum=0.9)
    for _ in range(steps):
        optimiser.zero_grad()
        result = model(*inputs)
        result.square().mean().backward()
        optimiser.step()
    return result


def test_modules_and_parameters_stay_the_same_objects(served):
    model, inputs = Trunk(), alignment()
    cls, expected = type(model.blocks[0]), model(*inputs)

    def contents():
        named = (*model.named_modules(), *model.named_parameters())
        return [(name, id(x)) for name, x in named], [*model.state_dict()], repr(model)

    before = contents()
    report = scifuse.patch(model)
    assert (report.replaced, report.left) == ({"blocks.0": "Boltz", "blocks.1": "Boltz"}, {})
    assert "replaced blocks.1: Boltz" in str(report)
    assert contents() == before
    assert isinstance(model.blocks[0], cls)
    assert scifuse.patch(model) == report
    torch.testing.assert_close(model(*inputs), expected)
    Trunk()(*inputs)
    assert len(served) == 2

    assert scifuse.unpatch(model) == ["blocks.0", "blocks.1"]
    assert scifuse.unpatch(model) == []
    assert contents() == before
    assert type(model.blocks[0]) is cls
    assert torch.equal(model(*inputs), expected)
    assert len(served) == 2


def test_finding_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"no outer-product mean to replace in Linear.*Boltz"):
        scifuse.patch(nn.Linear(2, 2))
    with pytest.raises(ValueError, match="scifuse's own module already"):
        scifuse.patch(scifuse.nn.OuterProductMean(4, 4))
    with pytest.raises(TypeError, match="model is a dict"):
        scifuse.patch({})


def _subclass(layer):
    class Doubled(type(layer)):
        def forward(self, m, mask):
            return 2 * super().forward(m, mask)

    layer.__class__ = Doubled


def _subclass_of_a_helper(layer):
    class Doubled(type(layer)):
        def _opm(self, a, b):
            return 2 * super()._opm(a, b)

    layer.__class__ = Doubled


def _replace_a_helper(layer):
    layer._opm = lambda a, b: 2 * type(layer)._opm(layer, a, b)


class Adapted(nn.Linear):
    def forward(self, x):
        return super().forward(x) + 1


CHANGES = {
    "its _opm has been replaced": _replace_a_helper,
    "its linear_1 is a Adapted": lambda layer: setattr(layer, "linear_1", Adapted(C, 8)),
    "its layer_norm is a RMSNorm": lambda layer: setattr(layer, "layer_norm", nn.RMSNorm(C)),
    "its layer norm has no scale": lambda layer: setattr(layer.layer_norm, "weight", None),
    "its linear_2 has hooks": lambda layer: prune.l1_unstructured(layer.linear_2, "weight", 0.5),
    "its linear_out has hooks": lambda layer: layer.linear_out.register_forward_hook(
        lambda module, inputs, output: -output
    ),
    "its linear_1 has a forward": lambda layer: setattr(
        layer.linear_1, "forward", lambda x: x[..., :8]
    ),
    "its linear_out sets its own precision": lambda layer: setattr(
        layer.linear_out, "precision", torch.float16
    ),
}


@pytest.mark.parametrize(
    ("reason", "change"),
    [
        *CHANGES.items(),
        ("Doubled changes the forward pass of Protenix", _subclass),
        ("Doubled changes the forward pass of Protenix", _subclass_of_a_helper),
        ("its forward has been replaced", lambda layer: setattr(layer, "forward", layer.forward)),
    ],
)
def test_a_changed_module_is_left_and_reported(reason, change, served):
    model, inputs = Trunk("protenix"), alignment()
    change(model.blocks[1])
    expected = model.blocks[1](*inputs)
    report = scifuse.patch(model)
    assert (list(report.replaced), list(report.left)) == (["blocks.0"], ["blocks.1"])
    assert reason in report.left["blocks.1"]
    assert torch.equal(model.blocks[1](*inputs), expected)
    assert not served
    with pytest.raises(ValueError, match=reason):
        scifuse.patch(model.blocks[1])


@pytest.mark.parametrize(("reason", "change"), CHANGES.items())
def test_a_change_after_patching_takes_effect(reason, change, served):
    layer, inputs = MODELS["protenix"].build(), alignment()
    scifuse.patch(layer)
    layer(*inputs)
    change(layer)
    with pytest.warns(UserWarning, match=reason):
        result = layer(*inputs)
    scifuse.unpatch(layer)
    assert torch.equal(result, layer(*inputs))
    assert len(served) == 1


def test_a_change_to_the_class_takes_effect(monkeypatch):
    layer = MODELS["boltz"].build()
    cls = type(layer)
    scifuse.patch(layer)
    monkeypatch.setattr(cls, "forward", lambda self, m, mask: "changed")
    with pytest.warns(UserWarning, match="its forward has been replaced"):
        assert layer(*alignment()) == "changed"
    with pytest.raises(ValueError, match="not that of a known release"):
        scifuse.patch(cls(4, 4, 4))


@pytest.mark.parametrize(
    ("old", "new", "known"),
    [
        ("# Expand mask", '"""Another remark."""\n# in the margin', True),
        ("chunk_size: int =", "chunk_size: int | None =", True),
        ("clamp(min=1)", "clamp(min=2)", False),
        ("chunk_size: int = None", "chunk_size: int = 4", False),
    ],
)
def test_a_fork_is_known_by_its_code_and_not_its_name(tmp_path, old, new, known):
    cls = type(MODELS["boltz"].build())
    text = pathlib.Path(inspect.getfile(cls)).read_text()
    assert old in text
    (tmp_path / "fork.py").write_text(text.replace(old, new))
    spec = importlib.util.spec_from_file_location(cls.__module__, tmp_path / "fork.py")
    fork = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(fork)
    report = scifuse.patch(nn.Sequential(cls(4, 4, 4), fork.OuterProductMean(4, 4, 4)))
    assert ("1" in report.replaced, "1" in report.left) == (known, not known)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_a_traced_module_is_reported():
    model = Trunk()
    model.blocks[1] = torch.jit.trace(model.blocks[1], alignment())
    assert list(scifuse.patch(model).left) == ["blocks.1"]


def test_changes_that_keep_the_computation(served):
    class Renamed(type(MODELS["boltz"].build())):
        def describe(self):
            return "the same"

    layer, inputs = Renamed(C, 8, 16), alignment()
    nn.init.normal_(layer.proj_o.weight, 0, 0.1)
    layer.proj_a = parametrizations.weight_norm(nn.Linear(C, 8))
    layer.register_forward_hook(lambda module, inputs, output: output + 1)
    original = copy.deepcopy(layer)
    scifuse.patch(layer)
    torch.testing.assert_close(trained(layer, inputs), trained(original, inputs))
    assert len(served) == 3


def _mask_gradient(model, msa, mask):
    return torch.autograd.grad(model(msa, mask.requires_grad_()).sum(), mask)


def _under_a_global_hook(model, msa, mask):
    with nn.modules.module.register_module_forward_hook(lambda module, inputs, out: out + 1):
        return model(msa, mask)


def _with_unequal_projections(model, msa, mask):
    torch.manual_seed(0)
    model.blocks[0].proj_a, model.blocks[0].proj_b = nn.Linear(C, 4), nn.Linear(C, 16)
    return model.blocks[0](msa, mask)


class Tagged(torch.Tensor):
    pass


@pytest.mark.parametrize(
    ("reason", "use"),
    [
        ("mask needs a gradient", _mask_gradient),
        ("hooks on all modules", _under_a_global_hook),
        ("unusual shapes", _with_unequal_projections),
        ("rows and columns", lambda model, msa, mask: model(msa, mask[:, :1])),
        ("empty", lambda model, msa, mask: model(msa[:, :0], mask[:, :0])),
        ("subclass", lambda model, msa, mask: model(msa.as_subclass(Tagged), mask)),
        ("torch.func", lambda model, *inputs: torch.vmap(model)(*(x[:, None] for x in inputs))),
        ("device meta", lambda model, *xs: model.to("meta")(*(x.to("meta") for x in xs)).shape),
    ],
)
def test_calls_that_only_the_model_can_serve(pair, reason, use, served):
    original, patched = pair
    inputs = alignment()
    with pytest.warns(UserWarning, match=reason):
        result = use(patched, *inputs)
    torch.testing.assert_close(result, use(original, *inputs), rtol=0, atol=0)
    assert not served


def test_mixed_types_are_refused_as_before(pair):
    msa, mask = alignment()
    with pytest.warns(UserWarning, match="types"), pytest.raises(RuntimeError, match="dtype"):
        pair[1].blocks[0](msa.bfloat16(), mask)


def _sent_to_a_worker(model):
    return pickle.loads(ForkingPickler.dumps(model))


def _replica(model):
    """As `nn.DataParallel` makes one."""
    twin = copy.deepcopy(model)
    for k, block in enumerate(model.blocks):
        replica = block._replicate_for_data_parallel()
        replica._modules = twin.blocks[k]._modules
        twin.blocks[k] = replica
    return twin


@pytest.mark.parametrize("duplicate", [copy.deepcopy, _replica, _sent_to_a_worker])
def test_a_copy_is_patched_and_uses_its_own_weights(pair, duplicate, served):
    original, patched = pair
    inputs = alignment()
    twin = duplicate(patched)
    for model in (twin, original):
        model.blocks[0].proj_o.weight = nn.Parameter(-model.blocks[0].proj_o.weight)
    torch.testing.assert_close(twin(*inputs), original(*inputs))
    assert not torch.allclose(patched(*inputs), original(*inputs))
    assert len(served) == 4


def test_a_shallow_copy_is_patched(pair, served):
    copy.copy(pair[1].blocks[0])(*alignment())
    assert len(served) == 1


def test_moving_average(pair, served):
    inputs, results = alignment(), []
    for model in pair:
        update = torch.optim.swa_utils.get_ema_multi_avg_fn(0.5)
        average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=update)
        for _ in range(2):
            trained(model, inputs, steps=1)
            average.update_parameters(model)
        results.append(average(*inputs))
    torch.testing.assert_close(*results)
    assert len(served) == 6


def test_checkpoints_load_without_scifuse(pair, tmp_path):
    original, patched = pair
    inputs, file = alignment(), tmp_path / "checkpoint.pt"
    layer = patched.blocks[0]
    torch.save((layer, layer.state_dict(), inputs, original.blocks[0](*inputs)), file)
    program = """
import sys, torch
sys.modules["scifuse"] = None
layer, state, inputs, expected = torch.load(sys.argv[1], weights_only=False)
layer.load_state_dict(state)
print(torch.allclose(layer(*inputs), expected, atol=1e-5))
"""
    assert python("-c", program, file) == "True\n"


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(pair, reentrant, served):
    msa, mask = alignment(depth=70)
    for model in pair:
        result = checkpoint(model, msa.requires_grad_(), mask, use_reentrant=reentrant)
        result.square().mean().backward()
    torch.testing.assert_close(*([p.grad for p in model.parameters()] for model in pair))
    assert len(served) == 4


@pytest.mark.parametrize("name", ["boltz", "protenix", "esm", "rf3"])
def test_compiles_to_one_graph(name, device, served):
    model = MODELS[name]
    original = model.build().to(device)
    patched = copy.deepcopy(original)
    scifuse.patch(patched)
    torch.compiler.reset()
    compiled = torch.compile(patched, fullgraph=True, backend="aot_eager")
    for depth, autocast in ((5, False), (7, False), (9, False), (9, True)):
        inputs = [x.to(device) for x in alignment(depth=depth)]
        found = []
        for layer in (compiled, patched):
            with torch.autocast(device, torch.bfloat16, autocast):
                result = model.call(layer, *inputs, **model.options[-1])
            found.append((result, torch.autograd.grad(result.sum(), [*layer.parameters()])))
        torch.testing.assert_close(*found)
    assert len(served) == 8


def test_a_compiled_model_can_be_patched_and_unpatched(served):
    torch.compiler.reset()
    model, inputs = torch.compile(Trunk(), fullgraph=True, backend="eager"), alignment()
    expected = model(*inputs)
    scifuse.patch(model)
    torch.testing.assert_close(model(*inputs), expected)
    assert len(served) == 2
    with pytest.warns(UserWarning, match="rows and columns"):
        model(inputs[0], inputs[1][:, :1])
    scifuse.unpatch(model)
    assert torch.equal(model(*inputs), expected)
    assert len(served) == 2


@pytest.fixture
def process_group(device):
    backend = "nccl" if device == "cuda" else "gloo"
    distributed.init_process_group(backend, store=distributed.HashStore(), rank=0, world_size=1)
    yield
    distributed.destroy_process_group()


def _fully_shard(model, device):
    mesh = distributed.init_device_mesh(device, (1,))
    for module in (*model.blocks, model):
        fsdp.fully_shard(module, mesh=mesh)
    return model


def _flat_shards(model, device):
    policy = fsdp.wrap.ModuleWrapPolicy({type(MODELS["boltz"].build())})
    where = torch.device(device, 0 if device == "cuda" else None)
    return fsdp.FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=where)


@pytest.mark.filterwarnings("ignore:FSDP")
@pytest.mark.usefixtures("process_group")
@pytest.mark.parametrize("patch_first", [True, False])
@pytest.mark.parametrize(
    "wrap",
    [lambda model, _: nn.parallel.DistributedDataParallel(model), _fully_shard, _flat_shards],
)
def test_distributed_wrappers(wrap, patch_first, device, served):
    original, inputs = Trunk().to(device), [x.to(device) for x in alignment()]
    model = copy.deepcopy(original)
    if patch_first:
        scifuse.patch(model)
    model = wrap(model, device)
    assert len(scifuse.patch(model).replaced) == 2
    torch.testing.assert_close(trained(model, inputs), trained(original, inputs))
    assert len(scifuse.unpatch(model)) == 2
    torch.testing.assert_close(trained(model, inputs), trained(original, inputs))
    assert len(served) == 6
