"""Search hyperparameters from the champion's checkpoint, and add the best as a challenger."""

import logging
import math
import time
from contextlib import closing
from typing import Any

from pydantic import BaseModel

from cl_runtime.cluster.readers.round_reader import RoundReader
from cl_runtime.cluster.runtime import open_ray_session
from cl_runtime.cluster.tune_search import Settings, TuneTrial, run_search
from cl_runtime.config.load import ConfigLike, load_config
from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.triggers import LogUniformRange
from cl_runtime.controller.retrain_window import find_newest_spans
from cl_runtime.data.spans import advance_cursor
from cl_runtime.errors import ClError, ConfigError, DataError
from cl_runtime.features.round_data import RoundData
from cl_runtime.ingestion.stream_monitors import exclude_refit_anomalies
from cl_runtime.learning.initialization.checkpoint_config import dump_sections
from cl_runtime.learning.initialization.weight_transfer import transfer_weights
from cl_runtime.learning.training.tuning_objective import TRIAL_STEP_COUNT, TuningObjective
from cl_runtime.policies.planning.plans import RetrainPlan
from cl_runtime.policies.promotion import transitions
from cl_runtime.store.ledger.entries import CommitEntry, RowCounts, Version
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)

DEFAULT_SEARCH_SPACE: dict[str, Any] = {
    "learning_rate": LogUniformRange(low=0.0005, high=0.03),
    "weight_decay": (0, 0.1, 0.3, 1),
    "replay": (0.25, 0.5, 1, 2, 4),
}
_MIN_UNSEEN_ROWS = 1024
_MIN_ROWS = 16 * TRIAL_STEP_COUNT


class TuneResult(BaseModel):
    """The result of `tune`."""

    version: int
    """The new challenger."""
    parent: int
    settings: Settings
    """Empty if the current settings had the lowest loss."""
    loss: float
    rows: int
    unseen: bool
    """Whether the champion had trained on none of those rows."""
    trials: list[TuneTrial]


def tune(config: ConfigLike) -> TuneResult:
    """Tune on rows that the gate has already scored, so that it tests the result on others."""
    store = ModelStore(load_config(config))
    config, state = store.get_effective_config(), store.ledger.state
    if state.promotion_state.champion is None or state.config is None:
        raise ConfigError(f"{config.name} has no champion yet: start it with `cl-runtime run`")
    if (dump_sections(config), config.label) != (dump_sections(state.config), state.config.label):
        raise ConfigError(
            f"{config.name} has changed since its last run: `cl-runtime run` it first"
        )
    champion = state.versions[state.promotion_state.champion]
    initial_snapshot = transfer_weights(config, store.checkpoints.load(champion.checkpoint))
    max_rows = config.features.limit_round_rows(config.tune.rows)
    unseen_rows = _count_unseen_rows(store, champion, max_rows)
    rows = unseen_rows if unseen_rows >= min(_MIN_UNSEEN_ROWS, max_rows) else max_rows
    objective = TuningObjective(config, initial_snapshot, _read_tuning_data(store, config, rows))
    example_count = len(objective.data.examples)
    space = config.tune.space or {
        k: v for k, v in DEFAULT_SEARCH_SPACE.items() if config.retains_rows or k != "replay"
    }
    logger.info(
        "%s: tuning from version %d on %s rows", config.name, champion.number, f"{example_count:,}"
    )
    with open_ray_session(cpus=config.tune.concurrency):
        trials = run_search(
            objective.iterate_losses, TRIAL_STEP_COUNT, space, config.tune, config.training.seed
        )

    completed_by_loss = {
        t.loss: t
        for t in reversed(trials)
        if t.steps == TRIAL_STEP_COUNT and math.isfinite(t.loss or 0)
    }
    if not (losses := [loss for loss in completed_by_loss if loss is not None]):
        cause = next((t.error for t in trials if t.error), "raise tune.time, or lower tune.rows")
        raise ClError(f"no trial ran to its end: {cause}")
    settings = completed_by_loss[min(losses)].settings
    reused_rows = example_count * sum(trial.steps for trial in trials) // TRIAL_STEP_COUNT
    return TuneResult(
        version=commit_tuned_version(config, objective, settings, champion.number, reused_rows),
        parent=champion.number,
        settings=settings,
        loss=min(losses),
        rows=example_count,
        unseen=rows == unseen_rows,
        trials=trials,
    )


def commit_tuned_version(
    config: ModelConfig,
    objective: TuningObjective,
    settings: Settings,
    parent: int,
    reused_rows: int,
) -> int:
    """Train with `settings`, and commit the result as a challenger. Returns its version."""
    snapshot, trained = objective.train_all_rounds(settings)
    store = ModelStore(config)  # A new instance writes a full checkpoint, not a delta.
    checkpoint, trained_until = store.checkpoints.save(snapshot), objective.data.trained_until

    def make_entry(state: LedgerState) -> CommitEntry:
        assert state.latest_version and state.checkpoint
        number = state.latest_version.number + 1
        promotion_state, decisions = transitions.admit_version(
            state.promotion_state, number, trained_until, config, time.time(), "tuned"
        )
        return CommitEntry(
            plans=[],
            checkpoint=state.checkpoint,
            rows={"stream": RowCounts(reused=reused_rows + trained)},
            version=Version(
                number=number,
                parent=parent,
                checkpoint=checkpoint,
                training_kind="tuned",
                trained_until=trained_until,
            ),
            trained_until=state.trained_until,
            quarantine_reason=state.quarantine_reason,
            trigger_state=state.trigger_state,
            metrics=state.metrics,
            promotion_state=promotion_state,
            decisions=decisions,
        )

    entry = store.ledger.transact(make_entry)
    assert entry is not None
    return entry.latest_version


def _count_unseen_rows(store: ModelStore, champion: Version, max_rows: int) -> int:
    """Count the rows scored after the champion's last round, up to `max_rows`."""
    rows = sum(span.size for span in store.ledger.state.scored_spans)
    for number in range(
        store.ledger.state.entry_count,
        max(champion.entry_number, store.ledger.read_pruned_through()),
        -1,
    ):
        if isinstance(entry := store.ledger.read_entry(number), CommitEntry):
            rows += sum(plan.size for plan in entry.plans if plan.consumes_rows)
        if rows >= max_rows:
            break
    return min(rows, max_rows)


def _read_tuning_data(store: ModelStore, config: ModelConfig, rows: int) -> RoundData:
    cursor = dict(store.ledger.state.cursors["stream"])
    advance_cursor(cursor, store.ledger.state.scored_spans)
    history, stream = find_newest_spans(store, config, cursor, rows)
    plan = RetrainPlan(number=0, history=(*history,), spans=(*stream,), seed=0, trigger="tune")
    with closing(RoundReader()) as reader:
        data = exclude_refit_anomalies(reader.read(config, plan), config, plan)
    if len(data.examples) < _MIN_ROWS:
        raise DataError(f"only {len(data.examples)} labelled rows can be read: too few to tune on")
    return data
