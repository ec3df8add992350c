"""What cannot be traced is refused, nothing is frozen, and the cache can be trusted."""

import dataclasses
import math
import operator
import os
import pickle
import signal
import subprocess
import sys
import types
from collections.abc import Callable

import numpy as np
import pytest
from scipy import special, stats

from scifuse import _core, paths, smc
from scifuse.smc._backend import Backend
from scifuse.smc._bound import Bound
from scifuse.smc._trace import cache, programs
from scifuse.smc._trace.compiler import _HOST_FLAGS, Compiler


@smc.model
class Applied:
    function: Callable
    scale: float = 2
    table: smc.Vector = (1, 2, 3)

    def initial(self, rng):
        return rng.normal()

    def transition(self, x, rng):
        return self.function(self, x, rng)

    def log_likelihood(self, y, x):
        return smc.logpdf.normal(y, x)


def source(model, observation=()):
    """Nothing is compiled."""
    return Bound(model, Backend("float64", None), observation, None, "filter").trace.code.source


def leak(m, x, rng):
    kept = []
    smc.loop(3, lambda i, c: kept.append(c + i) or c, x)
    return kept[0] + 1


GENERATOR = np.random.default_rng(0)
REFUSED = [
    (lambda m, x, rng: x if x > 0 else -x, "np.where"),
    (lambda m, x, rng: max(x, m.scale), "np.maximum"),
    (lambda m, x, rng: 0 < x < 1, "np.where"),
    (lambda m, x, rng: math.exp(x), "np.exp"),
    (lambda m, x, rng: np.array([x, x], float).sum(), "np.stack"),
    (lambda m, x, rng: special.zeta(x, 1), "zeta cannot be traced"),
    (lambda m, x, rng: np.median(m.table), "numpy.median cannot be traced"),
    (lambda m, x, rng: sum(x for _ in range(m.scale)), "smc.loop"),
    (lambda m, x, rng: m.table[x], "outside="),
    (lambda m, x, rng: m.table[(2 * x).astype(int) + 1], "outside="),
    (lambda m, x, rng: [1, 2][rng.poisson()], "smc.lookup"),
    (lambda m, x, rng: smc.loop(rng.poisson(), lambda i, c: c, x), "particle to particle"),
    (lambda m, x, rng: smc.loop(2.5, lambda i, c: c, x), "whole number"),
    (lambda m, x, rng: rng.zipf(2), "rng has random, uniform"),
    (lambda m, x, rng: rng.negative_binomial(3), "p= or mean="),
    (lambda m, x, rng: x > 0 & x, "own brackets"),
    (lambda m, x, rng: rng.gamma(1, 2), "scale= or rate="),
    (lambda m, x, rng: stats.norm.logpdf(x), "smc.logpdf"),
    (lambda m, x, rng: special.logsumexp([x, x]), "np.logaddexp.reduce"),
    (lambda m, x, rng: np.random.normal(x), "method's rng"),
    (lambda m, x, rng: np.ones(2)[rng.categorical([1, 1])], "smc.lookup"),
    (lambda m, x, rng: np.exp(np.array([x, 1.0]))[0], "np.stack"),
    (lambda m, x, rng: operator.iadd(x * m.table, 1)[0], "in place"),
]


@pytest.mark.parametrize(("function", "advice"), REFUSED)
def test_errors_point_at_the_users_line(function, advice):
    with pytest.raises(smc.TraceError, match=advice) as caught:
        smc.filter(Applied(function=function), [0], num_particles=1)
    assert f'"{__file__}", line {function.__code__.co_firstlineno}\n' in str(caught.value)


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m, x, rng: (x, x), smc.TraceError, "has 2 values; expected 1"),
        (lambda m, x, rng: None, smc.TraceError, "next state is None"),
        (leak, smc.TraceError, "left smc.loop's body"),
        (lambda m, x, rng: x + np.random.normal(), smc.TraceError, "two traces"),
        (lambda m, x, rng: np.interp(x, [0, 1], np.random.random(2)), smc.TraceError, "two traces"),
        (lambda m, x, rng: x + (np.random.random() > 1), smc.TraceError, "two traces"),
        (lambda m, x, rng: x + (GENERATOR.random() > 1), smc.TraceError, "two traces"),
        (lambda m, x, rng: sum(x * k for k in range(12_000)), smc.TraceError, "use smc.loop"),
        (lambda m, x, rng: smc.lookup(m.table, x), TypeError, "outside"),
        (lambda m, x, rng: m.table[3], IndexError, "size 3"),
        (lambda m, x, rng: smc.loop(4, lambda i, c: m.table[i], x), IndexError, "size 3"),
    ],
)
def test_other_faults(function, error, message):
    with pytest.raises(error, match=message):
        source(Applied(function=function))


