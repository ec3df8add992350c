"""Patches a module by giving it a subclass of its own class, which adds no state to it.

A `forward` bound to the instance would go on serving the first module from its copies and replicas.
"""

import copy
import copyreg
import functools
from multiprocessing.reduction import ForkingPickler
from typing import Any

from torch import nn

from scifuse._patch import forward, models


class Patched:
    """Copies stay patched, and so do modules sent to a worker. Pickles do not name scifuse."""

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        rebuild = copyreg._reconstructor  # type: ignore[attr-defined]
        return rebuild, (original_class(type(self)), object, None), self.__getstate__()

    def __copy__(self) -> Any:
        twin: Any = object.__new__(type(self))
        twin.__setstate__(self.__getstate__())
        return twin

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        twin = memo[id(self)] = self.__copy__()
        twin.__setstate__(copy.deepcopy(self.__getstate__(), memo))
        return twin


def _new_patched(cls: type) -> Any:
    module: Any = object.__new__(cls)
    nn.Module.__init__(module)
    patch_module(module)
    return module


@functools.cache
def _patched_class(cls: type, methods: tuple[Any, ...]) -> type:
    """`methods` is in the key because a class can be changed and changed back."""
    known = models.recognise(cls)
    assert known
    patched = type(cls.__name__, (cls, Patched), {"forward": forward.replacement(known)})
    ForkingPickler.register(patched, lambda module: (_new_patched, (cls,), module.__getstate__()))
    return patched


def original_class(cls: type) -> type:
    if not issubclass(cls, Patched):
        return cls
    if Patched in cls.__bases__:
        return cls.__bases__[0]
    # Something has put a class of its own over ours, as `fully_shard` does.
    return type(cls.__name__, tuple(map(original_class, cls.__bases__)), dict(vars(cls)))


def _set_class(module: Any, cls: type) -> None:
    module.__class__ = cls
    # torch.compile looks at a module's type again only once its dictionary has changed.
    vars(module)["training"] = vars(module).pop("training")


def patch_module(module: Any) -> bool:
    """Whether the module is now patched, which it is if its class is known."""
    if not isinstance(module, Patched) and (known := models.recognise(type(module))):
        _set_class(module, _patched_class(known.cls, tuple(known.methods.values())))
    return isinstance(module, Patched)


def unpatch_module(module: Any) -> bool:
    """Whether the module was patched."""
    if not isinstance(module, Patched):
        return False
    _set_class(module, original_class(type(module)))
    return True
