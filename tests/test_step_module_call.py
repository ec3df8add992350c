"""`nn.ParticleFilterStep` skips torch's own call only when nothing could tell."""

from unittest import mock

import pytest
import torch
from torch.nn.modules import module as modules

from scifuse._adapters.torch import HOST
from scifuse.nn import ParticleFilterStep


@pytest.fixture
def inputs(device):
    return [torch.randn(shape, device=device) for shape in [(2, 50, 3), (2, 50), (2, 2)]]


@pytest.fixture
def step(device):
    return ParticleFilterStep(3, 2, 50).to(device)


def same(found, expected):
    return len(found) == 2 and all(map(torch.equal, found, expected))


def test_every_way_to_pass_the_arguments_agrees(step, inputs):
    x, w, y = inputs
    expected = step.forward(x, w, y, torch.tensor(7, device=x.device))
    assert same(step(x, w, y, 7), expected)
    assert same(step(x, w, y, key=7), expected)
    assert same(step(x, w, observation=y, key=7), expected)
    assert same(step.forward(x, w, y, 7), expected)
    assert not same(step(x, w, y, 8), expected)
    for args, kwargs in [((7,), {"key": 7}), ((), {"seed": 7}), ((7, 7), {})]:
        with pytest.raises(TypeError, match="argument"):
            step(x, w, y, *args, **kwargs)


@pytest.mark.parametrize(
    "register",
    [
        lambda step, hook: step.register_forward_hook(hook),
        lambda step, hook: step.register_forward_pre_hook(hook),
        lambda step, hook: modules.register_module_forward_hook(hook),
        lambda step, hook: modules.register_module_forward_pre_hook(hook),
    ],
)
def test_hooks_run(step, inputs, register):
    expected, hook = step(*inputs, 7), mock.Mock(return_value=None)
    with register(step, hook):
        assert same(step(*inputs, 7), expected)
    step(*inputs, 7)
    assert hook.call_count == 1


def test_a_replaced_forward_runs(step, inputs):
    class Own(ParticleFilterStep):
        def forward(self, *inputs):
            return "own"

    assert Own(3, 2, 50).to(inputs[0].device)(*inputs, 7) == "own"
    for owner in (step, ParticleFilterStep):
        with mock.patch.object(owner, "forward", return_value="replaced"):
            assert step(*inputs, 7) == "replaced"


def test_a_module_that_is_compiled_in_place_runs_its_graph(step, inputs):
    expected, graphs = step(*inputs, 7), []
    step.compile(backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True)
    assert same(step(*inputs, 7), expected)
    assert len(graphs) == 1


def test_a_parametrised_matrix_is_used(step, inputs):
    expected = step(*inputs, 7)
    step.A = -step.A
    torch.nn.utils.parametrize.register_parametrization(step, "A", Negated())
    assert same(step(*inputs, 7), expected)


class Negated(torch.nn.Module):
    def forward(self, matrix):
        return -matrix


@pytest.mark.parametrize("particles", [50, 1024, 5000])
def test_the_quick_ways_to_allocate_give_the_same(monkeypatch, device, step, particles):
    inputs = [torch.randn(16, *own, device=device) for own in [(particles, 3), (particles,), (2,)]]
    expected = step(*inputs, 7)
    monkeypatch.setattr(HOST, "allocates_quickly", True)
    assert same(step(*inputs, 7), expected)


def test_an_unsupported_type_is_named(step, inputs):
    x, w, y = inputs
    with pytest.raises(TypeError, match=r"^particles .*complex64"):
        step(x.to(torch.complex64), w, y, 7)
