import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import expit

from cl_runtime.features.live.live_features import LiveFeatures, attach_history
from tests.support.live import (
    TIMES,
    attach_in_batches,
    draw_live_columns,
    make_live_config,
    make_live_table,
    to_live_matrix,
)

fast_settings = settings(derandomize=True, deadline=None, max_examples=12)
tasks, seeds = st.sampled_from(["binary", "regression"]), st.integers(0, 1000)


def generate_stream(row_count, task="regression", slope=3, seed=0):
    """A label that depends on `x` and arrives five rows later, and its expected logit or value."""
    sample, random = draw_live_columns(seed, row_count), np.random.default_rng(seed)
    sample |= {
        "t": np.arange(float(row_count)),
        "lt": np.arange(row_count) + 5.0,
        "x": random.normal(size=row_count),
    }
    truth = slope * sample["x"] + 100 * (task == "regression")
    noisy = truth + random.logistic(size=row_count)
    return sample | {"y": noisy if task == "regression" else (noisy > 0) * 1.0}, truth


def compute_forecasts(config, sample, batch_size=1000):
    return attach_in_batches(LiveFeatures(config), make_live_table(config, sample), batch_size)[
        :, -1
    ]


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_forecast_adapts_to_a_reversed_slope(task):
    sample, truth = generate_stream(4000, task, np.repeat([3, -3], 2000))
    actual = compute_forecasts(make_live_config(task), sample)
    error = np.abs(expit(actual) - expit(truth)) if task == "binary" else np.abs(actual - truth) / 8
    assert max(error[500:2000].mean(), error[2500:].mean()) < 0.08
    assert error[2000:2010].mean() > 0.3


@fast_settings
@given(seeds, tasks, st.sampled_from([1, 7, 100]), st.sampled_from([TIMES, {}]))
def test_values_are_independent_of_batching_and_restarts(seed, task, batch_size, data):
    config, sample = make_live_config(task, data, (2, 50)), draw_live_columns(seed, 200, task)
    rows, live, parts = make_live_table(config, sample), LiveFeatures(config), []
    for start in range(0, 200, batch_size):
        live = LiveFeatures(config, live.create_snapshot()) if start % 50 == 0 else live
        parts.append(to_live_matrix(live.attach_values(rows.slice(start, batch_size))[0]))
    np.testing.assert_allclose(
        np.vstack(parts), attach_in_batches(LiveFeatures(config), rows, 200), atol=1e-3
    )


@pytest.mark.parametrize("task", ["binary", "regression"])
def test_label_order_and_served_traffic_give_the_values_of_history(task):
    sample, _ = generate_stream(300, task)
    sample["lt"] = sample["t"] + np.random.default_rng(0).uniform(0, 40, 300)
    config, order = make_live_config(task, TIMES | {"stream": "s"}), np.argsort(sample["lt"])
    streamed = attach_in_batches(
        LiveFeatures(config), make_live_table(config, sample).take(order), 30
    )
    history = attach_in_batches(LiveFeatures(config), make_live_table(config, sample), 300)
    np.testing.assert_allclose(streamed, history[order], atol=1e-3)

    config = make_live_config(task)
    rows = attach_history(LiveFeatures(config), make_live_table(config, sample))
    writer, replica, served = LiveFeatures(config), LiveFeatures(config), []
    for i in range(300):
        replica.apply_delta(writer.update(labels=rows.filter(np.ceil(sample["lt"]) == i)))
        served.append(replica.compute_values(rows.slice(i, 1))[0])
        replica.apply_delta(writer.update(events=rows.slice(i, 1)))
    np.testing.assert_allclose(served, to_live_matrix(rows), atol=1e-3)


@pytest.mark.parametrize("index", [0, 700])
@pytest.mark.parametrize("column", ["t", "lt", "y", "w", "x"])
@pytest.mark.parametrize("value", [np.nan, 1e300, 4e9])
def test_forecast_recovers_from_an_extreme_value(column, value, index):
    sample, truth = generate_stream(2500)
    sample[column][index] = value
    actual = compute_forecasts(make_live_config("regression"), sample)
    assert np.isfinite(actual).all()
    assert np.abs(actual - truth)[-500:].mean() < 0.7


def test_forecast_recovers_from_future_timestamps():
    sample, truth = generate_stream(5000, slope=np.repeat([3, -3], [1000, 4000]))
    sample["t"][500:900] += 1e9
    sample["lt"][500:900] += 1e9
    assert (
        np.abs(compute_forecasts(make_live_config("regression"), sample, 100) - truth)[-500:].mean()
        < 0.6
    )


def test_forecast_learns_from_initially_constant_columns():
    sample, truth = generate_stream(3000)
    sample["x"][:1000], sample["y"][:1000] = 0, 100
    actual = compute_forecasts(make_live_config("regression"), sample)
    np.testing.assert_allclose(actual[10:1000], 100, atol=1e-3)
    assert np.abs(actual - truth)[-500:].mean() < 0.5


def test_old_fits_are_downsampled_without_leakage():
    sample, _ = generate_stream(60_000, slope=np.repeat([3, -3], 30_000))
    config = make_live_config("regression")
    live = LiveFeatures(config)
    rows = attach_history(live, make_live_table(config, sample))
    recomputed = live.compute_values(rows)[:, -1] - 100
    assert np.corrcoef(recomputed[29_500:30_000], sample["x"][29_500:30_000])[0, 1] > 0.95
    assert len(live._components["forecaster"].to_arrays()["fits"]) < 200


def test_scaled_mean_tracks_a_level_shift():
    config = make_live_config("regression", half_lives=("3s", "1h"))
    (sample, _) = generate_stream(900)
    key_means = np.select([sample["k"] == "a", sample["k"] == "b"], [10, 100], 1000)
    sample["y"] = key_means * np.where(sample["t"] < 850, 1.0, 2)
    live = LiveFeatures(config)
    scaled = attach_in_batches(live, make_live_table(config, sample), 100)[
        :, live.names.index("scaled/k@3s")
    ]
    np.testing.assert_allclose(scaled[880:], sample["y"][880:], rtol=0.1)


@pytest.mark.parametrize("batch_size", [7, 1000])
def test_forecast_is_robust_to_one_outlier_label(batch_size):
    sample, truth = generate_stream(1500)
    sample["y"][1000] = 1e9
    assert (
        np.abs(compute_forecasts(make_live_config("regression"), sample, batch_size) - truth)[
            1000:
        ].max()
        < 25
    )


def test_recurring_large_label_is_not_clipped():
    config, (sample, _) = make_live_config("regression", half_lives=["1d"]), generate_stream(3000)
    sample["y"][50::100], sample["w"] = 5000, np.ones(3000)
    live = LiveFeatures(config)
    means = attach_in_batches(live, make_live_table(config, sample), 500)[
        :, live.names.index("mean@1d")
    ]
    assert means[-1] == pytest.approx(sample["y"].mean(), rel=0.05)
