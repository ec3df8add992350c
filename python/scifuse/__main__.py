"""`python -m scifuse` says which devices, instruction set and paths are in use.

`python -m scifuse run COMMAND ...` runs a command with its protein models patched.
"""

import sys

from scifuse import __version__, _core, paths
from scifuse._patch import launcher


def describe() -> None:
    print(f"scifuse {__version__}, built {'with' if _core.built_with_cuda() else 'without'} CUDA")
    for device in paths.devices():
        try:
            print(f"{device}: {paths.describe(device)}")
        except ValueError as unsupported:
            print(f"{device}: {unsupported}")
            continue
        print(f"  particle filter: {', '.join(paths.smc_paths())}")
        print(f"  outer-product mean: {', '.join(paths.opm_paths(device))}")
    if _core.built_with_cuda() and not _core.cuda_device_count():
        print("cuda: no GPU, or no driver that is new enough")


def main() -> None:
    match sys.argv[1:]:
        case []:
            describe()
        case ["run", *command]:
            launcher.replace_this_process(command)
        case ["-h" | "--help"]:
            print(__doc__)
        case arguments:
            print(f"scifuse: unknown command {arguments[0]!r}\n\n{__doc__}", file=sys.stderr)
            sys.exit(2)


if __name__ == "__main__":
    main()
