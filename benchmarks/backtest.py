"""Time `backtest` against River's loop: python -m benchmarks.backtest

Both replay the year's flights. River runs a logistic regression twice: keeping the live features
event by event, and handed them ready-made.
"""

import tempfile
import time
from collections import defaultdict
from math import asinh, log, log1p, sqrt
from pathlib import Path

import numpy as np
import yaml

from benchmarks.peers import WARMUP, LoadedHistory, Stream, river
from cl_runtime.backtesting.run import backtest
from cl_runtime.config.load import load_config
from cl_runtime.data import rows as columns
from cl_runtime.demo.flights import CONFIG_YAML, load_flights
from cl_runtime.features.live.live_values import PRIOR_ROWS
from cl_runtime.features.live.online_regression import (
    OnlineRegression,
    RegressionState,
    create_zero_fit,
    predict_from_fits,
)
from cl_runtime.learning.compute.context import limit_to_one_thread


class Sums:
    """A weight and two amounts, decayed at several half-lives."""

    def __init__(self, lives):
        self.lives, self.time, self.sums = lives, 0.0, [(0.0, 0.0, 0.0)] * len(lives)

    def at(self, now):
        if now > self.time:
            kept, self.time = [2 ** ((self.time - now) / life) for life in self.lives], now
            pairs = zip(kept, self.sums, strict=True)
            self.sums = [(k * n, k * a, k * b) for k, (n, a, b) in pairs]
        return self.sums

    def add(self, now, x=0.0, y=0.0):
        self.sums = [(n + 1, a + x, b + y) for n, a, b in self.at(now)]


class Forecast:
    """The product's own regression: it learns from blocks of labels, and is asked row by row."""

    def __init__(self, config, width):
        self.regression = OnlineRegression(config, np.ones(width), len(config.features.numeric))
        self.state, self.fit, self.block = RegressionState.empty(width), create_zero_fit(width), []

    def at(self, inputs):
        return predict_from_fits(self.fit[None], np.array([inputs]))[0]

    def add(self, facts):
        self.block.append(facts)
        if len(self.block) >= self.state.block_size:
            self.state, self.fit = self.regression.fit_block(
                self.state, np.array(self.block), self.fit
            )
            self.block = []


def live_by_event(history: LoadedHistory) -> np.ndarray:
    """The product's live values, less its guards against outliers. Half-lives must ascend."""
    config, live = history.config, history.config.features.live
    labels, events = (defaultdict(lambda: Sums(live.half_life_values)) for _ in range(2))
    means = [Sums(live.interpolate_half_lives().half_life_values) for _ in config.features.numeric]
    keys = [history.rows[columns.get_category_name(name)].to_pylist() for name in live.by]
    keys = [[None, *enumerate(row)] for row in zip(*keys, strict=True)]
    numbers = history.examples.inputs["numbers"][:, : len(means)].tolist()
    known, label = history.label_times.tolist(), history.examples.label.tolist()
    times, values, offsets = history.times.tolist(), [], []
    forecast = Forecast(config, history.examples.inputs["numbers"].shape[1] - 1)
    due = [row for row in np.argsort(known)[::-1].tolist() if label[row] == label[row]]
    for row, now in enumerate(times):
        while due and known[due[-1]] < now:
            past = due.pop()
            for key in keys[past]:
                labels[key].add(known[past], label[past], log1p(known[past] - times[past]))
            forecast.add([1, offsets[past], *values[past][:-1], label[past]])
        count, positives, _ = labels[None].at(now)[-1]
        prior, x, rates = PRIOR_ROWS * (positives + 0.5) / (count + 1), [*numbers[row]], []
        for key in keys[row]:
            sums = labels[key].at(now)
            usual = sums[-1][2] / (sums[-1][0] or 1)
            rates += [log((a + prior) / (n - a + PRIOR_ROWS - prior)) for n, a, _ in sums]
            x += [(b - n * usual) / (n + PRIOR_ROWS) for n, _, b in sums[:-1]]
            x += [log1p(n) for n, _, _ in events[key].at(now)]
            events[key].add(now)
        for mean, number in zip(means, numbers[row], strict=True):
            for n, a, b in mean.at(now):
                offset, variance = (number - a / n, b / n - (a / n) ** 2) if n else (0, 0)
                x.append(asinh(offset / sqrt(abs(variance) + offset**2 / (n + 1) + 1e-12)))
            mean.add(now, number, number**2)
        offsets.append(sum(rates) / len(rates))
        values.append([*x, *rates, offsets[-1] + forecast.at(x + rates)])
    return np.array(values)


def compare(directory: Path) -> None:
    load_flights().to_parquet(directory / "history.parquet", index=False)
    (directory / "flights.yaml").write_text(
        yaml.safe_dump(yaml.safe_load(CONFIG_YAML) | {"training": {}})
    )
    config = load_config(directory / "flights.yaml")
    history = LoadedHistory(config)
    stream = Stream(history, True, len(history.rows))

    def by_event():
        stream.numbers = live_by_event(history)
        return river(stream, "SGD 0.001", 0)

    sides = {
        "backtest": lambda: backtest(config, WARMUP).summary.metrics,
        "River, handed the live values": lambda: river(stream, "SGD 0.001", 0),
        "River, keeping them": by_event,
    }
    for name, run in sides.items():
        began = time.perf_counter()
        loss = run()["log_loss"]
        micros = (time.perf_counter() - began) / len(history.rows) * 1e6
        print(f"{name:32}{micros:6.1f} µs a row, log loss {loss:.4f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch, limit_to_one_thread():
        compare(Path(scratch))
