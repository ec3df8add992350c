"""Under `python -m scifuse run`, makes a model's class patch each instance that it creates."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from torch import nn

from scifuse._patch import classes, forward, models, obstacles
from scifuse.opm import _operators


@functools.cache
def _observe(count: Callable[[], None], note: Callable[[str], None]) -> None:
    _operators.observers.append(count)
    forward.observers.append(note)


def _then_patch(method: Callable[..., None], note: Callable[[str], None]) -> Callable[..., None]:
    @functools.wraps(method)
    def wrapper(self: Any, *args: Any, **kwargs: Any) -> None:
        method(self, *args, **kwargs)
        if not classes.patch_module(self):
            note(f"a module was left alone, because {obstacles.of_unknown_class(type(self))}")

    return wrapper


def adopt(module: ModuleType, count: Callable[[], None], note: Callable[[str], None]) -> None:
    """`count` is called for each call that we serve, and `note` with what we leave, and why."""
    _observe(count, note)
    for cls in list(vars(module).values()):
        is_own = isinstance(cls, type) and cls.__module__ == module.__name__
        if is_own and issubclass(cls, nn.Module) and models.has_telling_name(cls):
            for name in ("__init__", "__setstate__"):  # the second is for unpickled models
                setattr(cls, name, _then_patch(getattr(cls, name), note))
