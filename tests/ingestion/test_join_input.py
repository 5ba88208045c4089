import numpy as np
import pyarrow as pa
import pytest

from cl_runtime.data import rows as columns
from cl_runtime.errors import DataError
from cl_runtime.features.round_data import prepare_round
from cl_runtime.policies.planning.plans import FirstFitPlan
from cl_runtime.tasks import check_task_settings
from tests.support.intake import DAY, LIVE, T0, IngestionHarness, make_config


def create_row(id, at=0.0, **more):
    return {"id": id, "t": T0 + at, "x": 1, "k": "a", **more}


def create_label(id, value, at=10.0):
    return {"id": id, "label": value, "label_time": T0 + at}


def test_a_labelled_row_is_released_at_once_and_the_rest_when_their_window_closes(tmp_path):
    with IngestionHarness(make_config(tmp_path)) as harness:
        harness.serve(create_row("a"), create_row("b", y=1), create_row("a"))
        assert harness.add_labels(create_label("a", 1)) == 1
        harness.ingest_all()
        assert harness.list_labels() == [("a", 1)]
        assert harness.read_released()[columns.VERSION].to_pylist() == [7]
        assert harness.get_counts("served") == {
            "logged": 3,
            "duplicate": 1,
            "labelled": 1,
            "waiting": 1,
        }
        harness.ingest_all(after=7 * DAY + 20)
        assert harness.list_labels() == [("a", 1), ("b", None)]
        harness.serve(create_row("b"))
        harness.add_labels(create_label("b", 1))
        harness.ingest_all()
        assert harness.get_counts("served") == {
            "logged": 4,
            "duplicate": 2,
            "labelled": 1,
            "unlabelled": 1,
        }
        assert harness.get_counts("labels") == {"received": 2, "joined": 1, "late": 1}
        assert harness.ingestor.drained
        assert not harness.store.blobs.list("inbox/")


def test_early_duplicate_late_and_unmatched_labels_are_counted(tmp_path):
    with IngestionHarness(make_config(tmp_path)) as harness:
        harness.add_labels(create_label("a", 1), create_label("nobody", 1))
        harness.ingest_all()
        assert harness.get_counts("labels") == {"received": 2, "waiting": 2}
        harness.restart()
        harness.serve(create_row("a"), create_row("b"))
        harness.add_labels(create_label("a", 1), create_label("b", 1, at=8 * DAY))
        harness.ingest_all()
        harness.ingest_all(after=3601)
        assert harness.list_labels() == [("a", 1)]
        outcomes = dict.fromkeys(("joined", "early", "duplicate", "late", "unmatched"), 1)
        assert harness.get_counts("labels") == {"received": 4, **outcomes}


@pytest.mark.parametrize(("task", "old", "new"), [("binary", 1, 0), ("multiclass", "x", "y")])
@pytest.mark.parametrize("hold", [False, True])
def test_the_latest_label_wins(tmp_path, hold, task, old, new):
    with IngestionHarness(make_config(tmp_path, task=task, feedback={"hold": hold})) as harness:
        harness.serve(create_row("a"))
        for value, at in ((old, 10), (new, 30), (new, 50), (old, 40)):
            harness.add_labels(create_label("a", value, at))
            harness.ingest_all()
        harness.ingest_all(after=8 * DAY)
        assert harness.list_labels() == [("a", old), ("a", new)][hold:]
        assert harness.read_released()[columns.CORRECTION].to_pylist() == (
            [False] if hold else [False, True]
        )
        assert prepare_round(harness.read_released(), harness.config).trained_count == 1
        assert harness.get_counts("labels") == {
            "received": 4,
            "joined": 1,
            "corrected": 1,
            "duplicate": 2,
        }


