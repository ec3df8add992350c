"""The real packages' outer-product means, behind one way to build and call them."""

import dataclasses
import importlib
import os
import types
from collections.abc import Callable

import pytest
import torch

os.environ.setdefault("LAYERNORM_TYPE", "torch")  # or importing Protenix compiles a GPU kernel
C, H, C_Z = 24, 8, 16


def load(module):
    """Only OpenFold, which pip cannot install, may be missing from `make test`."""
    if os.environ.get("SCIFUSE_REQUIRE_MODELS") and not module.startswith("openfold."):
        return importlib.import_module(module)
    return pytest.importorskip(module)


def randomised(model):
    """These models start their last layers at zero, which would hide any fault."""
    for parameter in model.parameters():
        spread = 0.5 if parameter.ndim == 1 else parameter.shape[-1] ** -0.5
        torch.nn.init.normal_(parameter, 0, spread)
    return model


def _directly(layer, msa, mask, **options):
    return layer(msa, mask, **options)


def _residue_major(layer, msa, mask):
    return layer(msa.transpose(1, 2).contiguous(), mask.transpose(1, 2))


def _unmasked(layer, msa, mask):
    return layer(msa)


@dataclasses.dataclass
class Model:
    name: str
    module: str
    construct: Callable
    call: Callable = _directly
    options: tuple = ({},)

    def build(self, c=C, hidden=H, c_z=C_Z):
        layer = randomised(self.construct(load(self.module), c, hidden, c_z))
        next(layer.children()).eps = 0.02  # a default in its place would show
        return layer


def _boltz(name, package):
    def construct(module, c, hidden, c_z):
        return module.OuterProductMean(c, hidden, c_z)

    path = f"{package}.model.layers.outer_product_mean"
    return Model(name, path, construct, options=({}, {"chunk_size": 4}))


def _openfold(name, path):
    def construct(module, c, hidden, c_z):
        return module.OuterProductMean(c, c_z, hidden, eps=0.25)

    return Model(name, path, construct, options=({}, {"chunk_size": 4, "inplace_safe": True}))


def _esm(divide_first):
    def construct(module, c, hidden, c_z):
        return module.OuterProductMean(c, hidden, c_z, divide_outer_before_proj=divide_first)

    return Model("ESMFold2", "esm.models.esmfold2.layers", construct, _residue_major)


def _transformers(module, c, hidden, c_z):
    encoder = types.SimpleNamespace(
        hidden_size=c, outer_hidden_size=hidden, outer_product_chunk_size=None
    )
    config = types.SimpleNamespace(msa_encoder=encoder, pairwise_hidden_size=c_z)
    return module.EsmFold2OuterProductMean(config)


def _rosettafold(construct):
    return Model("RoseTTAFold 3", "rf3.model.layers.outer_product", construct, _unmasked)


MODELS = {
    "boltz": _boltz("Boltz", "boltz"),
    "boltzgen": _boltz("BoltzGen", "boltzgen"),
    "openfold": _openfold("OpenFold", "openfold.model.outer_product_mean"),
    "openfold3": _openfold("OpenFold3", "openfold3.core.model.layers.outer_product_mean"),
    "protenix": _openfold("Protenix", "protenix.model.triangular.layers"),
    "esm": _esm(False),
    "esm-dividing-first": _esm(True),
    "transformers": Model(
        "ESMFold2", "transformers.models.esmfold2.modeling_esmfold2", _transformers, _residue_major
    ),
    "rf3": _rosettafold(lambda module, *sizes: module.OuterProductMean_AF3(*sizes)),
    "rf3-older": _rosettafold(lambda module, c, h, c_z: module.OuterProductMean(c, c_z, h)),
}


def alignment(kind="ragged", depth=9, residues=11, c=C):
    """Two alignments and their masks."""
    mask = torch.ones(2, depth, residues)
    if kind == "padded":
        mask[0, depth // 2 :] = mask[0, :, -3:] = mask[1, 1::3] = 0
    elif kind == "ragged":  # each residue has its own depth, and one pair shares no row
        mask = (torch.rand(mask.shape) < torch.linspace(0.2, 1, residues)).float()
        mask[..., 0] = 1 - mask[..., 1]
    elif kind == "weighted":
        mask = torch.rand(mask.shape)
    elif kind == "one empty":
        mask[0] = 0
    return torch.randn(2, depth, residues, c), mask
