"""The models and layers that are known, by the digests of their source.

To add a release, check that its code does what the reader says, and list `digest_of(its class)`.
"""

import inspect
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from scifuse._adapters import torch as adapter
from scifuse._patch import calls, source


class Model(NamedTuple):
    name: str
    layers: tuple[str, ...]  # the norm, two projections or one of twice the width, and the last
    read: Callable[..., calls.Call]
    digests: tuple[str, ...]


class Known(NamedTuple):
    """A class that is a model's, for as long as it has these methods."""

    model: Model
    cls: Any
    methods: dict[str, Any]


_BOLTZ = ("norm", "proj_a", "proj_b", "proj_o")
_OPENFOLD = ("layer_norm", "linear_1", "linear_2", "linear_out")
_ROSETTAFOLD = ("norm", "proj_left", "proj_right", "proj_out")
_MODELS = (
    Model("Boltz", _BOLTZ, calls.boltz, ("5514a6272a4b5cde",)),
    Model("BoltzGen", _BOLTZ, calls.boltz, ("208f9949e27789c7",)),
    Model("OpenFold", _OPENFOLD, calls.openfold, ("df26b0debec78aa1",)),
    Model("OpenFold3", _OPENFOLD, calls.openfold3, ("5271a42c7980f8ba",)),
    Model("Protenix", _OPENFOLD, calls.openfold, ("4632506f25125932",)),
    Model(
        "ESMFold2", ("norm", "W", "Wout"), calls.esmfold, ("650343eba30bb937", "82d72facc367db2f")
    ),
    Model(
        "ESMFold2",
        ("norm", "input_proj", "output_proj"),
        calls.transformers_esmfold,
        ("b987bdd0deff2009",),
    ),
    Model("RoseTTAFold 3", _ROSETTAFOLD, calls.rosettafold, ("29780cd57e44f140",)),
    Model("RoseTTAFold 3", _ROSETTAFOLD, calls.checkpointed_rosettafold, ("2ee086aa717ebb3d",)),
)
NAMES = sorted({model.name for model in _MODELS})

NORM, LINEAR = "layer norm", "linear layer"
_LAYERS: dict[str | None, str] = {
    "5a1ccd3c184c77c3": NORM,  # torch
    "299cb49cca07508c": NORM,  # OpenFold3 0.5
    "ae4b5db0e5dc632d": NORM,  # OpenFold3 0.4.5
    "13c02f2bff311cbb": NORM,  # OpenFold3 0.3.1 and 0.4.0
    "5caefe370651c3f7": NORM,  # Protenix
    "8c515f12759770d5": NORM,  # Protenix, with its own kernel
    "31e4aafd0ae01c08": NORM,  # ESMFold2 in transformers
    "f37ff63476ae3129": LINEAR,  # torch
    "c8aca99563f52622": LINEAR,  # OpenFold
    "2f2efe106e686261": LINEAR,  # OpenFold3 0.4.5 and 0.5
    "f21c996a0dd47b17": LINEAR,  # OpenFold3 0.3.1 and 0.4.0
    "6eda938dc8ef38d5": LINEAR,  # Protenix
}
_TELLING = re.compile("outer_?product", re.IGNORECASE)


def digest_of(cls: Any) -> str | None:
    return source.digest(*source.forward_methods(cls).values())


def recognise(cls: Any) -> Known | None:
    found = digest_of(cls)
    model = next((model for model in _MODELS if found in model.digests), None)
    return model and Known(model, cls, source.forward_methods(cls))


@adapter.constant_when_compiled
def kind_of_layer(cls: Any) -> str | None:
    return _LAYERS.get(source.digest(inspect.getattr_static(cls, "forward", None)))


def has_telling_name(cls: type) -> bool:
    return any(_TELLING.search(base.__name__) for base in cls.__mro__)


def is_named_like_one(module: Any) -> bool:
    scripted_from = str(getattr(module, "original_name", ""))  # TorchScript's
    return has_telling_name(type(module)) or bool(_TELLING.search(scripted_from))
