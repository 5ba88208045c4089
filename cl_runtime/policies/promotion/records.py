"""The stored state of the promotion gate, and its decisions."""

from typing import Literal

from pydantic import BaseModel

from cl_runtime.storage_format import Record, get_stored_keys

HEALTH_WINDOW = 10.0
"""Seconds."""


class VersionHealth(BaseModel):
    """One version's call counts on replicas in the last `HEALTH_WINDOW`, including shadow calls."""

    calls: int = 0
    """Batches given to the version, and attempts to load it that failed."""
    errors: int = 0
    """Calls that raised or gave a non-finite output, and failed loads."""
    slow: int = 0
    """Calls that took longer than `guards.latency`."""

    def __add__(self, other: "VersionHealth") -> "VersionHealth":
        return VersionHealth(**{name: count + getattr(other, name) for name, count in self})


class Decision(Record):
    """One decision on a version, by the gate or by an operator, with the estimate behind it."""

    outcome: Literal[
        "promoted",
        "rolled_back",
        "advanced",
        "lost",
        "blocked",
        "expired",
        "superseded",
        "confirmed",
        "restart",
        "pinned",
        "unpinned",
    ]
    """`blocked`: a guard failed. `confirmed`: probation has ended. `restart`: the learner must
    continue from the champion's weights."""
    version: int
    """For `promoted` and `rolled_back`, the version that is now champion."""
    champion: int | None
    """The version it was measured against."""
    reason: str
    effect: float | None = None
    """How much lower its loss was, per row."""
    lower: float | None = None
    upper: float | None = None
    rows: int = 0
    by: str = "gate"
    suspects: tuple[int, int] | None = None
    """For `restart`: the first and last version whose training is discarded."""

    @property
    def headline(self) -> str:
        if self.outcome == "rolled_back":
            return f"rolled back to version {self.version}"
        return f"version {self.version} {self.outcome}"


class PairedLossStatistics(Record, alias_generator=get_stored_keys("paired_loss_statistics")):
    """A guard's sums of paired differences between a version and the champion."""

    count: int = 0
    baseline_sum: float = 0
    """The sum of the champion's loss or metric."""
    degradation_sum: float = 0
    squared_degradation_sum: float = 0


class Evidence(Record, alias_generator=get_stored_keys("evidence")):
    """The sequential test and guard statistics of one version against the current champion."""

    since: float | None = None
    """Only later events count."""
    open_bins: list[tuple[float, ...]] = []
    """For each open bin: rows, weight, and the sums of the advantages and of their squares."""
    row_count: int = 0
    """The count of rows in closed blocks."""
    block_count: int = 0
    block_rows: int = 0
    """The block length for which the e-values were last discounted."""
    variance: float = 0
    """The mean square of a block's advantage, which sets the next block's bound."""
    carried_loss: float = 0
    """Loss beyond the clipping bound, which is carried over to later blocks."""
    better_log_e_values: list[float] = []
    """For each bet fraction, the log e-value for this version having the lower loss."""
    worse_log_e_values: list[float] = []
    advantage_sum: float = 0
    """The sum of the blocks' advantages, each in units of its bound."""
    weight_sum: float = 0
    """The sum of the blocks' weights, in the same units."""
    positive_count: int = 0
    negative_count: int = 0
    guard_statistics: dict[str, PairedLossStatistics] = {}
    guard_failure: str | None = None
    """Why a guard rejected the version's predictions."""
    is_reference_checked: bool = False
    """Whether it was checked on the reference set."""


class EvaluationBlocks(Record, alias_generator=get_stored_keys("evaluation_blocks")):
    """How event time is divided into blocks. Without event times, a row is one unit of time."""

    watermark: float | None = None
    """The event time that the stream has reached."""
    lateness_histogram: dict[int, float] = {}
    """A histogram of how far behind the watermark rows arrive."""
    maturity: float = 0
    bin_edges: list[float] = []
    """The ends of the open bins. The last bin has none."""
    open_bins: list[tuple[float, ...]] = []
    """For each open bin: the row count, and the sum of `Task.compute_information`."""
    closed_at: float | None = None
    """The end of the last block."""
    block_count: int = 0
    block_rows: int = 0
    """The block length that the residuals' autocorrelation requires."""
    max_block_rows: int | None = None
    """The row count of the last block that was closed by `gate.max_block`."""
    recency_gain_sums: tuple[float, float] = (0, 0)
    """Recent sums: the newest challenger's advantage over the oldest, and the oldest's loss."""
    mean_squared_error: float = 0
    """The mean square of recent errors."""
    allan_variance_levels: list[tuple[int, float, float]] = []
    """For each doubling of the run length: the run count, the last run's sum, and the variance."""
    remainder: tuple[int, float] = (0, 0)
    """The rows and summed error of the unfinished shortest run."""


class Challenger(Record, alias_generator=get_stored_keys("challenger")):
    """A version that is being tested against the champion, or rolled out."""

    version: int
    stage: Literal["evidence", "shadow", "canary", "approval"] = "evidence"
    traffic: float = 0
    """The fraction of requests that it serves."""
    waiting_for: str = "labels"
    evidence: Evidence = Evidence()
    evidence_start_block: int = 0
    """The block count when its evidence was last reset."""
    stage_started_at: float = 0
    rollout_evidence: Evidence | None = None
    """Its evidence when its rollout began. The test need not stay significant afterwards."""
    candidate_kind: str | None = None
    """The training kind of a version that is not from the main learner. It has its own slot."""
    admitted_at_block: int = 0
    """The block count when it became a challenger."""


class PromotionState(Record, alias_generator=get_stored_keys("promotion_state")):
    """The champion, its challengers and their evidence."""

    champion: int | None = None
    previous: int | None = None
    """The old champion, while the new one is on probation."""
    challengers: list[Challenger] = []
    """In order of admission. All but the learner's newest occupy a slot (see `gate.seats`)."""
    pinned: bool = False
    """Whether only an operator can change the champion."""
    past_champions: list[int] = []
    """The most recent champions, oldest first: the targets of rollbacks."""
    probation_evidence: Evidence = Evidence()
    """The evidence of `previous` against the champion."""
    consecutive_rejections: list[int] = []
    """The learner's versions that were rejected consecutively."""
    last_restart_version: int = 0
    """The newest version when the learner last restarted."""
    evaluation_blocks: EvaluationBlocks = EvaluationBlocks()

    @property
    def versions(self) -> list[int]:
        """The versions that workers score and replicas load."""
        candidates = [self.champion, self.previous, *(c.version for c in self.challengers)]
        return list(dict.fromkeys(v for v in candidates if v is not None))
