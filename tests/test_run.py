"""`python -m scifuse run`, on Boltz's own layer."""

import json
import os
import pty
import select
import signal
import subprocess
import sys
import textwrap

import pytest

from protein_models import MODELS, load

RUN = [sys.executable, "-m", "scifuse", "run"]
NONE_SERVED = "scifuse: warning: served no outer-product mean calls"
PRELUDE = """
import os, sys, torch
from boltz.model.layers.outer_product_mean import OuterProductMean

def build(cls=OuterProductMean):
    torch.manual_seed(0)
    layer = cls(8, 4, 6)
    torch.nn.init.normal_(layer.proj_o.weight)
    return layer

def use(layer):
    return layer(torch.linspace(-1, 1, 120).sin().reshape(1, 3, 5, 8), torch.ones(1, 3, 5))
"""


def run(*command, **options):
    return subprocess.run([*RUN, *command], capture_output=True, text=True, timeout=300, **options)


@pytest.fixture
def script(tmp_path):
    load("boltz")

    def write(body):
        (tmp_path / "my script.py").write_text(PRELUDE + textwrap.dedent(body))
        return tmp_path / "my script.py"

    return write


def assert_served(done, summary):
    assert done.returncode == 0, done.stderr
    assert done.stderr.splitlines()[-1] == f"scifuse: served {summary}"


def test_serves_counts_and_reports(script):
    done = run(
        script("""
        import pickle, scifuse

        class Doubled(OuterProductMean):
            def forward(self, m, mask):
                return 2 * super().forward(m, mask)

        layer = build()
        ours = use(layer)
        use(pickle.loads(pickle.dumps(layer)))
        torch.testing.assert_close(use(build(Doubled)), 2 * ours)
        with layer.norm.register_forward_hook(lambda *given: None):
            use(layer)
        scifuse.unpatch(layer)
        torch.testing.assert_close(use(layer), ours)
        """)
    )
    assert_served(done, "2 outer-product mean calls in 1 process")
    assert "because __main__.Doubled changes the forward pass of Boltz" in done.stderr
    assert "\nscifuse: Boltz's own outer-product mean ran, because its norm has" in done.stderr


def test_forked_and_spawned_workers(script, device):
    """A worker cannot use a GPU if its parent touched the driver before the fork."""
    done = run(
        script(f"""
        import multiprocessing

        def work():
            layer = build()
            torch.set_default_device("{device}")
            use(layer.to("{device}"))
            os._exit(0)

        if __name__ == "__main__":
            use(build())
            assert not torch.cuda.is_initialized()
            for method in ("fork", "spawn"):
                worker = multiprocessing.get_context(method).Process(target=work)
                worker.start()
                worker.join()
                assert worker.exitcode == 0
        """)
    )
    assert_served(done, "3 outer-product mean calls in 3 processes")


def test_every_rank_of_torchrun(script):
    file = script("for _ in range(1 + int(os.environ['RANK'])): use(build())")
    done = run(
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--standalone",
        "--local-addr=127.0.0.1",
        file,
    )
    assert_served(done, "3 outer-product mean calls in 2 processes")


def test_watches_the_module_of_every_model(tmp_path):
    """Stand-ins under the real names, since the real packages take long to import."""
    names = sorted({model.module for model in MODELS.values()})
    for name in names:
        folder = tmp_path
        for package in name.split(".")[:-1]:
            (folder := folder / package).mkdir(exist_ok=True)
            (folder / "__init__.py").touch()
        (folder / f"{name.split('.')[-1]}.py").write_text(
            "import torch\nclass OuterProductMean(torch.nn.Module): pass"
        )
    program = """
import importlib, sys
for name in sys.argv[1:]:
    importlib.import_module(name).OuterProductMean()
"""
    done = run("-c", program, *names, cwd=tmp_path)
    for name in names:
        assert f"the source of {name}.OuterProductMean is not that of a known" in done.stderr


def test_the_command_sees_what_it_would_have_seen(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MARK = 'theirs'")
    path = os.pathsep.join(filter(None, (str(tmp_path), os.environ.get("PYTHONPATH"))))
    options = {"input": "typed", "env": {**os.environ, "PYTHONPATH": path}}
    program = """
import json, signal, sitecustomize, sys
loaded = sorted({"numpy", "torch", "scifuse"} & set(sys.modules))
blocked = list(signal.pthread_sigmask(signal.SIG_BLOCK, []))
print(json.dumps([sys.argv[1:], input(), sitecustomize.MARK, loaded, blocked, sys.path]))
"""
    arguments = ["--help", "a b", "$HOME; `id`", "", "--"]
    done = run("-c", program, *arguments, **options)
    alone = subprocess.check_output([sys.executable, "-c", program], text=True, **options)
    assert json.loads(done.stdout) == [arguments, "typed", "theirs", [], [], json.loads(alone)[-1]]
    assert done.stderr.startswith(NONE_SERVED)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (["python", "-c", "raise SystemExit(3)"], 3, NONE_SERVED),
        (["--", "sh", "-c", "kill -TERM $$"], -signal.SIGTERM, NONE_SERVED),
        (["sh", "-c", "kill -KILL $$"], -signal.SIGKILL, NONE_SERVED),
        (["no-such-program"], 127, "scifuse: cannot run no-such-program"),
        (["/"], 126, "scifuse: cannot run /"),
        ([], 2, "usage:"),
    ],
)
def test_exit_status(command, status, message, tmp_path):
    done = run(*command, env={**os.environ, "TMPDIR": str(tmp_path)})
    assert (done.returncode, done.stderr[: len(message)]) == (status, message)
    assert not list(tmp_path.iterdir())


def test_a_python_without_scifuse_runs_unpatched(script):
    file = script("use(build())")
    file.write_text("import sys; sys.modules['scifuse'] = None" + file.read_text())
    done = run(file)
    assert done.returncode == 0
    assert "cannot import scifuse" in done.stderr
    assert NONE_SERVED in done.stderr


COUNTS_SIGNALS = """
import signal, sys
awaited = {int(sys.argv[1])}
signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
print("ready", flush=True)
first = signal.sigtimedwait(awaited, 60)
sys.exit(10 + bool(first) + bool(signal.sigtimedwait(awaited, 0.3)))
"""


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGKILL])
def test_signals_reach_the_command(number, tmp_path):
    command = [*RUN, "-c", COUNTS_SIGNALS, str(number.value)]
    environment = {**os.environ, "TMPDIR": str(tmp_path)}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=environment) as launcher:
        assert launcher.stdout.readline() == b"ready\n"
        launcher.send_signal(number)
        assert select.select([launcher.stdout], [], [], 20)[0]  # the command has ended too
        assert launcher.wait() == (-number if number == signal.SIGKILL else 11)


def test_ctrl_c_arrives_once():
    keyboard, terminal = pty.openpty()
    command = ["setsid", "--ctty", *RUN, "-c", COUNTS_SIGNALS, str(signal.SIGINT.value)]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE) as launcher:
        assert launcher.stdout.readline() == b"ready\n"
        os.write(keyboard, b"\x03")
        assert launcher.wait() == 11
    os.close(keyboard)
    os.close(terminal)
