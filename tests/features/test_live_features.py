import math

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from cl_runtime.data import rows as columns
from cl_runtime.errors import ConfigError
from cl_runtime.features.live import aggregation_inputs, decayed_aggregator, live_values
from cl_runtime.features.live.live_features import LiveFeatures, attach_history
from tests.support.live import (
    TIMES,
    attach_in_batches,
    draw_live_columns,
    make_live_config,
    make_live_table,
    to_live_matrix,
)

fast_settings = settings(derandomize=True, deadline=None, max_examples=30)


def compute_reference(config, sample):
    """Each row's values, from a loop over all entries that were visible before it."""
    row_count, live, task = len(sample["y"]), config.features.live, config.label.task
    times = sample["t"] if config.data.event_time else np.zeros(row_count)
    has_label_time = ~np.isnan(sample["lt"]) & bool(config.data.label_time)
    event_timestamps = [(times[i], i) for i in range(row_count)]
    label_timestamps = [
        (sample["lt"][i], row_count + i) if has_label_time[i] else event_timestamps[i]
        for i in range(row_count)
    ]
    labelled = sorted(np.flatnonzero(~np.isnan(sample["y"])), key=label_timestamps.__getitem__)
    classes = [*dict.fromkeys(sample["y"][labelled]), -1, -1, -1][:3]
    y = sample["y"][:, None] == classes if task == "multiclass" else sample["y"][:, None]
    x, ones = np.nan_to_num(sample["x"]), np.ones(row_count)

    def compute_sums(rows, timestamps, increments, live=live):
        out = np.zeros((row_count, 2, len(live.half_lives), increments.shape[1]))
        for i in range(row_count):
            seen = [
                j
                for j in sorted(rows, key=timestamps.__getitem__)
                if timestamps[j] < event_timestamps[i]
            ]
            for age, j in enumerate(reversed(seen)):
                ages = np.where(live.duration_mask, times[i] - timestamps[j][0], age)
                added = np.outer(
                    0.5 ** (ages / live.half_life_values), sample["w"][j] * increments[j]
                )
                out[i] += [added, added * (sample["k"][i] == sample["k"][j])]
        return out

    visible_timestamps = label_timestamps if config.data.stream else event_timestamps
    delays = np.log1p([label_timestamps[i][0] - times[i] for i in range(row_count)])
    labels = compute_sums(labelled, label_timestamps, np.column_stack([ones, y, delays]))
    events = compute_sums(range(row_count), visible_timestamps, np.column_stack([ones, x]))
    means = compute_sums(
        range(row_count),
        visible_timestamps,
        np.column_stack([~np.isnan(sample["x"]), x, x**2]),
        live.interpolate_half_lives(),
    )
    longest = int(np.argmax(live.half_life_values))
    rows = []
    for i in range(row_count):
        overall_weight, *overall_totals, _ = labels[i, 0, longest]
        row, slowness = [], []
        for key, life in np.ndindex(2, len(live.half_lives)):
            weight, *totals, delay = labels[i, key, life]
            for total, overall_total in zip(totals, overall_totals, strict=True):
                row.append(estimate_label(task, weight, total, overall_weight, overall_total))
            row += map(math.log1p, events[i, key, life])
            if life != longest and config.data.label_time and task != "multiclass":
                long_weight, *_, long_delay = labels[i, key, longest]
                excess = delay - weight * long_delay / long_weight if long_weight else 0
                slowness.append(np.clip(excess / (weight + 2), -1, 1))
        deviations = [
            compute_deviation(sample["x"][i], m, means[i, 0, longest]) for m in means[i, 0]
        ]
        rows.append(row + slowness + deviations)
    return np.array(rows)


def estimate_label(task, weight, total, overall_weight, overall_total):
    """A decayed mean, shrunk toward the mean of all keys at the longest half-life."""
    if task == "regression":
        prior = overall_total / overall_weight if overall_weight else 0
        return (total + 0.01 * prior) / (weight + 0.01)
    prior = (overall_total + (0.5 if task == "binary" else 0)) / (overall_weight + 1)
    rate = (total + 2 * prior) / (weight + 2)
    return math.log(rate / (1 - rate)) if task == "binary" else rate


def compute_deviation(value, sums, longest_sums):
    """The arcsinh of a z-score. Each of the sums is a weight, a sum and a sum of squares."""
    if math.isnan(value) or not sums[0]:
        return 0
    variance, longest_variance = (s[2] / s[0] - (s[1] / s[0]) ** 2 for s in (sums, longest_sums))
    offset = value - sums[1] / sums[0]
    variance += (0.1 * longest_variance + offset**2) / (sums[0] + 1)
    return math.asinh(offset / math.sqrt(variance))


def select_aggregates(config, values):
    """The `values` without the `scaled` and `forecast` columns."""
    names = live_values.list_value_names(config)
    return np.array(values)[:, [not name.startswith(("scaled", "forecast")) for name in names]]


