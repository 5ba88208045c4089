"""The `gate`, `guards` and `rollout` sections."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from cl_runtime.config.base import ConfigSection, Duration

Proportion = Annotated[float, Field(gt=0, lt=1)]


class GateConfig(ConfigSection):
    """The sequential test that decides whether a challenger replaces the champion."""

    error_level: float = Field(default=0.05, gt=0, lt=0.5)
    """The significance level: the maximum probability that a challenger no better wins."""
    regression_loss: Literal["absolute", "squared"] = "absolute"
    block_rows: PositiveInt | None = None
    """The minimum rows in an evaluation block. By default, the errors' correlation length."""
    block: Duration | None = None
    """The minimum duration of a block, in event time. It replaces the measured length."""
    max_block: Duration = 4 * 3600
    """The cap on the measured block length. A longer correlation is treated as drift."""
    maturity: Duration | None = None
    """How long a block waits for delayed labels. By default, until 98% have arrived."""
    seats: int = Field(default=3, ge=1, le=16)
    """The maximum number of challengers under test, in addition to the newest version."""
    patience: int = Field(default=16, ge=12)
    """The minimum number of blocks that a challenger is tested on before it can be evicted."""
    restart_after: NonNegativeInt = 16
    """Consecutive lost tests after which the learner restarts from the champion. 0 disables it."""


class MetricGuard(ConfigSection):
    """A decision metric that a winning challenger must not significantly worsen."""

    kind: Literal["recall", "flag_rate", "ndcg"]
    false_positive_rate: Proportion = 0.01
    """For `recall`."""
    threshold: float = 0.5
    """For `flag_rate`: a prediction at or above this is flagged."""
    at_most: Proportion | None = None
    """For `flag_rate`: the limit. By default, the champion's rate."""
    group: str | None = None
    """For `ndcg`: the column whose rows are ranked together."""
    k: PositiveInt = 10
    """For `ndcg`: the rank cutoff."""

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if (self.kind == "ndcg") != (self.group is not None):
            raise ValueError("group is required for kind ndcg, and invalid for any other kind")
        return self


class GuardsConfig(ConfigSection):
    """Checks that a winning challenger must pass to be promoted, and the label check."""

    min_positives: NonNegativeInt = 20
    """Rows of each class that a binary winner must have been scored on."""
    slices: tuple[str, ...] = ()
    """Columns on none of whose values a winner may be significantly worse."""
    classes: bool = True
    """Whether a multiclass winner must not be significantly worse on any class."""
    metrics: tuple[MetricGuard, ...] = ()
    tolerance: float = Field(default=0.05, ge=0)
    """The allowed degradation, as a fraction of the champion's value."""
    min_spread: float = Field(default=0.05, ge=0, lt=1)
    """The minimum spread of predictions on the reference set, as a fraction of the champion's."""
    max_reference_loss: PositiveFloat | None = None
    """The maximum loss on the reference set, as a multiple of the champion's."""
    latency: Duration = 0.1
    """The latency target for one call of a version in a replica."""
    max_error_rate: float = Field(default=0.01, ge=0, le=1)
    """The fraction of calls that may fail, in excess of the other version's error rate."""
    labels: bool = True
    """Whether inverted or constant labels are quarantined."""

    @property
    def columns(self) -> tuple[str, ...]:
        """The columns that the guards read."""
        return tuple(dict.fromkeys((*self.slices, *(m.group for m in self.metrics if m.group))))


class RolloutConfig(ConfigSection):
    """The stages in which a winning challenger takes over the traffic."""

    shadow: Duration = 1
    """The duration of the shadow stage. 0 skips it."""
    canary: tuple[Proportion, ...] = (0.1, 0.5)
    """The fraction of traffic in each canary step. An empty list skips the stage."""
    step: Duration = 1
    """How long each canary step lasts."""
    sticky_key: str | None = None
    """The column that assigns a row to the canary or the champion. By default, the row's id."""
    approval: bool = False
    """Whether a person must confirm each promotion."""
    probation: NonNegativeInt = 16
    """Matured blocks during which a promotion can be rolled back by the test. 0 disables it."""
    webhook: str | None = Field(
        default=None, pattern=r"^(https?://.|\$\w+$)", exclude=True, repr=False
    )
    """A URL, or $NAME of a variable that holds one. It is never written to the store."""

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if list(self.canary) != sorted(set(self.canary)):
            raise ValueError(f"canary must be strictly increasing, got {list(self.canary)}")
        return self
