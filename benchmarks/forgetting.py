"""What replay saves on a stream whose regimes recur: python benchmarks/forgetting.py [--seeds N]

Four regimes take turns, twice over. Each has its own region of the inputs and its own rule, and
nothing names the regime. After each turn, the learner is scored on fresh rows of every regime.

- Forgetting: how far accuracy on each other regime has fallen since that regime's last turn.
- New data: accuracy on the stream itself, each round scored before it is trained; and on fresh
  rows of the current regime at the end of its turn.

Rounds are as large as `run` makes them. Distillation is from the last turn's version.
"""

import argparse

import numpy as np
import pyarrow as pa
from scipy import stats

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.clean import clean_table
from cl_runtime.data.spans import Span
from cl_runtime.features.examples import Examples, pack_examples
from cl_runtime.learning.compute.context import limit_to_one_thread
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.learning.interfaces import Learner
from cl_runtime.policies.planning.backlog_trigger import get_min_rows
from cl_runtime.policies.planning.round_planning import plan_stream

REGIMES, CYCLES, TURN, WIDTH = 4, 2, 12_288, 8
SETTINGS = {
    "no replay": {"replay": 0},
    "default replay": {},
    "distillation alone": {"replay": 0, "distill": 1},
}


class Stream:
    def __init__(self, seed: int, config: ModelConfig, straight: bool) -> None:
        self._random, self._config = np.random.default_rng(seed), config
        self._straight = straight
        self._centres = 1.5 * self._random.normal(size=(REGIMES, WIDTH))
        self._rules = self._random.normal(size=(REGIMES, WIDTH, 2))

    def draw(self, regime: int, rows: int) -> Examples:
        offsets = self._random.normal(size=(rows, WIDTH))
        first, second = (offsets @ self._rules[regime]).T
        label = first * (2 if self._straight else second) + self._random.logistic(size=rows) > 0
        numbers = dict(
            zip(self._config.features.numeric, (self._centres[regime] + offsets).T, strict=True)
        )
        return pack_examples(
            clean_table(pa.table(numbers | {"y": label}), self._config), self._config
        )


def accuracy(learner: Learner, examples: Examples) -> float:
    return float(np.mean((learner.predict(examples) > 0.5) == examples.label))


def measure(seed: int, training: dict, straight: bool) -> tuple[float, float, float]:
    """Forgetting, accuracy on the stream, and accuracy at the end of a turn."""
    config = ModelConfig(
        name="forgetting",
        data={"stream": "unused"},
        label={"column": "y"},
        features={"numeric": [f"x{i}" for i in range(WIDTH)]},
        training=training | {"seed": seed},
    )
    stream, learner, teacher = Stream(seed, config, straight), create_learner(config), None
    tests = [stream.draw(regime, 4096) for regime in range(REGIMES)]
    learnt, forgotten, ahead, settled, age = {}, [], [], [], 0
    for turn in range(REGIMES * CYCLES):
        regime = turn % REGIMES
        while left := (turn + 1) * TURN - age:
            examples = stream.draw(regime, rows := min(get_min_rows(config, age), left))
            ahead += [accuracy(learner, examples)] * rows if age else []
            span, age = Span(partition="stream", start=0, stop=rows), age + rows
            learner.train(examples, plan_stream(config, age, [span], "benchmark"), teacher)
        teacher = load_predictor(config, learner.snapshot())
        learnt[regime] = accuracy(learner, tests[regime])
        settled.append(learnt[regime])
        forgotten += [was - accuracy(learner, tests[r]) for r, was in learnt.items() if r != regime]
    return np.mean(forgotten), np.mean(ahead), np.mean(settled)


def interval(values: np.ndarray) -> str:
    """The mean in points of accuracy, with a 95% interval over seeds."""
    half = stats.t.ppf(0.975, len(values) - 1) * stats.sem(values)
    return f"{100 * values.mean():.1f} ± {100 * half:.1f}"


@limit_to_one_thread()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8)
    parser.add_argument("--straight", action="store_true", help="linear rules, not products")
    given = parser.parse_args()

    found = {
        name: np.array([measure(s, keys, given.straight) for s in range(given.seeds)])
        for name, keys in SETTINGS.items()
    }
    found["replay - no replay"] = found["default replay"] - found["no replay"]
    print(f"{'':20}{'forgetting':>14}{'on the stream':>16}{'end of a turn':>16}")
    for name, figures in found.items():
        print(f"{name:18}" + "".join(f"{interval(column):>16}" for column in figures.T))


if __name__ == "__main__":
    main()
