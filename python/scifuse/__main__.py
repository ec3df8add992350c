"""`python -m scifuse` says which devices, instruction set and paths are in use."""

from scifuse import __version__, _core, paths


def main() -> None:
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


if __name__ == "__main__":
    main()
