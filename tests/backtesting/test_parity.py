"""`run` and `backtest` on the same events."""

import contextlib
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.backtesting import replay_ingestor
from cl_runtime.backtesting.run import backtest
from cl_runtime.config.fleet import FleetConfig
from cl_runtime.controller.fleet.admission import Admission
from cl_runtime.controller.loop import RejectedRecordsError
from cl_runtime.controller.runner import ModelRunner
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import clean_table
from cl_runtime.features.examples import pack_examples
from cl_runtime.features.join.label_updates import set_columns
from cl_runtime.learning.compute.context import limit_to_one_thread
from cl_runtime.learning.factory import load_predictor
from cl_runtime.store.ingestion.inbox import InboxWriter
from cl_runtime.store.ingestion.ingestion_state import read_ingestion_status
from cl_runtime.store.ingestion.live_log import LiveFeatureFollower
from cl_runtime.store.ingestion.sources import is_read_raw, open_training_source
from cl_runtime.store.ledger.entries import CommitEntry, DecisionEntry
from tests.support.inline import InlinePool
from tests.support.streams import append_stream_file, make_table, write_project

START, PERIOD, GRID = 1_600_000_000, 60, 10
"""Requests come every PERIOD seconds. Every other time is a multiple of GRID."""
LAG = 1 / 64
"""The controller acts this long after each moment, since windows close up to 1 ms late."""
LIVE = {"by": ["shop"], "half_lives": [20, 500]}