def assert_matches_reference(config, sample, batch_size):
    """The reference does not clip spikes, which a sample has if its first two `x` are close."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(aggregation_inputs, "MAX_SPIKE_RATIO", 1e12)
        rows = make_live_table(config, sample)
        actual = select_aggregates(
            config, attach_in_batches(LiveFeatures(config), rows, batch_size)
        )
    np.testing.assert_allclose(actual, compute_reference(config, sample), atol=1e-5)


@pytest.fixture(autouse=True, scope="module")
def small_reorder_buffer():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decayed_aggregator, "REORDER_BUFFER_ROWS", 8)
        yield


tasks = st.sampled_from(["binary", "regression", "multiclass"])
seeds, sizes = st.integers(0, 1000), st.sampled_from([1, 3, 17, 1000])


@fast_settings
@given(seeds, tasks, sizes, st.sampled_from([TIMES, {"event_time": "t"}, {}]))
def test_rows_in_event_order_match_the_reference(seed, task, batch_size, data):
    config = make_live_config(task, data, ("20s", 7) if data else (1, 7))
    sample = draw_live_columns(seed, 70, task)
    assert_matches_reference(config, sample, batch_size)


@fast_settings
@given(seeds, tasks, sizes)
def test_rows_in_label_order_match_the_reference(seed, task, batch_size):
    config = make_live_config(task, {**TIMES, "stream": "s"})
    sample = draw_live_columns(seed, 70, task)
    order = np.lexsort([~np.isnan(sample["lt"]), np.fmax(sample["lt"], sample["t"])])
    sample = {name: values[order] for name, values in sample.items()}
    assert_matches_reference(config, sample, batch_size)


@fast_settings
@given(seeds, tasks, sizes, st.integers(0, 69))
def test_later_labels_never_change_earlier_values(seed, task, batch_size, cutoff):
    config, sample = make_live_config(task), draw_live_columns(seed, 70, task)
    before = attach_in_batches(LiveFeatures(config), make_live_table(config, sample), batch_size)
    later = np.fmax(sample["lt"], sample["t"]) > cutoff
    sample["y"] = np.where(
        later, 1 - sample["y"] if task == "binary" else sample["y"] * 1e9 + 7, sample["y"]
    )
    after = attach_in_batches(LiveFeatures(config), make_live_table(config, sample), batch_size)
    np.testing.assert_array_equal(before[sample["t"] <= cutoff], after[sample["t"] <= cutoff])


def test_the_rate_is_the_logit_of_the_shrunk_decayed_rate():
    config = make_live_config(data={}, half_lives=[1])
    sample = {**draw_live_columns(0, 3), "y": np.array([0.0, 1, 1]), "w": np.ones(3)}
    live = LiveFeatures(config)
    actual = dict(
        zip(live.names, attach_in_batches(live, make_live_table(config, sample), 3)[2], strict=True)
    )
    rate = (1 + 2 * 0.6) / (1.5 + 2)
    assert actual["rate@1"] == pytest.approx(np.log(rate / (1 - rate)))
    assert actual["count@1"] == pytest.approx(np.log1p(1.5))


def test_served_values_equal_those_of_history():
    config, sample = make_live_config(), draw_live_columns(1, 60)
    sample["lt"] = np.fmax(sample["lt"], sample["t"])
    rows, live, served = make_live_table(config, sample), LiveFeatures(config), []
    waiting = np.ones(60, bool)
    for i in range(60):
        arrived = waiting & (sample["lt"] <= sample["t"][i]) & (np.arange(60) < i)
        waiting &= ~arrived
        live.update(labels=rows.filter(arrived))
        served.append(live.compute_values(rows.slice(i, 1))[0])
        live.update(events=rows.slice(i, 1))
    np.testing.assert_allclose(
        select_aggregates(config, served), compute_reference(config, sample), atol=1e-5
    )


def test_followers_and_snapshots_stay_equal_and_bounded():
    config, sample = make_live_config(max_keys=20), draw_live_columns(2, 2000)
    sample["k"] = np.arange(2000).astype(str)
    rows = make_live_table(config, sample)
    writer = LiveFeatures(config)
    follower = LiveFeatures(config)
    for start in range(0, 2000, 50):
        follower.apply_delta(writer.attach_values(rows.slice(start, 50))[1])
        if start == 1000:
            follower = LiveFeatures(config, follower.create_snapshot())
    assert follower.create_snapshot() == writer.create_snapshot()
    counts = writer.compute_values(make_live_table(config, {**sample, "t": np.full(2000, 2000.0)}))
    assert 20 <= np.count_nonzero(counts[:, writer.names.index("count/k@20s")]) < 150
    assert counts[-1, writer.names.index("count/k@20s")] > 0


def test_old_lookup_is_nearly_exact():
    config, sample = make_live_config(half_lives=["500s"]), draw_live_columns(3, 40_000)
    sample["t"] = np.arange(40_000.0)
    sample["lt"] = sample["t"] + 5
    live = LiveFeatures(config)
    rows = attach_history(live, make_live_table(config, sample))
    rate = live.names.index("rate/k@500s")
    error = np.abs(live.compute_values(rows) - to_live_matrix(rows))[1000:, rate]
    assert error[-4000:].max() < 1e-6
    assert 0 < error.max() < 0.2


def test_history_is_sorted_by_event_time():
    config, sample = make_live_config(), draw_live_columns(4, 50)
    sample["t"] = np.arange(50.0)
    sample["lt"] = sample["t"] + 5
    shuffled = make_live_table(config, sample).take(np.random.default_rng(0).permutation(50))
    actual = to_live_matrix(attach_history(LiveFeatures(config), shuffled))
    np.testing.assert_allclose(
        select_aggregates(config, actual), compute_reference(config, sample), atol=1e-5
    )


def test_negative_weight_retracts_a_label():
    config, sample = make_live_config(half_lives=["20s"]), draw_live_columns(5, 60)
    sample["lt"], sample["y"][3] = sample["t"] + 1, 1
    rows = make_live_table(config, sample)
    corrected = LiveFeatures(config)
    unlabelled = LiveFeatures(config)
    corrected.update(labels=rows)
    corrected.update(labels=make_live_table(config, {**sample, "w": -sample["w"]}).slice(3, 1))
    unlabelled.update(labels=rows.filter(np.arange(60) != 3))
    last = rows.slice(59)
    actual, expected = (
        select_aggregates(config, live.compute_values(last)) for live in (corrected, unlabelled)
    )
    np.testing.assert_allclose(actual, expected, atol=1e-6)


def test_rejected_rows_and_quarantined_labels_are_excluded():
    config, sample = make_live_config(), draw_live_columns(6, 60)
    rejected, quarantined = np.arange(60) % 7 == 0, np.arange(60) % 5 == 0
    rows = make_live_table(config, sample).append_column(columns.QUARANTINED, pa.array(quarantined))
    errors = pa.array(["x: bad" if bad else None for bad in rejected])
    rows = rows.set_column(rows.column_names.index(columns.ERROR), columns.ERROR, errors)
    sample["y"][quarantined] = np.nan
    expected = compute_reference(
        config, {name: values[~rejected] for name, values in sample.items()}
    )
    np.testing.assert_allclose(
        select_aggregates(config, attach_in_batches(LiveFeatures(config), rows, 9))[~rejected],
        expected,
        atol=1e-5,
    )


@pytest.mark.parametrize("column", ["t", "lt", "y", "w", "x"])
@pytest.mark.parametrize("value", [np.nan, np.inf, 1e300, -1e300, 4e9])
def test_values_recover_from_an_extreme_value(column, value):
    config, sample = make_live_config("regression"), draw_live_columns(7, 600, "regression")
    clean = attach_in_batches(LiveFeatures(config), make_live_table(config, sample), 100)
    sample[column][99] = value
    actual = attach_in_batches(LiveFeatures(config), make_live_table(config, sample), 100)
    assert np.isfinite(actual).all()
    np.testing.assert_allclose(actual[-50:, :-1], clean[-50:, :-1], atol=0.01)


def test_values_recover_from_future_timestamps():
    config, sample = make_live_config(), draw_live_columns(8, 900)
    clean = attach_in_batches(LiveFeatures(config), make_live_table(config, sample), 20)
    sample["t"][100:300] += 1e9
    sample["lt"][100:300] += 1e9
    actual = attach_in_batches(LiveFeatures(config), make_live_table(config, sample), 20)
    np.testing.assert_allclose(actual[-50:, :-1], clean[-50:, :-1], atol=0.01)


def test_invalid_settings_are_rejected():
    with pytest.raises(ValidationError, match="durations need"):
        make_live_config(data={})
    for half_lives, message in (
        ([], "at least 1 item"),
        ([0], "must be positive"),
        ([-1], "must be positive"),
        (["soon"], "'soon' is not a duration"),
        ([5, 5], "listed twice"),
    ):
        with pytest.raises(ValidationError, match=message):
            make_live_config(half_lives=half_lives)
    with pytest.raises(ConfigError, match="other features"):
        LiveFeatures(
            make_live_config(half_lives=[3]), LiveFeatures(make_live_config()).create_snapshot()
        )


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_rows_of_one_timestamp_get_the_same_values_batched_and_alone(task):
    config = make_live_config(task)
    live = LiveFeatures(config)
    live.attach_values(make_live_table(config, draw_live_columns(0, 200, task)))
    requests = make_live_table(config, draw_live_columns(1, 40, task) | {"t": np.full(40, 150.0)})
    alone = np.vstack([live.compute_values(requests.slice(i, 1)) for i in range(40)])
    np.testing.assert_allclose(live.compute_values(requests), alone, atol=1e-6)


def test_slowness_rises_for_the_key_whose_labels_begin_to_lag():
    config, sample = make_live_config(half_lives=("20s", "1h")), draw_live_columns(0, 900)
    sample["lt"] = sample["t"] + np.where((sample["k"] == "a") & (sample["t"] > 800), 30, 5)
    live = LiveFeatures(config)
    slowness = attach_in_batches(live, make_live_table(config, sample), 100)[
        -30:, live.names.index("slowness/k@20s")
    ]
    lagging = sample["k"][-30:] == "a"
    assert slowness[lagging].min() > 0.5 > 0.01 > np.abs(slowness[~lagging]).max()
