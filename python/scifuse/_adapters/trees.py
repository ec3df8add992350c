"""Makes our classes JAX's pytrees, whether JAX is imported before scifuse or after it."""

import sys
import weakref
from collections.abc import Callable, Hashable
from typing import Any

# An instance's children by name and what is static of it, and the instance from those.
Split = Callable[[Any], tuple[dict[str, Any], Hashable]]
Join = Callable[[type, dict[str, Any], Any], Any]

_splits: "weakref.WeakKeyDictionary[type, Split]" = weakref.WeakKeyDictionary()
_waiting: list[tuple[type, Split, Join]] = []


def with_fields(cls: type, children: dict[str, Any], static: Any) -> Any:
    """Skips `__init__`, since JAX puts anything in a leaf's place. `static` holds pairs."""
    made: Any = object.__new__(cls)
    vars(made).update(static, **children)
    return made


def children_of(instance: Any) -> tuple[dict[str, Any], Hashable]:
    split = next(_splits[cls] for cls in type(instance).__mro__ if cls in _splits)
    return split(instance)


def register(cls: type, split: Split, join: Join = with_fields) -> None:
    _splits[cls] = split
    if sys.modules.get("jax") is None:
        if not _waiting:
            sys.meta_path.insert(0, _Watcher())
        _waiting.append((cls, split, join))
        return
    from jax import tree_util

    def flatten(instance: Any) -> tuple[Any, Hashable]:
        children, static = split(instance)
        return tuple(children.values()), (tuple(children), static)

    def flatten_with_names(instance: Any) -> tuple[Any, Hashable]:
        children, fixed = flatten(instance)
        names = map(tree_util.GetAttrKey, fixed[0])  # type: ignore[index]
        return tuple(zip(names, children, strict=True)), fixed

    def unflatten(fixed: Any, children: Any) -> Any:
        return join(cls, dict(zip(fixed[0], children, strict=True)), fixed[1])

    tree_util.register_pytree_with_keys(cls, flatten_with_names, unflatten, flatten)


class _Watcher:
    """Registers what is waiting once `jax` has been imported, and then leaves."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> Any:
        if name != "jax":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = [finder for finder in later if hasattr(finder, "find_spec")]
        spec = next(filter(None, (other.find_spec(name, path, target) for other in others)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_and_register(module: Any) -> None:
            execute(module)
            if module.__name__ == name and self in sys.meta_path:  # a loader may serve many
                # A new list, as another thread's import may be going through the old one.
                sys.meta_path = [finder for finder in sys.meta_path if finder is not self]
                while _waiting:
                    register(*_waiting.pop())

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
