"""The parameters of a model that a fit moves, as one vector of free coordinates."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from scifuse._adapters import first_tensor
from scifuse.smc._inputs import read
from scifuse.smc._linear_gaussian import COVARIANCES, RANKS, LinearGaussian
from scifuse.smc._model import parameters_of
from scifuse.smc._trace.graph import Kind
from scifuse.smc._transforms import Simplex, Transform, transform_of


class Unknown(NamedTuple):
    name: str
    rank: int  # of its own axes; those before them are a panel's
    transform: Transform
    first: Any  # its free coordinates in the given model
    place: slice  # in the vector
    least: float  # that makes a model


def on_host(array: Any) -> Any:
    return np.asarray(array.detach().cpu() if first_tensor((array,)) is not None else array, float)


def _ranks(model: Any) -> dict[str, int]:
    if not isinstance(model, LinearGaussian):
        return {f.name: len(f.shape) for f in parameters_of(model).fields if f.kind == Kind.REAL}
    given = {name: rank for name, rank in RANKS.items() if getattr(model, name) is not None}
    # The entries of a larger covariance cannot move one by one.
    return {
        name: rank + (name in model.time_varying)
        for name, rank in given.items()
        if name not in COVARIANCES or getattr(model, name).shape[-1] == 1
    }


class Unknowns:
    """`transforms` has an entry for each parameter that moves."""

    def __init__(self, model: Any, transforms: Mapping[str, Any]) -> None:
        self.model, ranks = model, _ranks(model)
        self.each: list[Unknown] = []
        self.size = 0
        if not transforms:
            raise ValueError(f"no parameter is named to be fitted; the model has {list(ranks)}")
        for name, given in transforms.items():
            if name not in ranks:
                raise ValueError(f"{name!r} cannot be fitted; expected some of {list(ranks)}")
            value, transform = (
                on_host(read(name, getattr(model, name)).array),
                transform_of(name, given),
            )
            if transform == Simplex() and not (ranks[name] and value.shape[-1] > 1):
                raise ValueError(f"{name} has shape {value.shape}; a simplex needs a vector")
            with np.errstate(all="ignore"):
                first = np.asarray(transform.free(value))
            if not np.isfinite(first).all():
                raise ValueError(f"{name} starts at {value}; expected it strictly within {given!r}")
            place = slice(self.size, self.size + first.size)
            least = -math.inf
            if isinstance(model, LinearGaussian) and name in COVARIANCES:
                least = math.ulp(0) if COVARIANCES[name] else 0
            self.each.append(Unknown(name, ranks[name], transform, first, place, least))
            self.size = place.stop

    def fixed(self) -> dict[str, Any]:
        """The parameters that do not move, and the settings that are the same in any process."""
        model, moving = self.model, {unknown.name for unknown in self.each}
        if isinstance(model, LinearGaussian):
            given, settings = list(model._inputs), {"starts_before_data": model.starts_before_data}
        else:
            given, settings = list(parameters_of(model).inputs), dict(parameters_of(model).settings)
        values = {own.name: own.array for own in given if own and own.name not in moving}
        return values | {f"{n}={x}": 0 for n, x in settings.items() if not callable(x)}

    def first(self) -> Any:
        return np.concatenate([unknown.first.ravel() for unknown in self.each])

    def split(self, z: Any) -> list[tuple[Unknown, Any]]:
        """Each parameter's own coordinates, from `[..., size]`."""
        return [(u, z[..., u.place].reshape((*z.shape[:-1], *u.first.shape))) for u in self.each]

    def values(self, z: Any) -> dict[str, Any]:
        with np.errstate(over="ignore"):
            return {unknown.name: unknown.transform.value(own) for unknown, own in self.split(z)}

    def batch_of(self, values: Mapping[str, Any], panel_rank: int) -> Any:
        """The model with the first axis of `values` as a batch axis, before a panel's."""
        fields = {}
        for unknown in self.each:
            value = values[unknown.name]
            lacking = panel_rank + unknown.rank + 1 - value.ndim
            fields[unknown.name] = value.reshape(len(value), *[1] * lacking, *value.shape[1:])
        return dataclasses.replace(self.model, **fields)


def total_over_rest(array: Any) -> Any:
    """Sums all axes but the first."""
    return array.reshape(len(array), math.prod(array.shape[1:])).sum(1)


def check_panel(observations: Any, panel: tuple[int, ...]) -> None:
    """`panel` is the batch of the given model's filter."""
    shape = tuple(read("observations", observations).array.shape)
    if math.prod(shape[:-2]) < math.prod(panel):
        raise ValueError(
            f"observations has shape {shape}, but the model and inputs make a batch of {panel}, "
            "so a series would count several times. Give the model one value to start from"
        )
