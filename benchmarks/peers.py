"""Compare `backtest` with River and Vowpal Wabbit on every config in a directory.

    python benchmarks/peers.py DATA_DIRECTORY [--seeds 5] [--cache DIRECTORY]

A peer predicts each row at its event time and learns it when its label arrives, with no gate and
no delay. Its settings are chosen on the very rows it is scored on; ours are the defaults.
"""

import argparse
import hashlib
import json
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import cached_property, partial
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import vowpalwabbit
from river import forest, linear_model, optim, preprocessing, tree

from cl_runtime.backtesting.replay_history import ReplayHistory
from cl_runtime.backtesting.run import backtest
from cl_runtime.backtesting.simulation import Simulation
from cl_runtime.config.load import load_config
from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError
from cl_runtime.features.examples import pack_examples
from cl_runtime.tasks import get_task

WARMUP = 0.2
TUNING_ROWS = 50_000
"""On a longer stream, settings are chosen on this many rows, and River grows no trees."""

TREES = {
    "tree": (tree.HoeffdingAdaptiveTreeRegressor, tree.HoeffdingAdaptiveTreeClassifier),
    "forest": (forest.ARFRegressor, forest.ARFClassifier),
}

Result = dict[str, float]


class LoadedHistory(ReplayHistory):
    """A history in memory, with the live values that a backtest serves."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__(config, WARMUP)
        with tempfile.TemporaryDirectory() as directory:
            Simulation(self, directory)
        self.rows = self.read(np.arange(len(self)), as_served=True)
        self.examples = pack_examples(self.rows, config)
        self.arrivals = np.lexsort([self.label_times, self.label_positions])


class Stream:
    """A history's first rows, as a peer sees them."""

    def __init__(self, history: LoadedHistory, live: bool, rows: int) -> None:
        examples, config = history.examples[:rows], history.config
        self.compute_metrics = get_task(config).compute_metrics
        self.task, self.label, self.cut = config.label.task, examples.label, int(WARMUP * rows)
        self.weight = np.where(np.isnan(self.label), 0, examples.weight * history.is_valid[:rows])
        numbers = examples.inputs["numbers"][:, : None if live else len(config.features.numeric)]
        self.numbers = np.nan_to_num(numbers).astype(float)
        self.categories = examples.inputs["categories"] % 10**9
        self._due, self._arrivals = history.label_positions, history.arrivals
        self.digest = hashlib.sha256(self.numbers.tobytes() + self.label.tobytes()).digest()

    def events(self) -> Iterator[tuple[bool, int]]:
        """(False, row) to predict a row, and (True, row) to learn it."""
        rows, predicted = len(self.label), self.cut
        for row in self._arrivals[self._arrivals < rows].tolist():
            while predicted < min(self._due[row], rows):
                yield False, predicted
                predicted += 1
            if self.weight[row]:
                yield True, row

    @cached_property
    def asked(self) -> np.ndarray:
        return np.array([not learn for learn, _ in self.events()])

    def judge(self, predicted: Any) -> Result:
        scored = np.flatnonzero(self.weight[self.cut :])
        label, weight = self.label[self.cut :][scored], self.weight[self.cut :][scored]
        return self.compute_metrics(np.asarray(predicted, float)[scored], label, weight)


def river_model(stream: Stream, setting: str, seed: int) -> Any:
    binary = stream.task == "binary"
    if setting in TREES:
        nominal = [f"c{i}" for i in range(stream.categories.shape[1])]
        return TREES[setting][binary](nominal_attributes=nominal, seed=seed)
    name, rate = setting.split()
    optimizer = getattr(optim, name)(float(rate))
    if binary:
        return linear_model.LogisticRegression(optimizer)
    return preprocessing.TargetStandardScaler(linear_model.LinearRegression(optimizer))


def river(stream: Stream, setting: str, seed: int) -> Result:
    """Numbers are scaled. Linear models get one-hot categories; trees get nominal ones."""
    model, scaler = river_model(stream, setting, seed), preprocessing.StandardScaler()
    linear, binary, predicted = setting not in TREES, stream.task == "binary", []
    for learn, row in stream.events():
        x: dict[Any, Any] = {f"n{i}": v for i, v in enumerate(stream.numbers[row].tolist())}
        categories = stream.categories[row].tolist()
        if learn:
            scaler.learn_one(x)
        x = scaler.transform_one(x)
        if linear:
            x |= dict.fromkeys(map(str, categories), 1.0)
        else:  # River's trees want even nominal values as numbers
            x |= {f"c{i}": value / 10**9 for i, value in enumerate(categories)}
        if learn:
            model.learn_one(x, (bool if binary else float)(stream.label[row]))
        elif binary:
            chance = model.predict_proba_one(x).get(True, 0)
            predicted.append(min(max(chance, 0.001), 0.999))
        else:
            predicted.append(model.predict_one(x))
    return stream.judge(predicted)


def write_vowpal(stream: Stream, path: Path) -> None:
    """Standardised by the warm-up. A line with no label is only predicted."""
    warm = stream.numbers[: stream.cut]
    numbers = (stream.numbers - warm.mean(0)) / np.where(warm.std(0) > 1e-6, warm.std(0), 1)
    line = "|n " + "".join(f"n{i}:%.5g " for i in range(numbers.shape[1]))
    line += "|c " + "c%d " * stream.categories.shape[1] + "\n"
    label = 2 * stream.label - 1 if stream.task == "binary" else stream.label
    with path.open("w") as file:
        for learn, row in stream.events():
            head = f"{label[row]:g} {stream.weight[row]:g} " if learn else ""
            file.write(head + line % (*numbers[row].tolist(), *stream.categories[row].tolist()))


