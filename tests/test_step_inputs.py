"""What `smc.step` accepts, and what it refuses."""

import copy
import pickle

import numpy as np
import pandas as pd
import pytest
import torch

from scifuse import smc
from smc_reference import assert_same_bits, problem, public_step

NAMES = ("particles", "log_weights", "observation", "A", "C", "Q", "R")


def numpy_problem(dtype=torch.float64):
    return [array.numpy() for array in problem("cpu", (2,), 50, 3, 2, dtype, correlated=True)]


def test_numpy_and_torch_agree(device):
    arrays = numpy_problem()
    from_numpy = public_step(*arrays, device=device)
    assert all(type(array) is np.ndarray for array in from_numpy)
    tensors = [torch.from_numpy(array).to(device) for array in arrays]
    for inputs in (tensors, tensors[:3] + arrays[3:], arrays[:3] + tensors[3:]):
        result = public_step(*inputs)
        assert result.particles.device.type == device
        assert_same_bits([array.cpu().numpy() for array in result], from_numpy)
    moved = public_step(*map(torch.from_numpy, arrays), device=device)
    assert_same_bits([array.cpu().numpy() for array in moved], from_numpy)


def read_only(array):
    array = array.copy()
    array.flags.writeable = False
    return array


def misaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


@pytest.mark.parametrize(
    "form",
    [
        np.ndarray.tolist,
        np.asfortranarray,
        np.ma.masked_array,
        read_only,
        misaligned,
        lambda array: array.astype(">f8"),
        lambda array: np.flip(np.flip(array).copy()),
    ],
)
def test_other_forms_of_the_same_numbers(form):
    arrays = numpy_problem()
    expected = public_step(*arrays)
    assert_same_bits(public_step(*map(form, arrays)), expected)
    mixed = public_step(torch.from_numpy(arrays[0]), *map(form, arrays[1:]))
    assert_same_bits([array.numpy() for array in mixed], expected)


def test_observations_as_users_have_them():
    x, log_w, _, *model = numpy_problem()
    whole, gap = (public_step(x, log_w, np.array(y), *model) for y in ([1.0, 2.0], [1, np.nan]))
    for y in (
        [1, 2],
        np.array([1, 2], np.uint16),
        pd.Series([1, 2]),
        pd.Series([1, 2], dtype="Int64"),
    ):
        assert_same_bits(public_step(x, log_w, y, *model), whole)
    for y in (np.ma.masked_equal([1, 2], 2), pd.Series([1, None], dtype="Float64")):
        assert_same_bits(public_step(x, log_w, y, *model), gap)


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
def test_type_is_float64_unless_every_floating_array_is_float32(convert):
    x, log_w, y, A, C, Q, R = map(convert, numpy_problem(torch.float32))

    def type_of(*inputs, **options):
        return str(public_step(*inputs, **options).particles.dtype).removeprefix("torch.")

    assert type_of(x, log_w, y, A, C, Q, R) == "float32"
    assert type_of(x, log_w, [0.5, 1], convert(np.eye(3, dtype=int)), C, Q, R.tolist()) == "float32"
    assert type_of(x, log_w, convert(np.zeros(2)), A, C, Q, R) == "float64"
    assert type_of(x, log_w, y, convert(np.eye(3)), C, Q, R) == "float64"
    for dtype in ("float64", float, np.float64, np.dtype("f8"), torch.float64):
        assert type_of(x, log_w, y, A, C, Q, R, dtype=dtype) == "float64"
    assert type_of([[1]], [0], 1, 1, 1, 1, 1) == "float64"


def test_nothing_is_predicted_at_time_zero():
    x, log_w = np.arange(4.0)[:, None], np.zeros(4)
    for early, t, factor in ((False, 0, 1), (False, 1, 2), (True, 0, 2), (False, None, 2)):
        model = smc.LinearGaussian(A=2, C=1, Q=0, R=1, starts_before_data=early)
        np.testing.assert_equal(smc.step(model, x, log_w, np.nan, t=t).particles, factor * x)


def test_keys(device):
    inputs = problem(device, (), 50, 3, 2)
    expected = public_step(*inputs, key=2**64 - 3)
    for key in (-3, np.int64(-3), np.array([-3]), torch.tensor(-3, device=device).int()):
        assert_same_bits(public_step(*inputs, key=key), expected)


@pytest.mark.parametrize(
    ("convert", "seed"), [(np.asarray, np.random.seed), (torch.as_tensor, torch.manual_seed)]
)
def test_without_a_key_the_library_generator_gives_one(convert, seed):
    inputs = [convert(array) for array in numpy_problem()]
    seed(1)
    first, second = (public_step(*inputs, key=None, t=None) for _ in range(2))
    seed(1)
    assert_same_bits(public_step(*inputs, key=None, t=None), first)
    assert (first.particles != second.particles).all()