def create_events(count, batch_size=64, seed=0, delay=1, turn=0.0, inverted=(0, 0), bad=(0, 0)):
    """Rows whose labels come 10 s and up to `delay` - 1 periods after them."""
    index, random = np.arange(count), np.random.default_rng(seed)
    rows = make_table(count, seed, turn * (index >= count // 2))
    times = START + PERIOD * (index // batch_size)
    is_bad = (bad[0] <= index) & (index < bad[1])
    changes = {
        "id": index.astype(str),
        "t": times,
        "lt": times + GRID + PERIOD * random.integers(delay, size=count),
        "b": np.where(is_bad, "what", rows["b"].to_numpy().astype(str)),
        "y": rows["y"].to_numpy() ^ ((inverted[0] <= index) & (index < inverted[1])),
    }
    return set_columns(rows, changes)


def create_config(directory, history, stream=True, live=None, **sections):
    data = {"history": "history.parquet", "id": "id", "event_time": "t", "label_time": "lt"}
    defaults = {
        "data": data | ({"stream": "stream"} if stream else {}),
        "features": {"numeric": ["a", "b"], "categorical": ["shop"], "live": live},
        "model": {"hidden": [8]},
        "training": {"epochs": 2},
        "triggers": {"min_rows": 128},
    }
    config = write_project(directory, history=0, **defaults | sections)
    pq.write_table(history, directory / "history.parquet")
    return config


@dataclass
class RunResult:
    """What `run` did, in the terms of a backtest."""

    plans: list
    decisions: list
    quarantined_count: int
    paused: str | None
    predictions: np.ndarray
    versions: np.ndarray


class Production:
    """The runner of `run` on a directory store, and a replica's inbox, under a stepped clock."""

    def __init__(self, directory, config):
        self.directory, self.config, self.now = directory, config, float(START)
        admission = Admission(pool := InlinePool(), FleetConfig(), lambda: self.now)
        pool.warm_up(config)
        self.runner = ModelRunner(config, admission, until_idle=False, clock=lambda: self.now)
        admission.rebalance()
        self.store = self.runner.store
        self.inbox = InboxWriter(self.store, config, lambda: self.now)
        self.follower, self.delivered = LiveFeatureFollower(self.store, config), 0
        self.ingest()

    def ingest(self):
        while self.runner.step_ingestion():
            pass

    def learn(self):
        with contextlib.suppress(RejectedRecordsError):
            while not (self.runner.loop.failure or self.runner.tick_loop()):
                pass

    def serve(self, requests):
        """Log the requests as a replica does, and return the champion and its predictions."""
        rows = clean_table(requests, self.config)
        rows = rows.append_column(columns.VERSION, pa.repeat(1, len(rows)))
        if self.config.features.live:
            self.follower.refresh()
            values = self.follower.get_values(rows)
            live = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            rows = rows.append_column(columns.LIVE, live)
        self.inbox.log_rows(rows)
        self.inbox.flush()
        self.ingest()
        if not (champion := self.store.ledger.state.promotion_state.champion):
            return 0, np.nan
        snapshot = self.store.checkpoints.load(self.store.ledger.read_version(champion).checkpoint)
        predictions = load_predictor(self.config, snapshot).predict(
            pack_examples(rows, self.config)
        )
        return champion, np.where(rows[columns.ERROR].is_null(), predictions, np.nan)

    def deliver(self, rows):
        if self.config.data.stream:
            append_stream_file(self.directory, f"{self.now:.0f}", rows)
            self.delivered += len(rows)
        else:
            self.inbox.add_labels(rows.drop_null().select(["id", "y", "lt"]).to_pylist())

    def count_released(self):
        return (
            read_ingestion_status(self.store).stream_rows
            if self.config.uses_ingestion
            else self.delivered
        )

    def count_quarantined(self):
        """Of the rows that were committed. Every row of a raw stream here has a label."""
        state, held = self.store.ledger.state, 0
        for name, counts in state.rows.items():
            if not is_read_raw(self.config, name):
                source = open_training_source(self.store, self.config, name)
                rows = source.read(source.waiting({}))[: counts.read]
                held += pc.sum(rows[columns.QUARANTINED]).as_py() or 0
            elif self.config.data.stream:
                held += counts.held_out
        return held


@limit_to_one_thread()
def run_events(directory, events, replayed, **sections):
    """Give `run` the backtest's first fit as its history, and every other event at its time."""
    fitted, cut = replayed.planned_rows["history"], replayed.summary.rows["warmup"]
    production = Production(directory, create_config(directory, events.take(fitted), **sections))
    times, label_times = events["t"].to_numpy(), events["lt"].to_numpy()
    is_later = ~np.isin(np.arange(len(events)), fitted)
    feedback = production.config.feedback
    known = (
        label_times if feedback.default is None else np.fmax(label_times, times + feedback.window)
    )
    predictions, versions = np.full((2, len(events)), np.nan)
    for moment in range(START, times[-1] + 10 * PERIOD, GRID):
        production.now = moment
        if (requested := is_later & (times == moment)).any():
            versions[requested], predictions[requested] = production.serve(events.filter(requested))
        production.now = moment + LAG
        if (labelled := is_later & (label_times == moment)).any():
            production.deliver(events.filter(labelled))
        production.ingest()
        is_last = production.count_released() == len(replayed.planned_rows["stream"])
        if is_last:
            production.runner.until_idle = True
            production.ingest()
        if moment >= known[fitted].max():
            production.learn()
        if is_last:
            break
    assert is_last
    entries = [entry for _, entry in production.store.ledger.read()]
    failure = production.runner.loop.failure
    result = RunResult(
        plans=[plan for entry in entries if isinstance(entry, CommitEntry) for plan in entry.plans],
        decisions=[
            d for e in entries if isinstance(e, CommitEntry | DecisionEntry) for d in e.decisions
        ],
        quarantined_count=production.count_quarantined(),
        paused=failure and failure.counts,
        predictions=predictions[cut:],
        versions=np.where(np.isnan(predictions), np.nan, versions)[cut:],
    )
    production.inbox.close()
    production.runner.close()
    return result


def describe_plan(plan):
    """Partition names and checkpoint ids differ between stores."""
    sizes = [
        sum(s.size for n, s in plan.list_source_spans() if n == name)
        for name in ("history", "stream")
    ]
    return type(plan), plan.number, plan.seed, plan.trigger, getattr(plan, "passes", 0), sizes


def assert_parity(directory, events, warmup_rows, **sections):
    """Returns the backtest."""
    config = create_config(directory / "backtest", events, **sections)
    replayed = backtest(config, (warmup_rows + 0.5) / len(events), promotion_delay=1)
    run_result = run_events(directory / "run", events, replayed, **sections)
    assert [*map(describe_plan, run_result.plans)] == [*map(describe_plan, replayed.plans)]
    assert (run_result.quarantined_count, run_result.paused) == (
        replayed.summary.rows["held"],
        replayed.summary.paused,
    )
    verdicts = [
        [(d.outcome, d.version, d.rows) for d in r.decisions] for r in (run_result, replayed)
    ]
    assert verdicts[0] == verdicts[1]
    np.testing.assert_array_equal(run_result.versions, replayed.predictions["version"].to_numpy())
    # Live features sum the same terms in another order.
    tolerance = 1e-3 if sections.get("live") else 1e-6
    expected = replayed.predictions["prediction"].to_numpy()
    np.testing.assert_allclose(run_result.predictions, expected, atol=tolerance)
    return replayed


TRAINING_MODES = st.sampled_from(
    [
        {"triggers": {"min_rows": 100}},
        {"triggers": {"min_rows": 300, "max_wait": 130}},
        {"triggers": {"min_rows": 64, "volume": "20%"}},
        {"triggers": {"min_rows": 64, "schedule": 170, "cooldown": 250}},
        {"triggers": {"min_rows": 128, "volume": 400}, "retrain": {"window": 900}},
        {"triggers": {"min_rows": 128}, "retrain": {"window": 900, "schedule": 410}},
    ]
)
INPUT_MODES = st.sampled_from(
    [
        {},
        {"live": LIVE},
        {"stream": False, "feedback": {"window": 100}},
        {"stream": False, "feedback": {"window": 100, "hold": True}},
        {"stream": False, "feedback": {"window": 100, "default": 0, "keep_negatives": 0.5}},
    ]
)
FAULTS = st.sampled_from([{}, {"turn": 1.5}, {"inverted": (900, 1400)}, {"bad": (1100, 1400)}])


@settings(derandomize=True, deadline=None, max_examples=12)
@given(TRAINING_MODES, INPUT_MODES, FAULTS, st.integers(0, 99), st.integers(1, 3))
def test_same_events_give_same_plans_quarantines_verdicts_and_predictions(
    training, inputs, faults, seed, delay
):
    with tempfile.TemporaryDirectory() as directory, pytest.MonkeyPatch.context() as patch:
        if "live" in inputs and "inverted" in faults:
            # Live features roll back to the boundary of a step, so the steps must be the same.
            delay = 1
            patch.setattr(replay_ingestor, "STEP_EVENTS", (64,))
        events = create_events(1920, seed=seed, delay=delay, **faults)
        assert_parity(Path(directory), events, 896, **training, **inputs)


@pytest.mark.parametrize("inputs", [{}, {"archive": "archive"}, {"stream": False}])
def test_inverted_labels_are_quarantined_alike(tmp_path, inputs):
    events = create_events(4096, batch_size=256, inverted=(1536, 4096))
    summary = assert_parity(tmp_path, events, 1024, **inputs).summary
    assert summary.rows["held"] > 2000 and summary.holds == ["the labels look inverted"]


@pytest.mark.parametrize("live", [None, LIVE])
def test_labels_inverted_within_history_are_quarantined_alike(tmp_path, live):
    events = create_events(4096, batch_size=256, inverted=(1536, 4096))
    assert assert_parity(tmp_path, events, 3072, live=live).summary.rows["held"] > 2000


def test_live_features_roll_back_alike(tmp_path, monkeypatch):
    monkeypatch.setattr(replay_ingestor, "STEP_EVENTS", (64,))
    events = create_events(1920, inverted=(1100, 1500))
    assert assert_parity(tmp_path, events, 896, live=LIVE).summary.holds


def test_volume_trigger_gives_same_rounds(tmp_path):
    triggers = {"min_rows": 64, "volume": "20%"}
    plans = assert_parity(tmp_path, create_events(1920), 512, triggers=triggers).plans
    fired = [plan.trigger for plan in plans if "volume" in plan.trigger]
    assert fired == [f"a volume of {rows} rows" for rows in (128, 128, 192, 192, 256, 320)]


def test_rejected_records_pause_both(tmp_path):
    events = create_events(1920, bad=(1024, 1324))
    replayed = assert_parity(tmp_path, events, 896, triggers={"min_rows": 64})
    assert replayed.summary.paused == "128 of the last 128 records were rejected"
    assert replayed.summary.rounds == 5 and replayed.summary.rows["predicted"] == 1024 - 300


def test_labels_after_feedback_window_are_not_trained(tmp_path):
    events = create_events(1920, delay=3)
    sections = {"stream": False, "feedback": {"window": 100}}
    replayed = assert_parity(tmp_path, events, 896, **sections)
    timely = np.subtract(events["lt"], events["t"])[replayed.planned_rows["stream"]] <= 100
    assert replayed.snapshot.meta["seen"] == len(replayed.planned_rows["history"]) + timely.sum()


def test_click_model_learns_from_default_labels_and_sampled_negatives(tmp_path):
    events = create_events(1920)
    clicked = events["y"].to_numpy() == 1
    events = set_columns(events, {"y": pa.array(np.ones(1920, int), mask=~clicked)})
    feedback = {"window": 100, "default": 0, "keep_negatives": 0.25}
    sections = {"stream": False, "feedback": feedback, "training": {"epochs": 10}}
    replayed = assert_parity(tmp_path, events, 896, **sections)
    assert np.mean(~clicked[replayed.planned_rows["stream"]]) == pytest.approx(0.2, abs=0.05)
    assert replayed.summary.metrics["auc"] > 0.9
    mean = pc.mean(replayed.predictions["prediction"]).as_py()
    assert mean == pytest.approx(clicked.mean(), abs=0.08)


@pytest.mark.parametrize("feedback", [{}, {"window": 100, "default": 0}])
def test_requests_get_same_live_values(tmp_path, feedback):
    events = create_events(110, batch_size=1)
    sections = {"stream": False, "live": LIVE, "feedback": feedback, "triggers": {"min_rows": 16}}
    assert assert_parity(tmp_path, events, 70, **sections).summary.rounds > 2


@pytest.mark.parametrize("inputs", [{}, {"stream": False}])
def test_no_retrain_is_scheduled_during_quarantine(tmp_path, inputs):
    events = create_events(3072, batch_size=256, inverted=(1280, 3072))
    retrain = {"window": 900, "schedule": 5 * PERIOD}
    replayed = assert_parity(tmp_path / "a", events, 1024, retrain=retrain, **inputs)
    assert "retrain.schedule" not in {plan.trigger for plan in replayed.plans}
    config = create_config(tmp_path / "b", create_events(3072, 256), retrain=retrain, **inputs)
    assert "retrain.schedule" in {plan.trigger for plan in backtest(config, 1 / 3).plans}
