"""Times Boltz-2's MSA module on real alignments, as it is and after `scifuse.patch`.

Needs the `boltz` package. The module has the released model's sizes and random weights, and runs
under bfloat16 autocast, as `boltz predict` does.
"""

import argparse
import copy
import functools
import pathlib
from collections.abc import Callable
from typing import Any

import torch
from alignment import read_a3m
from boltz.data import const
from boltz.model.modules.trunkv2 import MSAModule
from torch import Tensor, nn

import scifuse
from scifuse.bench import timing

MSA_CHANNELS, PAIR_CHANNELS, TOKEN_CHANNELS, BLOCKS = 64, 128, 384, 4


def build() -> nn.Module:
    module: nn.Module = MSAModule(MSA_CHANNELS, PAIR_CHANNELS, TOKEN_CHANNELS, BLOCKS, 0.15, 0.25)
    for parameter in module.parameters():
        if parameter.ndim == 2:  # many start at zero
            nn.init.normal_(parameter, 0, 0.5 * parameter.shape[1] ** -0.5)
    return module


def inputs_of(rows: list[str]) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    tokens = [[const.prot_letter_to_token[letter] for letter in row] for row in rows]
    msa = torch.tensor([[[const.token_ids[token] for token in row] for row in tokens]])
    features = {
        "msa": msa,
        "msa_mask": torch.ones_like(msa),
        "token_pad_mask": torch.ones(msa[:, 0].shape),
        **dict.fromkeys(("has_deletion", "deletion_value", "msa_paired"), torch.zeros(msa.shape)),
    }
    N = msa.shape[2]
    return torch.randn(1, N, N, PAIR_CHANNELS), torch.randn(1, N, TOKEN_CHANNELS), features


def step(module: Any, inputs: tuple[Any, ...], training: bool) -> Tensor:
    """A forward pass and, in training, the gradients of the first input and of every weight."""
    first = inputs[0].detach().requires_grad_(training)
    with torch.set_grad_enabled(training), torch.autocast(first.device.type, torch.bfloat16):
        result: Tensor = module(first, *inputs[1:])
    if training:
        result.backward(result.detach())
        module.zero_grad()
    return result.detach()


def first_layer_inputs(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
    seen = []
    layer = module.layers[0].outer_product_mean
    with layer.register_forward_pre_hook(lambda _, given: seen.append(given)):
        step(module, inputs, training=False)
    return tuple(seen[0])


def compare(
    part: str, mode: str, modules: dict[str, Any], inputs: tuple[Any, ...], seconds: float
) -> None:
    training = mode != "inference"
    calls: dict[str, Callable[[], Tensor]] = {
        name: functools.partial(step, module.train(training), inputs, training)
        for name, module in modules.items()
    }
    results = {}
    for name, call in calls.items():
        torch.manual_seed(0)  # the same dropout
        results[name] = call().float()
    peaks = {name: timing.peak_bytes(call, inputs[0].device.type) for name, call in calls.items()}
    for name, time in timing.microseconds(timing.timed(calls, "wall"), seconds).items():
        difference = (results[name] - results["original"]).norm() / results["original"].norm()
        print(
            f"  {part:8}{mode:24}{name:18}{time / 1000:9.3f} ms{peaks[name] / 2**20:8.0f} MiB"
            f"   differs by {difference:.2%}"
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("alignments", type=pathlib.Path, nargs="*", help=".a3m or .a3m.gz files")
    parser.add_argument("--sizes", nargs="+", default=[], metavar="SxN", help="of a layer's noise")
    parser.add_argument("--device", default="cuda", choices=("cuda", "cpu"))
    parser.add_argument("--seconds", type=float, default=1.0, help="for each figure")
    parser.add_argument("--compile", action="store_true", help="also time the layer compiled")
    parser.add_argument("--kernels", action="store_true", help="let Boltz use cuEquivariance")
    options = parser.parse_args()
    if not options.alignments and not options.sizes:
        parser.error("expected an alignment, or --sizes")

    torch.manual_seed(0)
    modules: dict[str, Any] = {"original": build().to(options.device)}
    modules["patched"] = copy.deepcopy(modules["original"])
    print(scifuse.patch(modules["patched"]))
    layers = {name: module.layers[0].outer_product_mean for name, module in modules.items()}
    if options.compile:
        torch._dynamo.config.recompile_limit = 64  # each size and mode is a graph
        layers["compiled original"] = torch.compile(layers["original"], dynamic=False)

    for path in options.alignments:
        rows = read_a3m(path)
        print(f"{path.name}: {len(rows)} x {len(rows[0])}")
        with torch.device(options.device):
            inputs = (*inputs_of(rows), options.kernels)
        for mode in ("inference", "training", "training, checkpointed"):
            for module in modules.values():
                module.activation_checkpointing = mode.endswith("checkpointed")
            if not mode.endswith("checkpointed"):
                given = first_layer_inputs(modules["original"].train(mode == "training"), inputs)
                compare("layer", mode, layers, given, options.seconds)
            compare("module", mode, modules, inputs, options.seconds)

    for size in options.sizes:
        print(size)
        msa = torch.randn(1, *map(int, size.split("x")), MSA_CHANNELS, device=options.device)
        chunk_size = 4 if msa.shape[2] > const.chunk_size_threshold else None  # as the module does
        given = (msa, torch.ones_like(msa[..., 0]), chunk_size)
        for mode in ("inference", "training"):
            compare("layer", mode, layers, given, options.seconds)


if __name__ == "__main__":
    main()