def test_bad_calls():
    model = smc.models.StochasticVolatility()
    for error, message, call in [
        (
            smc.TraceError,
            r"observations\[..., None\]",
            lambda: smc.filter(model, np.zeros((3, 9)), num_particles=1),
        ),
        (
            TypeError,
            "the class StochasticVolatility",
            lambda: smc.filter(type(model), [0], num_particles=1),
        ),
        (ValueError, "model's D = 1", lambda: smc.step(model, np.zeros((5, 2)), np.zeros(5), 0)),
        (
            ValueError,
            "t is required",
            lambda: smc.step(smc.models.Growth(), np.zeros((5, 1)), np.zeros(5), 0),
        ),
        (
            ValueError,
            "rho has shape",
            lambda: smc.filter(
                dataclasses.replace(model, mu=[0, 1], rho=[0, 0, 0]), [0], num_particles=1
            ),
        ),
        (ValueError, "num_particles", lambda: smc.filter(model, [0], num_particles=2**40)),
        (
            ValueError,
            "with summaries",
            lambda: smc.filter(model, [0], num_particles=1, expect=abs, keep="likelihood"),
        ),
        (TypeError, "no method observe", lambda: smc.simulate(Applied(function=leak), 3)),
        (ValueError, "whole numbers", lambda: smc.models.SIR(beta=1, gamma=1, population=2.5)),
        (ValueError, r"table has shape \(\)", lambda: Applied(function=leak, table=1)),
        (TypeError, "mu has type", lambda: smc.models.StochasticVolatility(mu="1")),
        (TypeError, "no method initial", lambda: smc.model(type("Empty", (), {}))),
        (
            TypeError,
            "smc.Vector",
            lambda: smc.model(type("Loose", (Applied,), {"__annotations__": {"A": np.ndarray}})),
        ),
    ]:
        with pytest.raises(error, match=message):
            call()


def test_what_would_be_misread_is_refused():
    def derived(self):
        object.__setattr__(self, "root", self.scale**0.5)

    def variant(**members):
        return smc.model(type("Variant", (Applied,), members))(function=lambda m, x, rng: x)

    with pytest.raises(TypeError, match="@property"):
        variant(__post_init__=derived)
    with pytest.raises(smc.TraceError, match="takes 'dt'"):
        source(variant(transition=lambda self, x, dt, rng: x + dt))
    with pytest.raises(ValueError, match="takes u"):
        smc.filter(variant(), [0], inputs=[1], num_particles=1)
    wide = smc.filter(smc.models.BearingsOnly(), [], num_particles=1, dtype="float32")
    with pytest.raises(ValueError, match="start has D = 4"):
        smc.filter(variant(), [0], start=wide)


def test_parameters_are_data():
    def function(m, x, rng):
        return (
            m.scale * smc.lookup(m.table, x, outside="nearest")
            + np.interp(x, m.table, m.table)
            + m.table[-1]
        )

    first = source(Applied(function=function))
    assert first == source(
        Applied(function=function, scale=[[1.5], [3]], table=np.ones((2, 70), "float32"))
    )


def test_a_model_keeps_its_own_copy_and_its_types():
    mean = np.array([1.0, 2, 3, 4], "float32")
    model = smc.models.BearingsOnly(initial_mean=mean, initial_noise=[0, 0, 0, 0])
    mean[:] = 0
    for own in (model, pickle.loads(pickle.dumps(model))):
        particles = smc.filter(own, [], num_particles=1).particles
        assert (particles.dtype, particles.tolist()) == ("float32", [[1, 2, 3, 4]])


FACTOR = OTHER = 2.0


def helper(x):
    return FACTOR * x


WRAPPED = 2.0


def test_a_captured_value_that_changes_is_traced_again(monkeypatch):
    cell, box, array = 2.0, types.SimpleNamespace(value=2.0), np.array([2.0])

    @dataclasses.dataclass
    class Settings:
        value: float = 2.0

    class Rates:
        def __init__(self):
            self.value = OTHER

    def with_default(x, factor=2.0):
        return factor * x

    def rebind():
        nonlocal cell
        cell = 3.0

    expected = [source(Applied(function=lambda m, x, rng, k=k: k * x)) for k in (2.0, 3.0)]
    assert expected[0] != expected[1]
    for function, change in [
        (lambda m, x, rng: helper(x), lambda: monkeypatch.setitem(globals(), "FACTOR", 3.0)),
        (lambda m, x, rng: cell * x, rebind),
        (
            np.errstate(all="ignore")(lambda m, x, rng: WRAPPED * x),
            lambda: monkeypatch.setitem(globals(), "WRAPPED", 3.0),
        ),
        (lambda m, x, rng: Rates().value * x, lambda: monkeypatch.setitem(globals(), "OTHER", 3.0)),
        (lambda m, x, rng: box.value * x, lambda: setattr(box, "value", 3.0)),
        (lambda m, x, rng: array[0] * x, lambda: array.fill(3)),
        (lambda m, x, rng: Settings.value * x, lambda: setattr(Settings, "value", 3.0)),
        (lambda m, x, rng: with_default(x), lambda: setattr(with_default, "__defaults__", (3.0,))),
        (
            lambda m, x, rng: getattr(m, "late", 2.0) * x,
            lambda: monkeypatch.setattr(Applied, "late", 3.0, raising=False),
        ),
    ]:
        model = Applied(function=function)
        assert source(model) == source(model) == expected[0]
        change()
        assert source(model) == expected[1]


