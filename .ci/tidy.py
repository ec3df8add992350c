"""Runs clang-tidy on every C++ and CUDA source of a build, and so on the headers they include."""

import concurrent.futures
import functools
import json
import os
import pathlib
import re
import shlex
import shutil
import subprocess
import sys

ROOT = pathlib.Path(__file__).resolve().parent.parent
OURS = tuple(str(ROOT / folder) for folder in ("src", "python", "tests", "examples"))
# Of the sources that scifuse_add_model writes, these cover the headers.
MODELS = ("_baseline.cpp", "Volatility.cu")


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


def tidy(entry: dict[str, str], file: pathlib.Path, *flags: str) -> str:
    """Its complaints, if any."""
    if file.suffix == ".cu":
        toolkit = pathlib.Path(shutil.which("nvcc") or "nvcc").resolve().parent.parent
        flags += ("-xcuda", f"--cuda-path={toolkit}", "--cuda-device-only", "-nocudalib")
        flags += ("--offload-arch=sm_90a", "-Wno-unknown-cuda-version")
        flags += (f"-isystem{toolkit}/include/cccl",)
    else:
        flags += (f"--gcc-install-dir={standard_library(shlex.split(entry['command'])[0])}",)
    command = ["clang-tidy", "--quiet", f"--config-file={ROOT}/.clang-tidy", file]
    done = subprocess.run(
        [*command, "--", *flags_for(entry), *flags], capture_output=True, text=True
    )
    return f"{done.stdout} {done.stderr}" if done.returncode != 0 else ""


def sources_of(entry: dict[str, str]) -> list[pathlib.Path]:
    """Those to check. In a unity build (cmake/Unity.cmake) an entry has several."""
    file = pathlib.Path(entry["file"])
    names = [str(file)]
    if file.parent.name == "Unity":
        names = re.findall(r'^#include "(.*)"', file.read_text(), re.MULTILINE)
    return [pathlib.Path(name) for name in names if name.startswith(OURS) or name.endswith(MODELS)]


def pass_together(entry: dict[str, str], sources: list[pathlib.Path]) -> bool:
    """Reads their headers once. They are pasted, since some checks ignore what is included."""
    unit = pathlib.Path(entry["file"])
    own_names = set(re.findall(r"#define (\w+) SCIFUSE_OWN", unit.read_text()))
    parts = []
    for k, source in enumerate(sources):
        parts.append(source.read_text())
        for name in own_names:
            parts[k] = re.sub(rf"\b{name}\b", f"{name}_{k}", parts[k])
    pasted = unit.with_stem("pasted")
    # readability-duplicate-include starts afresh after an #undef.
    pasted.write_text("#define NEXT_FILE\n#undef NEXT_FILE\n".join(parts))
    return not tidy(entry, pasted, *{f"-iquote{source.parent}" for source in sources})


def check(entry: dict[str, str]) -> list[bool]:
    sources = sources_of(entry)
    if len(sources) > 1:
        if pass_together(entry, sources):
            return [True] * len(sources)
        print(f"clang-tidy: checking the parts of {entry['file']} one by one", flush=True)
    complaints = [tidy(entry, source) for source in sources]
    print(*complaints, sep="", end="", flush=True)
    return [not complaint for complaint in complaints]


def main() -> None:
    entries = json.loads(pathlib.Path(sys.argv[1], "compile_commands.json").read_text())
    # A file that is built for several instruction sets is checked once, for the last.
    files = {entry["file"]: entry for entry in entries}
    with concurrent.futures.ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = [each for unit in pool.map(check, files.values()) for each in unit]
    print(f"clang-tidy: {sum(passed)} of {len(passed)} files pass")
    sys.exit(0 if passed and all(passed) else 1)


if __name__ == "__main__":
    main()