def vowpal_settings(task: str) -> list[str]:
    binary = task == "binary"
    losses = ["logistic --link logistic"] if binary else ["squared", "quantile"]
    rates = [0.1, 0.3, 1, 3, 10] if binary else [3, 10, 30, 100, 300]
    constant = [0.001, 0.003, 0.01, 0.03] if binary else [0.01, 0.1, 1]
    steps = [*(f"-l {r}" for r in rates), *(f"--sgd --power_t 0 -l {r}" for r in constant)]
    crosses = ["", " -q cc", " -q cc -q cn"]
    return [f"--loss_function {f} {s}{q}" for f, s, q in product(losses, steps, crosses)]


def vowpal(stream: Stream, data: Path, setting: str, seed: int) -> Result:
    if not data.exists():
        write_vowpal(stream, data)
    out = data.with_suffix(".out")
    options = ["-d", str(data), "-p", str(out), "-b", "22", "--quiet", *setting.split()]
    vowpalwabbit.Workspace(arg_list=options).finish()
    return stream.judge(np.loadtxt(out, usecols=0)[stream.asked])


def measured(
    cache: Path, stream: Stream, run: Callable[[str, int], Result], setting: str, seed: int = 0
) -> Result:
    path = cache / hashlib.sha256(stream.digest + f"{setting} {seed}".encode()).hexdigest()
    if not path.exists():
        started = time.process_time()
        path.write_text(json.dumps(run(setting, seed) | {"cpu": time.process_time() - started}))
    return dict(json.loads(path.read_text()))


def loss(result: Result) -> float:
    return float(np.nan_to_num(result.get("log_loss", result.get("mae")), nan=np.inf))


def peers(
    history: LoadedHistory, live: bool, seeds: int, cache: Path
) -> Iterator[tuple[str, str, list]]:
    rows = len(history.rows)
    whole, start = (Stream(history, live, n) for n in (rows, min(rows, TUNING_ROWS)))
    with tempfile.TemporaryDirectory() as directory:
        trial, run = (
            partial(measured, cache, s, partial(vowpal, s, Path(directory) / f"{len(s.label)}.vw"))
            for s in (start, whole)
        )
        finalists = sorted(vowpal_settings(whole.task), key=lambda s: loss(trial(s)))[:3]
        best = min(finalists, key=lambda setting: loss(run(setting)))
        yield "Vowpal Wabbit", best, [run(best)]

    settings = [f"SGD {rate}" for rate in (0.001, 0.003, 0.01, 0.03, 0.1, 0.3)]
    settings += ["AdaGrad 0.1", "AdaGrad 1", "Adam 0.003", "Adam 0.03"]
    settings += list(TREES) if rows <= TUNING_ROWS else []
    best = min(settings, key=lambda s: loss(measured(cache, start, partial(river, start), s)))
    tries = range(seeds if best in TREES else 1)  # linear models draw no random numbers
    yield "River", best, [measured(cache, whole, partial(river, whole), best, s) for s in tries]


def ours(history: LoadedHistory, seed: int) -> Result:
    config, started = history.config, time.process_time()
    training = config.training.model_copy(update={"seed": seed})
    summary = backtest(config.model_copy(update={"training": training}), WARMUP).summary
    return summary.metrics | {"cpu": time.process_time() - started}


def previous_label(history: LoadedHistory) -> Result:
    stream, predicted, last = Stream(history, False, len(history.rows)), [], 0.0
    for learn, row in stream.events():
        if learn:
            last = stream.label[row]
        else:
            predicted.append(last)
    return {name: v for name, v in stream.judge(predicted).items() if name in ("accuracy", "mae")}


def show(name: str, setting: str, results: list[Result]) -> None:
    means = [f"{key} {np.mean([r[key] for r in results]):#.4g}" for key in results[0]]
    if len(results) > 1:
        means.append(f"loss from {min(map(loss, results)):#.4g} to {max(map(loss, results)):#.4g}")
    print(f"  {name:<28} {', '.join(means)}  [{setting}]", flush=True)


def compare(path: Path, seeds: int, cache: Path) -> None:
    try:
        config = load_config(path)
    except ConfigError:
        return print(f"{path.name}: skipped, not a model's config")
    if config.label.task == "multiclass" or not config.data.history:
        return print(f"{path.name}: skipped, not a binary or regression history")
    print(config.name)
    history = LoadedHistory(config)
    show("cl-runtime", "defaults", [ours(history, seed) for seed in range(seeds)])
    show("The previous label", "", [previous_label(history)])
    for live in (False, True) if config.features.live else (False,):
        for name, setting, results in peers(history, live, seeds, cache):
            show(name + " + live features" * live, setting, results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="a directory of configs, or one config")
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--cache", type=Path, help="keep the peers' results in this directory")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        cache = options.cache or Path(scratch)
        cache.mkdir(parents=True, exist_ok=True)
        for path in sorted(options.data.glob("*.yaml")) or [options.data]:
            compare(path, options.seeds, cache)


if __name__ == "__main__":
    main()
