"""The `triggers`, `retrain` and `tune` sections."""

from collections.abc import Iterator
from contextlib import suppress
from datetime import UTC, datetime
from typing import Annotated, Any, Literal, Self, get_args

from cronsim import CronSim, CronSimError
from pydantic import BeforeValidator, Field, PositiveFloat, PositiveInt, model_validator

from cl_runtime.config.base import ConfigSection, Duration, parse_duration
from cl_runtime.config.plugins import Plugin
from cl_runtime.config.sections.learning import TrainingConfig

TriggerKind = Literal["schedule", "volume", "performance", "drift", "custom"]


def _parse_schedule(value: Any) -> float | str:
    with suppress(ValueError):
        value = parse_duration(value) if isinstance(value, str) else value
    if type(value) in (int, float) and value > 0:
        return float(value)
    with suppress(CronSimError, StopIteration):
        next(CronSim(str(value), datetime(2000, 1, 1, tzinfo=UTC)))
        return str(value)
    raise ValueError(f"{value!r} is neither an interval (6h) nor a cron expression (0 3 * * *)")


def _parse_volume(value: Any) -> int | str:
    if type(value) is int and value > 0:
        return value
    with suppress(ValueError):
        if str(value).endswith("%") and 0 < float(value[:-1]) < 1e9:
            return str(value)
    raise ValueError(f"{value!r} is neither a number of rows nor a growth such as 5%")


Schedule = Annotated[float | str, BeforeValidator(_parse_schedule)]
"""Seconds, or a cron expression in UTC."""
_BOOLEAN_SHORTHAND = BeforeValidator(lambda v: {} if v is True else None if v is False else v)


class PerformanceTrigger(ConfigSection):
    """Fires when the champion's loss increases."""

    window: int = Field(default=512, ge=32)
    """The rows that the champion's loss is averaged over."""
    worse_by: PositiveFloat = 0.1
    """It fires when that loss significantly exceeds its baseline, by at least this fraction."""
    above: PositiveFloat | None = None
    """An absolute threshold on the loss, instead of `worse_by`."""


class DriftTrigger(ConfigSection):
    """Fires when a feature's distribution shifts."""

    window: int = Field(default=512, ge=32)
    """The rows in each window that is compared with the reference."""
    warmup: int = Field(default=8, ge=4, le=64)
    """The minimum number of windows for estimating each feature's baseline distance."""
    min_distance: float = Field(default=0.1, ge=0, lt=1)
    """The minimum effect size: the fraction of a feature's rows that a shift must move."""


class TriggerRule(ConfigSection):
    """A disjunction (`any`) or conjunction (`all`) of triggers and nested rules."""

    any: "tuple[TriggerKind | TriggerRule, ...]" = ()
    all: "tuple[TriggerKind | TriggerRule, ...]" = ()

    def iterate_kinds(self) -> Iterator[str]:
        for part in (*self.any, *self.all):
            yield from [part] if isinstance(part, str) else part.iterate_kinds()

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if bool(self.any) == bool(self.all):
            raise ValueError("exactly one of `any` and `all` must be set")
        return self


class TriggersConfig(ConfigSection):
    """When training starts, and the size of its rounds."""

    min_rows: PositiveInt | None = None
    """Pending rows that start a round. By default it grows with the model's age, up to a batch."""
    max_rows: PositiveInt | None = None
    """The maximum rows in a round. By default it grows with the model's age, up to 262,144."""
    max_wait: Duration = 86_400
    """The timeout after which fewer than `min_rows` pending rows start a round."""
    schedule: Schedule | None = None
    """An interval such as 6h, or a cron expression in UTC."""
    volume: Annotated[int | str, BeforeValidator(_parse_volume)] | None = None
    """A count of pending rows, or a percentage of the rows trained so far, such as 5%."""
    performance: Annotated[PerformanceTrigger | None, _BOOLEAN_SHORTHAND] = None
    drift: Annotated[DriftTrigger | None, _BOOLEAN_SHORTHAND] = None
    custom: Plugin | None = None
    """A function that is given a `Situation`, and returns a reason to train, or None."""
    when: Literal["any", "all"] | TriggerRule = "any"
    """How the triggers combine. Lists nest: {any: [schedule, {all: [drift, volume]}]}."""
    cooldown: Duration = 0
    """The minimum interval between two trainings."""
    daily_cap: PositiveInt | None = None
    """The maximum number of trainings in any 24 hours."""

    @property
    def kinds(self) -> tuple[TriggerKind, ...]:
        return tuple(kind for kind in get_args(TriggerKind) if getattr(self, kind))

    @property
    def continuous(self) -> bool:
        """Whether rows are trained as soon as they are scored."""
        return not (self.kinds or self.cooldown or self.daily_cap)

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if isinstance(self.when, TriggerRule) and (
            mismatched := {*self.when.iterate_kinds()} ^ {*self.kinds}
        ):
            raise ValueError(f"{min(mismatched)} must be both set and named in `when`, or neither")
        return self


class RetrainConfig(ConfigSection):
    """Retraining from scratch on a sliding window."""

    window: int = Field(ge=256)
    """The number of most recent rows to train on, from the stream and then from history."""
    schedule: Schedule | None = None
    """When to retrain, alongside incremental updates. If unset, every training is a retrain."""


class LogUniformRange(ConfigSection):
    """An interval that is sampled log-uniformly."""

    low: PositiveFloat
    high: PositiveFloat

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if self.low >= self.high:
            raise ValueError(f"low must be less than high, got {self.low:g} and {self.high:g}")
        return self


class TuneConfig(ConfigSection):
    """The hyperparameter search of `tune`."""

    rows: int = Field(default=50_000, ge=256)
    """The maximum rows that a trial trains on."""
    trials: PositiveInt = 12
    time: Duration = Field(default=600, gt=0)
    """The timeout after which trials are stopped."""
    concurrency: PositiveInt = 1
    """The number of concurrent trials, each on one CPU."""
    space: dict[str, LogUniformRange | Annotated[tuple[Any, ...], Field(min_length=1)]] | None = (
        None
    )
    """Keys of `training`, each with a list of values or {low, high}."""

    @model_validator(mode="after")
    def _validate(self) -> Self:
        for key, values in (self.space or {}).items():
            for value in (
                (values.low * 1.001, values.high) if isinstance(values, LogUniformRange) else values
            ):
                try:
                    TrainingConfig.model_validate({key: value})
                except ValueError:
                    raise ValueError(f"space: training.{key} cannot be {value!r}") from None
        return self
