"""The kinds of round. A plan is recorded before training, and fixes the round's batches."""

from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from cl_runtime.data.spans import SourceName, Span
from cl_runtime.storage_format import Record, get_stored_keys, upgrade_plan


class _Plan(Record, alias_generator=get_stored_keys("plan")):
    """The fields that all plan types have."""

    model_config = ConfigDict(frozen=True)

    number: int
    source: SourceName = "stream"
    spans: tuple[Span, ...]
    """In the order in which they are merged."""
    seed: int
    trigger: str
    """The reason to show. No decision reads it."""
    restart: tuple[int, str] | None = None
    """The version, and its checkpoint, that the learner is restored from before this round."""
    accept: bool = False
    """Whether an operator has accepted the quarantined labels, from this round on."""

    def list_source_spans(self) -> list[tuple[SourceName, Span]]:
        return [(self.source, span) for span in self.spans]

    @property
    def size(self) -> int:
        return sum(span.size for span in self.spans)

    @property
    def reads_new_rows(self) -> bool:
        """Whether no earlier round has read this round's rows."""
        return False

    @property
    def consumes_rows(self) -> bool:
        """Whether the rows count as trained, held out or rejected, and not as reused."""
        return False

    @property
    def completes_trigger(self) -> bool:
        """Whether this is the last round of a training that a trigger started."""
        return False


class ScoreOnlyPlan(_Plan):
    """Scores new rows for the gate and the triggers. They are trained when a trigger fires."""

    kind: Literal["score_only"] = "score_only"

    @property
    def reads_new_rows(self) -> bool:
        return True


class TrainingPlan(_Plan):
    """A round that changes weights."""

    training_kind: ClassVar[str] = "main"
    """What `lineage` shows as the `line` of the version that it makes."""

    passes: int = 1
    """Passes over this round's rows."""
    partial: bool = False
    """More rounds of the same training follow, so this one makes no version."""


class UpdatePlan(TrainingPlan):
    """Continues the learner on rows of the stream."""

    kind: Literal["update"] = "update"
    teacher: str | None = None
    """The checkpoint of the champion to distil from."""
    already_scored: bool = False
    """The rows have waited for a trigger since a ScoreOnlyPlan."""

    @property
    def reads_new_rows(self) -> bool:
        return not self.already_scored

    @property
    def consumes_rows(self) -> bool:
        return True

    @property
    def completes_trigger(self) -> bool:
        return self.already_scored and not self.partial


class FitPlan(TrainingPlan):
    """A round of training in epochs over a fixed set of rows, with no scoring and no replay."""

    epoch: int = 0
    """Above 0, an earlier round of the same training has read these rows."""


class FirstFitPlan(FitPlan):
    """Trains the first version: on history, or else on the stream's first rows."""

    kind: Literal["first_fit"] = "first_fit"

    @property
    def reads_new_rows(self) -> bool:
        return not self.epoch

    @property
    def consumes_rows(self) -> bool:
        return not self.epoch


class RefitPlan(FitPlan):
    """A fit on the newest rows, all of which earlier rounds have consumed."""

    history: tuple[Span, ...] = ()
    """Spans of history to read before `spans`."""

    def list_source_spans(self) -> list[tuple[SourceName, Span]]:
        history_spans: list[tuple[SourceName, Span]] = [("history", span) for span in self.history]
        return history_spans + super().list_source_spans()


class RetrainPlan(RefitPlan):
    """Trains a new learner from scratch."""

    training_kind = "retrain"

    kind: Literal["retrain"] = "retrain"
    from_scratch: bool = False
    """The new learner begins with this round."""
    keep_main_learner: bool = False
    """The learner from before the retrain continues after it: the retrain is a scheduled one."""

    @property
    def completes_trigger(self) -> bool:
        return not (self.keep_main_learner or self.partial)


class MigratePlan(RefitPlan):
    """Trains the learner that inherited its weights when the features or the network changed."""

    training_kind = "changed"

    kind: Literal["migrate"] = "migrate"


RoundPlan = Annotated[
    FirstFitPlan | UpdatePlan | ScoreOnlyPlan | RetrainPlan | MigratePlan,
    Field(discriminator="kind"),
    BeforeValidator(upgrade_plan),
]
