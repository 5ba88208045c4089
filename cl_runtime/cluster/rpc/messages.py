"""The controller's interface to workers, with its requests, results and errors."""

from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, Protocol

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.workers import WorkersConfig
from cl_runtime.features.drift_report import Drift
from cl_runtime.policies.planning.plans import RoundPlan
from cl_runtime.policies.promotion.scores import Scores
from cl_runtime.store.ledger.entries import RowCounts


class WorkLostError(Exception):
    """A worker or reader ended, and the work since the last commit was lost with it."""

    def __init__(self, cause: str, crash: bool = True) -> None:
        super().__init__(cause, crash)
        self.cause = cause
        self.crash = crash
        """False if the round was not the cause, as when a node is preempted."""


@dataclass(frozen=True)
class TrainRequest:
    """Score a round's rows, then train on them."""

    config: ModelConfig
    plan: RoundPlan
    attempt: str
    """Identifies consecutive rounds. A worker reuses its in-memory learner only within one."""
    committed_rounds: int
    checkpoint: str | None
    versions: dict[int, str]
    """The checkpoint of each version to score with."""


@dataclass(frozen=True)
class TrainResult:
    """The row counts, scores and metrics of one executed round."""

    plan: RoundPlan
    rows: RowCounts
    scores: Scores | None
    trained_until: float | None
    loss: float | None
    seconds: float
    quarantine_reason: str | None
    """Why labels are being quarantined."""
    quarantined: int = field(default=0, kw_only=True)
    """The part of `rows.held_out` that label monitoring does not trust."""
    drift: Drift | None = field(default=None, kw_only=True)
    quality: dict[str, float] = field(default_factory=dict, kw_only=True)
    """Metrics of the weights after the round, on the reference set and on the round's rows."""
    skipped_steps: int = field(default=0, kw_only=True)
    """Steps whose gradients were not finite."""
    worker_count: int = field(default=1, kw_only=True)
    worker_metrics: dict[str, float] = field(default_factory=dict, kw_only=True)
    """Where known: `device_use`, `loader_wait_seconds`, and 1 or 0 for `gpu` and `spot`."""
    is_group_retiring: bool = field(default=False, kw_only=True)
    """If set, commit before the next round, which another group will train."""


class Workers(Protocol):
    """Futures fail with `WorkLostError` or a `ClError`. Calls of one method run in order."""

    def read(self, config: ModelConfig, plan: RoundPlan) -> Future[Any]:
        """Start reading a round. The result is a handle on its data, for `train`."""

    def train(self, request: TrainRequest, data: Any) -> Future[TrainResult]: ...

    def save(self, request: TrainRequest) -> Future[str]:
        """Checkpoint the learner's state after `request`, while later rounds train."""


@dataclass(frozen=True)
class WorkerAllocation:
    """The ready workers of one `workers` section."""

    workers: int
    standby: int = 0
    gpu: bool = False
    spot: bool = False
    since: float = 0


class WorkerPool(Workers, Protocol):
    """`Workers` whose groups are shared among models, and started and stopped on demand."""

    def warm_up(self, config: ModelConfig) -> None: ...

    def get_allocation(self, section: WorkersConfig) -> WorkerAllocation | None: ...

    def set_keep_alive(self, section: WorkersConfig, keep_alive: bool) -> None:
        """Start a group or reset its idle timeout; without `keep_alive`, end it once idle."""
