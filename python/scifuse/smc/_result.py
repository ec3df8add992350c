"""What a run over a series returns."""

from typing import Any, NamedTuple

from scifuse._adapters import library_of
from scifuse.smc import _statistics
from scifuse.smc._backend import fetch
from scifuse.smc._inputs import Input, read
from scifuse.smc._resample import resample

# The core's outputs, in order. Its log-weights are not normalised, so that a run goes on from
# exactly the numbers that it stopped with.
OUTPUTS = (
    *("particles", "raw_log_weights", "log_total", "log_likelihood", "failed_at"),
    *("log_likelihood_terms", "ess", "mean", "variance"),
    *("all_particles", "all_log_weights", "all_ancestors", "all_log_totals"),
)
_PLAIN = frozenset((*OUTPUTS[3:9], "particles", "covariance", "quantiles"))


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
    t: int  # the number of observations so far, and so the time of the next

    # Of an @smc.model: the core's columns (_trace.request.Columns), the components that are angles,
    # the size of an observation, and the last one if the model takes it.
    _columns: tuple[int, tuple[int, ...], int] | None = None
    _angles: tuple[int, ...] = ()
    _observed: int | None = None
    _previous: Any = None

    def __init__(self, outputs: dict[str, Any], settings: dict[str, Any], t: int) -> None:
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
        setattr(self, name, value)
        return value

    def sample(self, n: int, *, key: Any = None) -> Any:
        """`[..., n, D]`: independent, unweighted draws from the last particles."""
        device = self._settings["device"]
        chosen = resample(
            self.log_weights, key=key, scheme="multinomial", num_samples=n, device=device
        )
        particles = read("particles", self.particles).array
        # A failed filter's slots are their own ancestors, and there may be more than particles.
        index = chosen.ancestors.clip(max=particles.shape[-2] - 1)
        return library_of(particles).take_along(particles, index[..., None], -2)

    def __repr__(self) -> str:
        return f"FilterResult(t={self.t}, log_likelihood={self.log_likelihood!r})"

    def __getstate__(self) -> dict[str, Any]:
        read = self._fetch if self._columns is None else self._raw
        return self.__dict__ | {"_outputs": {name: read(name) for name in self._outputs}}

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
        particles, log_weights, ancestors, totals = (
            fetch(self._outputs.pop(name)) for name in OUTPUTS[9:]
        )
        log_weights -= totals[..., None]
        return History(
            particles[..., : self._columns[0]] if self._columns else particles,
            log_weights,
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
        if "log_weights" in self.__dict__:
            raw, shown = self._fetch("raw_log_weights"), found[1].array
            xp = library_of(raw).xp
            if library_of(shown).xp is xp and (shown.shape, shown.device) == (
                raw.shape,
                raw.device,
            ):
                edited = shown + xp.nan_to_num(self._fetch("log_total"))[..., None]
                found[1] = found[1]._replace(
                    array=xp.where(shown == self._normalised(), raw, edited)
                )
        return found
