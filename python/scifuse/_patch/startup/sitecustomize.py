"""Starts each Python process under `python -m scifuse run`, which puts this folder on PYTHONPATH.

It waits for a model's classes to be imported. Until then it loads only the standard library, so a
program can still set up its environment before NumPy or torch read it.
"""

import contextlib
import functools
import mmap
import os
import sys
from typing import Any

# Most models, and the copies of them in other packages, give the layer a file of its own.
_FILES = ("outer_product_mean", "outer_product")
_MODULES = (
    "esm.models.esmfold2.layers",
    "protenix.model.triangular.layers",
    "transformers.models.esmfold2.modeling_esmfold2",
)
_TALLY = os.environ.get("SCIFUSE_TALLY", "")


def _create(suffix: str, content: bytes) -> Any:
    """A file for the launcher, which may be gone, or on another machine."""
    if not _TALLY:
        raise FileNotFoundError
    file = open(os.path.join(_TALLY, os.urandom(8).hex() + suffix), "xb+", buffering=0)  # noqa: SIM115
    file.write(content)
    return file


@functools.lru_cache(maxsize=1)
def _counter(pid: int) -> Any:
    """Mapped memory, so that the count survives however the process ends."""
    try:
        with _create(".calls", bytes(8)) as file:
            return memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
    except OSError:
        return [0]


def _count() -> None:
    _counter(os.getpid())[0] += 1


@functools.lru_cache(maxsize=256)
def _note(text: str) -> None:
    with contextlib.suppress(OSError):
        _create(".note", text.encode()).close()


def _adopt(module: Any) -> None:
    if "torch" not in sys.modules:
        return
    try:
        from scifuse._patch import imported
    except ImportError as error:
        _note(f"{sys.executable} cannot import scifuse: {error}")
    else:
        imported.adopt(module, _count, _note)


class _Finder:
    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name not in _MODULES and name.rpartition(".")[2] not in _FILES:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_adopt(module: Any) -> None:
            execute(module)
            if module.__name__ == name:  # a loader may serve many modules
                _adopt(module)

        spec.loader.exec_module = execute_and_adopt  # type: ignore[method-assign]
        return spec


sys.meta_path.insert(0, _Finder())

# Give way to the sitecustomize that this one hides. Python ignores the error if there is none.
sys.path[:] = [entry for entry in sys.path if entry != os.path.dirname(__file__)]
del sys.modules[__name__]
__import__(__name__)
