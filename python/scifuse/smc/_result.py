"""What a run over a series returns."""

from typing import Any, NamedTuple

import numpy as np

from scifuse import _core
from scifuse._adapters import Wide, first_jax_array, library_of, trees
from scifuse.smc import _statistics
from scifuse.smc._backend import fetch
from scifuse.smc._inputs import Input, key_halves, read
from scifuse.smc._options import seed_of
from scifuse.smc._resample import resample

# The core's outputs, in order. Its log-weights are not normalised, so that a run goes on from
# exactly the numbers that it stopped with.
OUTPUTS = (
    *("particles", "raw_log_weights", "log_total", "log_likelihood", "failed_at"),
    *("log_likelihood_terms", "ess", "mean", "variance"),
    *("all_particles", "all_log_weights", "all_ancestors", "all_log_totals"),
)
_PLAIN = frozenset((*OUTPUTS[3:9], "particles", "covariance", "quantiles"))


# Why both torch and JAX refuse a gradient.
BIASED = "has no gradient: differentiating through resampling is biased"
ONLY_LIKELIHOOD = (
    f"this {BIASED}. Only log_likelihood has one, by the model's parameters, from an smc.filter "
    "without start="
)


class History(NamedTuple):
    """The weighted particles at every time."""

    particles: Any  # [..., T, P, D]
    log_weights: Any  # [..., T, P], normalised
    ancestors: Any  # [..., T, P], int32: each particle's parent at the time before


