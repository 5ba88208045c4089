"""The entries of a model's ledger."""

from typing import Annotated, Literal

from pydantic import Field

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.spans import Cursor, SourceName, Span
from cl_runtime.features.drift_report import Drift
from cl_runtime.policies.planning.plans import RoundPlan
from cl_runtime.policies.planning.trigger_state import TriggerState
from cl_runtime.policies.promotion.records import Decision, PromotionState
from cl_runtime.policies.scheduling.usage import Usage
from cl_runtime.storage_format import Record, get_stored_keys


class RowCounts(Record):
    """Each record counts once as trained, held out or rejected. `reused` counts repeats."""

    trained: int = 0
    held_out: int = 0
    rejected: int = 0
    reused: int = 0

    @property
    def read(self) -> int:
        return self.trained + self.held_out + self.rejected

    def __add__(self, other: "RowCounts") -> "RowCounts":
        return RowCounts(**{name: count + getattr(other, name) for name, count in self})


class Version(Record, alias_generator=get_stored_keys("version")):
    """A published checkpoint, which can be a challenger or the champion."""

    number: int
    parent: int | None
    checkpoint: str
    training_kind: str = "main"
    trained_until: float | None = None
    """The arrival time of the last label that it was trained on."""
    entry_number: int = 0
    """The ledger entry that created it. The ledger sets this and `ancestry_root`."""
    ancestry_root: int = 0
    """Each version after this one, up to `number`, is the child of the version before it."""


class _Entry(Record, alias_generator=get_stored_keys("entry")):
    """The fields that the ledger sets when it appends an entry."""

    time: float = 0
    latest_version: int = 0
    """The highest version number so far, by which versions are looked up."""
    previous_champion_entry: int = 0
    """The last earlier entry that decided on the champion or restored a version."""


class ClaimEntry(_Entry):
    """A controller takes ownership of the model, which fences all earlier controllers."""

    kind: Literal["claimed"] = "claimed"
    epoch: int
    config: ModelConfig


class PlanEntry(_Entry):
    """Plans that are recorded before they run, so that a restart repeats them."""

    kind: Literal["planned"] = "planned"
    plans: list[RoundPlan]
    """One round, or all the rounds of the first fit."""


class CommitEntry(_Entry):
    """Commits the oldest open plans, with the resulting weights and promotion state."""

    kind: Literal["committed"] = "committed"
    plans: list[RoundPlan]
    checkpoint: str
    rows: dict[SourceName, RowCounts]
    version: Version | None
    trained_until: float | None = None
    quarantine_reason: str | None = None
    """Set only for a model without ingestion, which otherwise has the quarantine."""
    trigger_state: TriggerState = TriggerState()
    drift: Drift | None = None
    """Set if these rounds completed a drift window."""
    metrics: dict[str, float]
    promotion_state: PromotionState
    decisions: list[Decision]


class DecisionEntry(_Entry):
    """A change of the promotion state between commits, caused by a command or a timer."""

    kind: Literal["decided"] = "decided"
    restored_versions: list[Version] = []
    """Retired versions that return to the promotion state."""
    promotion_state: PromotionState
    decisions: list[Decision]


class PauseEntry(_Entry):
    """Pauses learning for `reason`, or resumes it if `reason` is None."""

    kind: Literal["paused"] = "paused"
    reason: str | None
    retry: bool = False
    """Whether the controller retries. Otherwise it waits for `accept` or a restart."""
    missing_spans: list[Span] = []
    """Spans that were lost from the stream, which `skip` can accept."""


class AcceptEntry(_Entry):
    """The `accept` command: ends a pause, or accepts quarantined labels as correct."""

    kind: Literal["accepted"] = "accepted"
    cause: str
    by: str


class SubscriptionEntry(_Entry):
    """The offsets at which reading of stream partitions starts, so that expiry is detected."""

    kind: Literal["subscribed"] = "subscribed"
    positions: Cursor


class SkipEntry(_Entry):
    """The `skip` command: accepts the loss of `spans`, and drops the open plans."""

    kind: Literal["skipped"] = "skipped"
    spans: list[Span]
    by: str
    drops_restart: bool = False
    """A dropped plan was to restart the learner from the champion, so the next plan must."""
    drops_accept: bool = False
    """A dropped plan was to accept quarantined labels, so the next plan must."""


class UsageEntry(_Entry):
    """Machine time that no commit accounts for: lost work and idle workers."""

    kind: Literal["spent"] = "spent"
    usage: Usage


LedgerEntry = Annotated[
    ClaimEntry
    | PlanEntry
    | CommitEntry
    | DecisionEntry
    | PauseEntry
    | AcceptEntry
    | SubscriptionEntry
    | SkipEntry
    | UsageEntry,
    Field(discriminator="kind"),
]
