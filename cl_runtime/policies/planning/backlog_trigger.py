"""When the backlog starts a round, and how many rows the round takes."""

from dataclasses import dataclass

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.triggers import TriggerKind

FIRST_FIT_ROWS = 256
"""Without history, the first fit waits for this many rows of the stream."""
_MAX_ROUND_ROWS, _MAX_ROUND_VALUES = 262_144, 1 << 24
"""The limits of one round. The value count bounds the memory of wide rows."""


@dataclass(frozen=True)
class Backlog:
    """The rows that have arrived and are not planned yet."""

    rows: int
    waited_seconds: float
    """Seconds since the oldest of them arrived."""
    age: int
    """The count of rows planned so far, including history."""
    flush: bool = False
    """Whether the input has ended."""


@dataclass(frozen=True)
class TriggerResult:
    """Whether a round starts, and the reason."""

    rows: int
    """The maximum row count of the round; 0 means wait."""
    reason: str
    """For display only."""
    causes: frozenset[TriggerKind] = frozenset()
    """The configured triggers that fired."""


def get_min_rows(config: ModelConfig, age: int) -> int:
    """The backlog that starts a round. It grows with `age`, so a new model updates often."""
    if not age:
        return max(FIRST_FIT_ROWS, config.triggers.min_rows or 0)
    return config.triggers.min_rows or min(max(age // 128, 16), config.training.step_rows)


def evaluate_backlog(config: ModelConfig, backlog: Backlog) -> TriggerResult:
    required_rows = get_min_rows(config, backlog.age)
    # Rounds no larger than half the model's age leave a backlog's later rows as evidence.
    max_rows = min(
        backlog.age // 2,
        _MAX_ROUND_ROWS,
        _MAX_ROUND_VALUES // max(config.features.max_value_count, 1),
    )
    max_rows = config.features.limit_round_rows(max(max_rows, 1024))
    max_rows = config.triggers.max_rows or max(required_rows, max_rows)
    if backlog.rows >= required_rows:
        return TriggerResult(max_rows, f"{backlog.rows:,} rows were waiting")
    if backlog.rows and backlog.flush:
        return TriggerResult(max_rows, f"the last {backlog.rows:,} rows")
    if backlog.rows and backlog.waited_seconds >= config.triggers.max_wait:
        return TriggerResult(max_rows, f"{backlog.rows:,} rows had waited for max_wait")
    return TriggerResult(0, f"waiting for {required_rows - backlog.rows:,} more rows")
