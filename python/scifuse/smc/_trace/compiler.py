"""Compiles a Program for one instruction set, or into one kernel, when the core asks for it."""

import ctypes
import functools
import hashlib
import os
import pathlib
import platform
import shlex
import subprocess
import tempfile

from scifuse import _core
from scifuse.smc._trace import cache

INCLUDE = pathlib.Path(_core.__file__).parent / "include"

# As in cmake/Flags.cmake, so that a filter's bits do not depend on which products are fused.
# The same source goes to NVRTC, so it is C++20.
_HOST_FLAGS = (
    "-std=c++20 -O2 -ffp-contract=off -fno-math-errno -fvisibility=hidden -fPIC -shared -w"
)
_ISA_FLAGS = {"baseline": "", "avx2": "-mavx2 -mfma"}
_ISA_FLAGS["avx512"] = f"{_ISA_FLAGS['avx2']} -mavx512f -mavx512cd -mavx512dq -mavx512bw -mavx512vl"
_DEVICE_FLAGS = "-std=c++20 --fmad=false -default-device -w"

_HOST_ENTRY = """
#include "scifuse/smc/cpu/functions.h"
extern "C" __attribute__((visibility("default"))) const void* scifuse_functions() {{
  return &scifuse::smc::cpu::kFunctions<xsimd::best_arch, {model}>;
}}
"""
# Each kernel's header, and whether it is a template on the spread.
_KERNELS = {
    "step": ("step", True),
    "step_prepare": ("step_spans", False),
    "step_spans": ("step_spans", False),
    "step_packed": ("packed", False),
    "series_packed": ("packed", False),
    "series_resident": ("series_resident", True),
    "series_compact": ("series_compact", False),
    "series_tiled": ("series_tiled", False),
}


def host_compiler() -> list[str]:
    return shlex.split(os.environ.get("CXX") or "c++")


def host_flags(isa: str) -> list[str]:
    return [*_HOST_FLAGS.split(), *_ISA_FLAGS[isa].split()]


@functools.cache
def _headers() -> str:
    digest = hashlib.sha256()
    for path in sorted(INCLUDE.rglob("*.*")):
        digest.update(path.read_bytes())
    return digest.hexdigest()


@functools.cache
def _host_version(command: tuple[str, ...]) -> str:
    try:
        return subprocess.run(
            [*command, "--version"], capture_output=True, text=True, check=True
        ).stdout
    except (OSError, subprocess.CalledProcessError):
        raise RuntimeError(
            f"a model that runs on the CPU needs a C++ compiler, and {shlex.join(command)!r} "
            "cannot be run. Install GCC 16 or Clang 22 or later (such as conda-forge's gxx), "
            "or set CXX to one"
        ) from None


def _compile_on_host(command: list[str], source: str) -> bytes:
    with tempfile.TemporaryDirectory() as scratch:
        library = pathlib.Path(scratch, "model.so")
        arguments = [*command, f"-I{INCLUDE}", "-x", "c++", "-", "-o", str(library)]
        done = subprocess.run(arguments, input=source, capture_output=True, text=True)
        if done.returncode != 0:
            raise RuntimeError(
                f"{command[0]} could not compile the model. It needs GCC 16 or Clang 22 or later; "
                f"set CXX to one.\n{done.stderr[:4000]}"
            )
        return library.read_bytes()


class Compiler:
    """`model` names the type in `source`, given its width."""

    def __init__(self, source: str, model: str = "Traced<scifuse::smc::Program, {}>") -> None:
        self.source, self.model = source, f"scifuse::smc::{model}"

    def on_cpu(self, isa: _core.Isa, width: int) -> int:
        """The address of its cpu::Functions."""
        compiler = host_compiler()
        command = [*compiler, *host_flags(isa.name)]
        source = self.source + _HOST_ENTRY.format(model=self.model.format(width))
        system = [platform.machine(), *platform.libc_ver()]
        key = [source, _headers(), _host_version(tuple(compiler)), *command, *system]
        path, _ = cache.entry(key, lambda: _compile_on_host(command, source))
        functions = ctypes.CDLL(str(path)).scifuse_functions
        functions.restype = ctypes.c_void_p
        return int(functions())

    def on_cuda(self, capability: int, kind: _core.KernelKind, width: int, spread: int) -> bytes:
        header, spreads = _KERNELS[kind.name]
        source = f'{self.source}#include "scifuse/smc/cuda/{header}.cuh"\n'
        model = self.model.format(width)
        kernel = f"scifuse::smc::cuda::{kind.name}<{model}{f', {spread}' * spreads}>"
        flags = [*_DEVICE_FLAGS.split(), f"-arch=sm_{capability}"]
        key = [source, _headers(), _core.nvrtc_version(), kernel, *flags]
        return cache.entry(
            key, lambda: _core.compile_kernel(source, kernel, [*flags, f"-I{INCLUDE}"])
        )[1]
