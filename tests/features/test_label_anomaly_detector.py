from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.data.clean import clean_table
from cl_runtime.features.monitoring.label_anomaly_detector import LabelAnomalyDetector
from tests.support.gate_simulation import create_gate_config

TASKS = ("binary", "multiclass", "regression")
FEATURES = {"numeric": ["a", "b"], "categorical": ["shop"]}


def generate_rows(task, row_count, seed, rotation=0, offset=-1.0, corruption=None):
    rng = np.random.default_rng(seed)
    a = rng.standard_normal(row_count)
    b = rng.standard_normal(row_count)
    shop = rng.integers(5, size=row_count)
    angle = np.radians(rotation)
    z = 2 * (a * np.cos(angle) + b * np.sin(angle)) + shop / 4 + rng.logistic(size=row_count)
    y = {"binary": z + offset > 0, "multiclass": np.digitize(z, [-1, 2]), "regression": z}[task]
    y = y.astype(float)
    if corruption:
        y = (2 if task == "multiclass" else 1) - y if corruption == "inverted" else 0 * y
    table = pa.table({"a": a, "b": b, "shop": shop, "y": y})
    return clean_table(table, create_gate_config(task, features=FEATURES))


def create_warm_detector(task, row_count=4000, **options):
    detector = LabelAnomalyDetector(create_gate_config(task, features=FEATURES))
    assert not detector.check_rows(generate_rows(task, row_count, 0, **options)).any()
    return detector


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("corruption", ["inverted", "constant"])
def test_corrupted_labels_are_quarantined_until_they_recover(task, corruption):
    detector = create_warm_detector(task)
    quarantined = detector.check_rows(generate_rows(task, 2000, 1, corruption=corruption))
    assert quarantined[768 if task == "multiclass" else 512 :].all()
    assert detector.quarantine_reason.endswith(
        ("inverted", "swapped") if corruption == "inverted" else "same"
    )
    (suspects,) = detector.suspect_ranges
    assert 3700 < suspects.start <= 4000 and suspects.stop == 4000 + quarantined.argmax()
    assert not detector.check_rows(generate_rows(task, 2000, 2))[320:].any()
    assert (detector.quarantine_reason, detector.suspect_ranges) == (None, [])


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("rotation", [60, 90, 120])
def test_decision_boundary_rotation_does_not_quarantine_labels(task, rotation):
    assert (
        not create_warm_detector(task)
        .check_rows(generate_rows(task, 4000, 1, rotation=rotation))
        .any()
    )


def test_base_rate_shift_does_not_quarantine_labels():
    assert (
        not create_warm_detector("binary", offset=-2.5)
        .check_rows(generate_rows("binary", 2000, 1, offset=2.5))
        .any()
    )


def test_rare_positives_are_quarantined_only_when_corrupted():
    detector = create_warm_detector("binary", 100_000, offset=-8.8)
    assert detector.check_rows(
        generate_rows("binary", 1000, 1, offset=-8.8, corruption="inverted")
    )[320:].all()
    assert not detector.check_rows(generate_rows("binary", 5000, 2, offset=-8.8))[320:].any()
    quarantined = detector.check_rows(generate_rows("binary", 40_000, 3, corruption="constant"))
    assert quarantined[-1]
    assert not quarantined[:5000].any()


@pytest.mark.parametrize("corruption", ["inverted", "constant"])
def test_accept_labels_resets_the_baseline(corruption):
    detector = create_warm_detector("binary")
    detector.check_rows(generate_rows("binary", 1000, 1, corruption=corruption))
    assert detector.quarantine_reason
    detector.accept_labels()
    assert not detector.check_rows(generate_rows("binary", 4000, 2, corruption=corruption)).any()


def test_detector_can_be_disabled():
    detector = LabelAnomalyDetector(create_gate_config(features=FEATURES, guards={"labels": False}))
    rows = pa.concat_tables(
        [generate_rows("binary", 2000, 0), generate_rows("binary", 999, 1, corruption="inverted")]
    )
    assert not detector.check_rows(rows).any()


def test_missing_labels_and_extreme_values_are_not_quarantined():
    detector = create_warm_detector("binary")
    raw = pa.table({"a": [1e30, None, 1.0] * 64, "b": [0] * 192, "y": [1, 0, None] * 64})
    assert not detector.check_rows(clean_table(raw, create_gate_config(features=FEATURES))).any()
    assert detector.label_count == 4000 + 128
    assert detector.check_rows(generate_rows("binary", 600, 1, corruption="inverted"))[-1]


@settings(derandomize=True, deadline=None, max_examples=12)
@given(st.sampled_from(TASKS), st.lists(st.integers(0, 3000), max_size=8))
def test_verdicts_are_independent_of_batching_and_restarts(task, split_points):
    config = create_gate_config(task, features=FEATURES)
    rows = pa.concat_tables(
        generate_rows(task, 1000, i, corruption=corruption)
        for i, corruption in enumerate([0, "inverted", 0])
    )
    unbatched, parts, snapshot = LabelAnomalyDetector(config), [], None
    edges = [0, *sorted(split_points), len(rows)]
    for start, stop in pairwise(edges):
        detector = LabelAnomalyDetector(config, snapshot)
        parts.append(detector.check_rows(rows.slice(start, stop - start)))
        snapshot = detector.create_snapshot()
    quarantined = unbatched.check_rows(rows)
    assert quarantined.any()
    assert np.array_equal(np.concatenate(parts), quarantined)
    assert snapshot == unbatched.create_snapshot()
