"""Runs clang-tidy on every C++ and CUDA source of a build, and so on the headers they include."""

import concurrent.futures
import functools
import json
import os
import pathlib
import shlex
import shutil
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent


def flags_for(entry: dict[str, str]) -> list[str]:
    """Those of the compiler's arguments that clang needs."""
    words, kept = iter(shlex.split(entry["command"])), []
    for word in words:
        if word == "--options-file":
            path = pathlib.Path(entry["directory"], next(words))
            kept += flags_for(entry | {"command": path.read_text()})
        elif word == "-isystem":
            kept += [word, next(words)]
        elif word.startswith(("-I", "-D", "-m", "-std=")):
            kept.append(word)
    return kept


@functools.cache
def standard_library(compiler: str) -> pathlib.Path:
    """The compiler's own, which may be newer than the one that clang would find."""
    found = subprocess.check_output([compiler, "-print-libgcc-file-name"], text=True)
    return pathlib.Path(found.strip()).parent


def check(entry: dict[str, str]) -> bool:
    flags = flags_for(entry)
    if entry["file"].endswith(".cu"):
        toolkit = pathlib.Path(shutil.which("nvcc") or "nvcc").resolve().parent.parent
        flags += [
            "-xcuda",
            f"--cuda-path={toolkit}",
            "--cuda-device-only",
            "--offload-arch=sm_90a",
            "-nocudalib",
        ]
        flags += [f"-isystem{toolkit}/include/cccl", "-Wno-unknown-cuda-version"]
    else:
        flags.append(f"--gcc-install-dir={standard_library(shlex.split(entry['command'])[0])}")
    done = subprocess.run(
        ["clang-tidy", "--quiet", entry["file"], "--", *flags], capture_output=True, text=True
    )
    if done.returncode != 0:
        print(done.stdout, done.stderr, flush=True)
    return done.returncode == 0


def main() -> None:
    entries = json.loads(pathlib.Path(sys.argv[1], "compile_commands.json").read_text())
    ours = tuple(str(ROOT / folder) for folder in ("src", "python", "tests", "examples"))
    # Of the sources that scifuse_add_model writes, these cover the headers.
    models = ("_baseline.cpp", "Volatility.cu")
    # A file that is built for several instruction sets is checked once, for the last.
    files = {entry["file"]: entry for entry in entries}
    files = {name: files[name] for name in files if name.startswith(ours) or name.endswith(models)}
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, files.values()))
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files pass")
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
