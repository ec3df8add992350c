"""Runs the outer-product means of existing PyTorch models on ours."""

import dataclasses
from typing import Any


@dataclasses.dataclass(frozen=True)
class PatchReport:
    """What `patch` did. The keys are the names that `model.named_modules()` gives."""

    replaced: dict[str, str]  # what each was recognised as
    left: dict[str, str]  # why

    def __str__(self) -> str:
        lines = [f"scifuse replaced {len(self.replaced)} and left {len(self.left)}"]
        for verb, modules in (("replaced", self.replaced), ("left", self.left)):
            lines += [f"  {verb} {name or 'the model'}: {text}" for name, text in modules.items()]
        return "\n".join(lines)


def _named_modules(model: Any) -> Any:
    import torch

    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; expected a torch.nn.Module")
    return model.named_modules()


def patch(model: Any) -> PatchReport:
    """Makes every known outer-product mean in a `torch.nn.Module` run on scifuse, in place.

    The modules and their parameters stay the same objects, under the same names.

    Raises:
        ValueError: There is none that can be replaced. The model is then unchanged.
    """
    from scifuse._patch import classes, models, obstacles

    report = PatchReport({}, {})
    for name, module in _named_modules(model):
        original = classes.original_class(type(module))
        known = models.recognise(original)
        if known is None:
            if models.is_named_like_one(module):
                report.left[name] = obstacles.of_unknown_class(original)
        elif reason := obstacles.in_module(module, known):
            report.left[name] = reason
        else:
            classes.patch_module(module)
            report.replaced[name] = known.model.name
    if not report.replaced:
        details = f"\n{report}" if report.left else ""
        raise ValueError(
            f"found no outer-product mean to replace in {type(model).__name__}; "
            f"expected one of {', '.join(models.NAMES)}{details}"
        )
    return report


def unpatch(model: Any) -> list[str]:
    """Undoes `patch`, and returns the names of the modules that were patched."""
    from scifuse._patch import classes

    return [name for name, module in _named_modules(model) if classes.unpatch_module(module)]