def test_a_correction_retracts_the_old_label_from_live_features(tmp_path):
    live_values = []
    for name, labels in (("corrected", [(1, 10), (0, 20)]), ("right", [(0, 20)])):
        (tmp_path / name).mkdir()
        with IngestionHarness(make_config(tmp_path / name, LIVE)) as harness:
            harness.ingest_all()
            harness.serve(create_row("a"))
            for value, at in labels:
                harness.add_labels(create_label("a", value, at))
                harness.ingest_all()
            live_values.append(harness.serve(create_row("b", 60))[columns.LIVE].to_pylist())
    np.testing.assert_allclose(*live_values, atol=1e-5)


def test_the_default_applies_at_close_to_all_but_censored_rows(tmp_path):
    with IngestionHarness(
        make_config(tmp_path, feedback={"default": 0, "censored": "blocked"})
    ) as harness:
        harness.serve(
            create_row("yes"),
            create_row("no"),
            create_row("blocked", blocked=True),
            create_row("blocked later"),
        )
        harness.add_labels(create_label("yes", 1), {"id": "blocked later", "blocked": "yes"})
        harness.ingest_all()
        assert harness.list_labels() == []
        harness.ingest_all(after=7 * DAY + 1)
        assert dict(harness.list_labels()) == {
            "yes": 1,
            "no": 0,
            "blocked": None,
            "blocked later": None,
        }
        assert set(harness.read_released()[columns.LABEL_TIME].to_pylist()) == {T0 + 7 * DAY}
        assert harness.get_counts("served") == {
            "logged": 4,
            "labelled": 1,
            "defaulted": 1,
            "censored": 2,
        }


def test_a_click_credits_the_latest_earlier_impression(tmp_path):
    with IngestionHarness(make_config(tmp_path, feedback={"key": ["user", "k"]})) as harness:
        harness.serve(
            create_row("first", 0, user=1),
            create_row("other", 6, user=2),
            create_row("after", 20, user=1),
        )
        harness.add_labels({"user": "1", "k": "a", "y": 1, "lt": T0 + 10})
        harness.ingest_all()
        assert not harness.ingestor.drained
        harness.serve(create_row("from a slower replica", 5, user=1))
        harness.ingest_all(after=2)
        assert harness.list_labels() == [("from a slower replica", 1)]
        with pytest.raises(DataError, match=r"labels\[0\].k: is missing"):
            harness.add_labels({"user": 1, "label": 1})


def test_event_times_close_windows_but_one_outlier_batch_does_not(tmp_path):
    with IngestionHarness(
        make_config(tmp_path, feedback={"default": 0, "window": "1d"})
    ) as harness:
        for batch in "ab":
            harness.serve(*(create_row(f"{batch}{i}", i) for i in range(50)))
        harness.serve(*(create_row(f"stray{i}", 3000 * DAY) for i in range(500)))
        harness.ingest_all()
        harness.serve(*(create_row(f"c{i}", 100) for i in range(50)))
        harness.serve(create_row("ancient", -3000 * DAY))
        harness.add_labels({"id": "a0", "label": 1})
        harness.ingest_all()
        assert harness.list_labels() == []
        for batch in "de":
            harness.serve(*(create_row(f"{batch}{i}", 2 * DAY) for i in range(50)))
        harness.ingest_all()
        assert len(harness.list_labels()) == 151
        assert dict(harness.list_labels())["a0"] == 1
        harness.ingest_all(after=DAY + 1)
        assert harness.status.served.waiting == 0


def test_missing_label_time_is_the_arrival_time_or_in_a_replay_the_watermark(tmp_path):
    with IngestionHarness(make_config(tmp_path)) as harness:
        harness.serve(
            create_row("replayed"),
            create_row("b", 50),
            create_row("c", 60),
            create_row("d", 70),
            create_row("e", t=harness.now),
        )
        harness.ingest_all()
        harness.now += 5
        harness.add_labels({"id": "replayed", "label": 1}, {"id": "e", "label": 1})
        harness.ingest_all()
        assert harness.read_released()[columns.LABEL_TIME].to_pylist() == [T0 + 60, harness.now]