class FilterResult:
    """What was not kept is None. Arrays with an axis T cover this call's observations only.

    To steer a run, edit or replace `particles` and `log_weights`, and pass the result as `start`.
    """

    log_likelihood: Any  # [...], float64: of every observation since the series began
    failed_at: Any  # [...], int64: the time at which the weights vanished or became invalid, or -1
    particles: Any  # [..., P, D], after the last observation; weighted, not resampled
    log_weights: Any  # [..., P], normalised
    log_likelihood_terms: Any  # [..., T], float64
    mean: Any  # [..., T, D]
    variance: Any  # [..., T, D]
    ess: Any  # [..., T]: the effective sample size
    covariance: Any  # [..., T, D, D]
    quantiles: Any  # [..., T, Q, D]
    expectation: Any  # [..., T, E]: of the function `expect`
    history: History | None
    t: Any  # the number of observations so far, and so the time of the next

    # Of an @smc.model: the core's columns (_trace.request.Columns), the components that are angles,
    # the size of an observation, and the last one if the model takes it.
    _columns: tuple[int, tuple[int, ...], int] | None = None
    _angles: tuple[int, ...] = ()
    _observed: int | None = None
    _previous: Any = None

    def __init__(self, outputs: dict[str, Any], settings: dict[str, Any], t: Any) -> None:
        self._outputs = outputs
        self._settings = settings
        self.t = t

    def __getattr__(self, name: str) -> Any:
        """Arrays are made when first asked for, so a tracker's particles can stay on a GPU."""
        if name in _PLAIN:
            value = self._fetch(name)
        elif name == "log_weights":
            value = self._normalised()
        elif name == "expectation":
            extra = self._columns[2] if self._columns else 0
            value = self._raw("mean")[..., -extra:] if extra else None
        elif name == "history":
            value = self._history()
        else:
            raise AttributeError(f"FilterResult has no attribute {name!r}")
        if not self._is_jax():
            setattr(self, name, value)
        return value

    def sample(self, n: int, *, key: Any = None) -> Any:
        """`[..., n, D]`: independent, unweighted draws from the last particles."""
        device, particles = self._settings["device"], read("particles", self.particles).array
        if isinstance(particles, np.ndarray):
            key = seed_of(key)  # or a tensor's key would give a tensor of indices
        chosen = resample(
            self.log_weights, key=key, scheme="multinomial", num_samples=n, device=device
        )
        # A failed filter's slots are their own ancestors, and there may be more than particles.
        index = chosen.ancestors.clip(max=particles.shape[-2] - 1)
        return library_of(particles).take_along(particles, index[..., None], -2)

    def __repr__(self) -> str:
        return f"FilterResult(t={self.t}, log_likelihood={self.log_likelihood!r})"

    def __getstate__(self) -> dict[str, Any]:
        if self._is_jax():
            return self.__dict__
        read = self._fetch if self._columns is None else self._raw
        return self.__dict__ | {"_outputs": {name: read(name) for name in self._outputs}}

    def _size(self) -> tuple[int, int]:
        """The number of particles, and of the state's components."""
        shape = self._outputs["particles"].shape
        return shape[-2], self._columns[0] if self._columns else shape[-1]

    def _is_jax(self) -> bool:
        """Then reading changes nothing: the tree must keep its structure, and hold no tracer."""
        return first_jax_array((self._outputs["log_total"],)) is not None

    def _raw(self, name: str) -> Any:
        return fetch(self._outputs.get(name))

    def _fetch(self, name: str) -> Any:
        if name in self.__dict__:
            return self.__dict__[name]
        raw = self._raw(name)
        if raw is None or self._columns is None or name not in ("particles", "mean", "variance"):
            return raw
        size, angles, _ = self._columns
        return _statistics.with_angles(
            raw, size, () if name == "particles" else angles, name == "mean"
        )

    def _normalised(self) -> Any:
        raw = self._fetch("raw_log_weights")
        return library_of(raw).astype(raw - self._fetch("log_total")[..., None], raw.dtype)

    def _history(self) -> History | None:
        if "all_particles" not in self._outputs:
            return None
        particles, log_weights, ancestors, totals = map(self._raw, OUTPUTS[9:])
        # A copy of the result may share the array. In place, the difference keeps its type.
        log_weights = log_weights + 0
        log_weights -= totals[..., None]
        if not self._is_jax():
            self._outputs = {n: x for n, x in self._outputs.items() if n not in OUTPUTS[9:]}
        return History(
            particles[..., : self._columns[0]] if self._columns else particles,
            library_of(log_weights).astype(log_weights, particles.dtype),
            ancestors,
        )

    def _start(self) -> list[Input]:
        """The particles, log-weights, likelihood and failure to go on from."""
        found = [
            read(f"start.{name}", self.__dict__[name])
            if name in self.__dict__
            else Input(
                name, self._outputs["raw_log_weights" if name == "log_weights" else name], None
            )
            for name in ("particles", "log_weights", "log_likelihood", "failed_at")
        ]
        for k, given in enumerate(found):
            if type(given.array) is Wide:
                found[k] = given._replace(array=given.array.unless_on_host())
        if "log_weights" in self.__dict__:
            raw, shown = self._fetch("raw_log_weights"), found[1].array
            xp = library_of(raw).xp
            kinds = [(x.shape, getattr(x, "device", None)) for x in (shown, raw)]
            if library_of(shown) is library_of(raw) and kinds[0] == kinds[1]:
                edited = shown + xp.nan_to_num(self._fetch("log_total"))[..., None]
                found[1] = found[1]._replace(
                    array=xp.where(shown == self._normalised(), raw, edited)
                )
        return found


_STATIC = ("_columns", "_angles", "_observed")
_TRACED = ("key", "first_filter")  # of the settings


def _split(result: FilterResult) -> tuple[dict[str, Any], Any]:
    """For JAX. What a user has set is among the leaves."""
    settings = dict(result._settings)
    children = {"_previous": None} | vars(result) | {name: settings.pop(name) for name in _TRACED}
    if type(result._outputs["log_total"]) is _core.DeviceArray:
        children["_outputs"] = {name: fetch(array) for name, array in result._outputs.items()}
    if isinstance(children["key"], int) and hasattr(result._outputs["log_total"], "shape"):
        children["key"] = key_halves(children["key"])  # JAX may have no 64-bit integers
    names = sorted(children.keys() - {"_settings", *_STATIC})
    static = tuple((name, getattr(result, name)) for name in _STATIC)
    return {name: children[name] for name in names}, (static, tuple(sorted(settings.items())))


def _join(cls: type, children: dict[str, Any], static: Any) -> Any:
    settings = dict(static[1]) | {name: children.pop(name) for name in _TRACED}
    return trees.with_fields(cls, children | {"_settings": settings}, static[0])


trees.register(FilterResult, _split, _join)