def test_an_unchanged_model_is_not_traced_again(monkeypatch):
    model = smc.models.SIR(beta=1, gamma=1, population=5)
    source(model)
    monkeypatch.setattr(programs, "trace", None)
    assert source(dataclasses.replace(model, beta=2))


def test_names_do_not_reach_the_code():
    odd = type(
        "x; #error",
        (Applied,),
        {"__annotations__": {"template": float, "größe": float}, "template": 1, "größe": 2},
    )
    code = source(smc.model(odd)(function=lambda m, x, rng: x * m.template + m.größe))
    assert code.isascii()
    assert "error" not in code


PROGRAM = f"""
from scifuse import smc
from scifuse.smc._trace import compiler
compiler._HOST_FLAGS = {_HOST_FLAGS!r}  # as conftest.py has set them
print(smc.filter(smc.models.Growth(), [1, 2], num_particles=99, key=0).log_likelihood)
"""


def launch(folder, program=PROGRAM, **environment):
    return subprocess.Popen(
        [sys.executable, "-c", program],
        env=os.environ | {"SCIFUSE_CACHE_DIR": str(folder)} | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )


def test_processes_share_the_cache(tmp_path):
    first, second = (process.communicate()[0] for process in [launch(tmp_path), launch(tmp_path)])
    assert float(first) == float(second)
    (entry,) = tmp_path.glob("*/*")
    assert entry.parent.stat().st_mode & 0o777 == 0o700
    written = entry.stat().st_mtime_ns
    assert launch(tmp_path).communicate()[0] == first
    assert entry.stat().st_mtime_ns == written
    entry.write_bytes(entry.read_bytes()[:5000])
    assert launch(tmp_path).communicate()[0] == first


def test_a_kill_in_mid_write_and_damage(tmp_path, monkeypatch):
    program = """
import os, pathlib, signal
from scifuse.smc._trace import cache
def half(path, content, write=pathlib.Path.write_bytes):
    write(path, content[:20])
    os.kill(os.getpid(), signal.SIGKILL)
pathlib.Path.write_bytes = half
cache.entry(["key"], lambda: b"lost")
"""
    process = launch(tmp_path, program)
    process.communicate()
    assert process.returncode == -signal.SIGKILL
    monkeypatch.setenv("SCIFUSE_CACHE_DIR", str(tmp_path))
    path, content = cache.entry(["key"], lambda: b"code")
    assert content == cache.entry(["key"], None)[1] == b"code"
    other, _ = cache.entry(["other key"], lambda: b"other code")
    for damaged in (b"", path.read_bytes().replace(b"code", b"c0de"), other.read_bytes()):
        path.write_bytes(damaged)
        assert cache.entry(["key"], lambda: b"code")[1] == b"code"

    path.parent.chmod(0o777)
    with pytest.raises(PermissionError, match="SCIFUSE_CACHE_DIR"):
        cache.entry(["key"], None)


def test_a_missing_compiler_is_named(tmp_path):
    output = launch(tmp_path, CXX="no-such-compiler").communicate()[0]
    assert "'no-such-compiler' cannot be run. Install GCC" in output


@pytest.mark.skipif(not _core.built_with_cuda(), reason="needs the GPU code")
@pytest.mark.skipif(len(paths.devices()) > 1, reason="the other tests then run these kernels")
@pytest.mark.parametrize("kind", _core.KernelKind)
def test_kernels_compile_without_a_gpu(kind):
    def function(m, x, rng):
        return rng.normal(smc.lookup(m.table, x, outside=0), rng.gamma(2)) + rng.binomial(9, 0.5)

    width = 0 if kind.name in ("step_prepare", "step_spans") else 2
    assert len(Compiler(source(Applied(function=function))).on_cuda(80, kind, width, 1)) > 1000