def test_without_event_times_an_outage_makes_no_label_late(tmp_path):
    config = make_config(
        tmp_path, data={"event_time": None, "label_time": None}, feedback={"default": 0}
    )
    with IngestionHarness(config) as harness:
        harness.serve({"id": "a"}, {"id": "b"})
        harness.ingest_all()
        harness.now += DAY
        harness.add_labels({"id": "a", "label": 1})
        harness.now += 7 * DAY
        harness.add_labels({"id": "b", "label": 1})
        harness.restart()
        harness.ingest_all(after=30 * DAY)
        assert dict(harness.list_labels()) == {"a": 1, "b": 0}
        assert harness.status.labels.late == 1


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"id": "a", "label": "maybe"}, r"labels\[1\].label: 'maybe' is not"),
        ({"label": 1}, r"labels\[1\].id: is missing"),
        ({"id": "a"}, r"labels\[1\].label: is missing"),
        ({"id": "a", "label": 1, "label_time": "soon"}, r"labels\[1\].label_time"),
        (5, r"labels\[1\].record"),
    ],
)
def test_a_bad_label_refuses_its_whole_request(tmp_path, bad, message):
    with IngestionHarness(make_config(tmp_path)) as harness:
        with pytest.raises(DataError, match=message):
            harness.add_labels(create_label("b", 1), bad)
        assert not harness.store.blobs.list("inbox/")


@pytest.mark.parametrize(
    ("more", "message"),
    [
        ({"task": "regression", "feedback": {"keep_negatives": 0.5}}, "binary"),
        ({"feedback": {"default": "maybe"}}, "feedback.default"),
        ({"data": {"stream": "s"}, "feedback": {"default": 0}}, "no data.stream"),
        ({"feedback": {"log": "folder"}}, "kafka://"),
        ({"archive": "a"}, "data.stream"),
        ({"retention": "none", "training": {"replay": 1}}, "training.replay needs kept rows"),
        ({"retention": "none", "data": {"stream": "s"}, "archive": "a"}, "archive needs kept"),
    ],
)
def test_configs_that_cannot_work_are_refused(tmp_path, more, message):
    with pytest.raises(ValueError, match=message):
        check_task_settings(make_config(tmp_path, **more))


def test_rare_positives_with_month_long_delays_stay_calibrated(tmp_path):
    from cl_runtime.learning.factory import create_learner, load_predictor

    random, days, daily = np.random.default_rng(0), 90, 4000
    count = days * daily
    times, x = T0 + np.arange(count) * DAY / daily, random.normal(size=count)
    positive = random.random(count) < 0.002 * np.exp(x - 0.5)
    known = np.where(positive, times + random.uniform(0, 30 * DAY, count), 0)
    feedback = {"window": "30d", "default": 0, "keep_negatives": 0.1}
    config = make_config(tmp_path, feedback=feedback)
    with IngestionHarness(config) as harness:
        for day in range(days):
            ids = np.arange(day * daily, (day + 1) * daily)
            harness.serve(pa.table({"id": ids, "t": times[ids], "x": x[ids]}))
            today = np.flatnonzero((known - T0) // DAY == day).tolist()
            harness.add_labels(*({"id": i, "label": 1, "label_time": known[i]} for i in today))
            harness.ingest_all()
        rows, served = harness.read_released(), harness.status.served
    closed = served.logged - served.waiting
    assert closed == len(rows) + served.sampled_out > 55 * daily
    assert served.labelled == positive[:closed].sum()
    examples, truth = prepare_round(rows, config).examples, positive[:closed].mean()
    assert np.average(examples.label, weights=examples.weight) == pytest.approx(truth, rel=0.03)

    learner = create_learner(config)
    plan = FirstFitPlan(number=1, spans=(), seed=0, trigger="", passes=6)
    learner.train(examples, plan)
    predicted = load_predictor(config, learner.snapshot()).predict(examples)
    assert np.average(predicted, weights=examples.weight) == pytest.approx(truth, rel=0.25)