def test_model_copies_host_arrays_and_follows_tensors(device):
    x, log_w, y, A, C, Q, R = problem(device, (), 50, 3, 2)
    host_Q = Q.cpu().numpy().copy()
    model = smc.LinearGaussian(A=A, C=C, Q=host_Q, R=R)
    smc.step(model, x, log_w, y)
    host_Q *= 2
    A *= 2
    for clone in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert_same_bits(
            smc.step(clone, x, log_w, y, key=5, t=1), public_step(x, log_w, y, A, C, Q, R)
        )


@pytest.mark.parametrize("convert", [np.asarray, torch.as_tensor])
@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("particles", np.zeros(3), ValueError),
        ("particles", np.zeros((2, 0, 3)), ValueError),
        ("particles", np.zeros((2, 50, 257)), ValueError),
        ("particles", np.zeros((2, 50, 3), np.float16), TypeError),
        ("particles", np.zeros((2, 50, 3), complex), TypeError),
        ("log_weights", np.zeros((2, 49)), ValueError),
        ("log_weights", np.zeros((3, 50)), ValueError),
        ("observation", np.zeros((2, 3)), ValueError),
        ("A", np.zeros((3, 2)), ValueError),
        ("C", np.zeros((2, 4)), ValueError),
        ("C", np.zeros((257, 3)), ValueError),
        ("Q", np.eye(2), ValueError),
        ("Q", np.ones(3), ValueError),
        ("Q", -np.eye(3), ValueError),
        ("Q", np.triu(np.ones((3, 3))), ValueError),
        ("Q", np.array([[1, 2, 0], [2, 1, 0], [0, 0, 1.0]]), ValueError),
        ("Q", np.array([[0, 1, 0], [1, 0, 0], [0, 0, 1.0]]), ValueError),
        ("Q", np.stack([np.eye(3), np.full((3, 3), np.nan)]), ValueError),
        ("R", np.ones((2, 2)), ValueError),
        ("R", np.diag([1, np.inf]), ValueError),
        ("R", np.diag([1.0, 0]), ValueError),
    ],
)
def test_bad_arrays_are_named(convert, name, value, error):
    inputs = dict(zip(NAMES, numpy_problem(), strict=True)) | {name: value}
    with pytest.raises(error, match=f"^{name} "):
        public_step(*map(convert, inputs.values()))


@pytest.mark.parametrize("value", [None, "1, 2", [[1], [1, 2]], {"a": 1}])
def test_what_is_not_an_array_is_named(value):
    x, log_w, _, *model = numpy_problem()
    for particles in (x, torch.from_numpy(x)):
        with pytest.raises((TypeError, ValueError), match=r"^observation "):
            public_step(particles, log_w, value, *model)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("t", None),
        ("t", -1),
        ("t", 2**32 - 1),
        ("t", 1.5),
        ("key", 0.5),
        ("key", 2**64),
        ("key", torch.tensor([1, 2])),
        ("first_filter", 2**32 - 1),
        ("dtype", "float16"),
        ("device", "tpu"),
        ("device", "cuda:99"),
    ],
)
def test_bad_options_are_named(name, value):
    with pytest.raises((TypeError, ValueError), match=f"^{name} "):
        public_step(*numpy_problem(), **{name: value})


@pytest.mark.parametrize("dtype", [torch.float32, torch.int8])
@pytest.mark.parametrize("shape", [(2**28 + 1, 3), (2**40, 3), (2**16, 2**16, 50, 3)])
def test_sizes_past_the_limits_are_refused_before_any_copy(device, shape, dtype):
    _, log_w, y, *model = problem(device, (), 50, 3, 2)
    x = torch.zeros((), dtype=dtype, device=device).expand(shape)
    with pytest.raises(ValueError, match=r"^particles "):
        public_step(x, log_w, y, *model)
    with pytest.raises(ValueError, match=r"^particles "):
        public_step(
            np.broadcast_to(x[(0,) * x.ndim].cpu().numpy(), shape),
            *(a.cpu().numpy() for a in (log_w, y, *model)),
            device=device,
        )


@pytest.mark.parametrize("name", NAMES[1:])
def test_mixed_devices_are_named(cuda, name):
    inputs = problem(cuda, (), 50, 3, 2)
    inputs[NAMES.index(name)] = inputs[NAMES.index(name)].cpu()
    with pytest.raises(ValueError, match=f"^{name} is on cpu"):
        public_step(*inputs)


@pytest.mark.parametrize("size", [3, 20])
@pytest.mark.parametrize("correlated", [False, True])
@pytest.mark.parametrize("which", [5, 6])
def test_a_bad_covariance_on_the_card_fails_its_own_filter(cuda, size, correlated, which):
    inputs = problem(cuda, (2,), 50, size, 2, correlated=correlated)
    healthy = public_step(*inputs)
    inputs[which] = torch.stack([inputs[which], -inputs[which]])
    result = public_step(*inputs)
    assert result.log_likelihood[1].isnan()
    assert_same_bits([array[0] for array in result], [array[0] for array in healthy])
