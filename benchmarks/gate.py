"""Prove the gate by simulation: python benchmarks/gate.py [--trials 2000]

Each trial drives the product's own contest, with default settings, and looks after every round.
False wins: the two versions err in opposite directions, by amounts that give the same expected
loss. Rows to win: the challenger is unbiased, and the champion's bias costs the stated share.
"""

import argparse
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cache

import numpy as np

from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.promotion import transitions
from cl_runtime.policies.promotion.records import PromotionState
from cl_runtime.policies.promotion.scores import Scores
from cl_runtime.tasks import get_task

CHAMPION, CHALLENGER = 1, 2
ROUNDS = 24
CLASSES = ("a", "b", "c", "d", "e")


@dataclass(frozen=True)
class Case:
    name: str
    task: str = "binary"
    offset: float = -1
    """The base log odds."""
    bias: float = 0.6
    """The champion's, when the challenger is no better."""
    heavy_tails: bool = False
    spell: int = 0
    """The mean rows in a spell, whose labels share a cause that no version can see."""
    delay: int = 0
    """The mean rows by which a negative label is late. Positives come ten times as fast."""
    pace: float = 1
    """Seconds from one row to the next. NaN when order is time."""
    round_rows: int = 512
    warm_rounds: int = 0
    """Rounds that the gate sees before the challenger enters."""


CASES = (
    Case("binary"),
    Case("multiclass", "multiclass"),
    Case("regression", "regression"),
    Case("0.2% positives, challenger too low", offset=-6.7, round_rows=4096),
    Case("0.2% positives, challenger too high", offset=-6.7, bias=-0.9, round_rows=4096),
    Case("regression, heavy skewed tails and weights", "regression", heavy_tails=True),
    Case("binary, correlated for 200 rows", spell=200, warm_rounds=8),
    Case("regression, correlated for 200 rows", "regression", spell=200, warm_rounds=8),
    Case("binary, correlated for 200 rows, no times", spell=200, pace=np.nan, warm_rounds=8),
    Case("binary, fast positives and slow negatives", bias=-0.6, delay=1000, warm_rounds=4),
)
BEYOND = (
    Case("beyond: correlated, with 1,024 rows to measure", spell=200, warm_rounds=2),
    Case("beyond: correlated, with nothing to measure", spell=200),
    Case("beyond: correlated for as long as `max_block`", spell=200, pace=72, warm_rounds=16),
)
"""Where blocks are too short for the spells: the winner was better, but only for a time."""

World = Callable[[slice, dict[int, float]], Scores]
"""Scores for some rows, given each version's bias."""


def draw(case: Case, rng: np.random.Generator, rows: int) -> World:
    lead_in = 6 * case.delay
    count = rows + 2 * lead_in
    signal = rng.standard_normal((count, len(CLASSES)) if case.task == "multiclass" else count)
    truth, weight = signal, np.ones(count)
    if case.spell:
        spell = (rng.random(count) < 1 / case.spell).cumsum()
        truth = signal + 0.7 * rng.standard_normal(spell[-1] + 1)[spell]
    if case.task == "multiclass":
        label = (truth + rng.gumbel(size=truth.shape)).argmax(axis=1).astype(float)
    elif case.task == "binary":
        label = (truth + case.offset > rng.logistic(size=count)).astype(float)
    elif case.heavy_tails:  # Pareto errors of infinite variance, with median 0
        label = truth + rng.pareto(1.8, count) - (2 ** (1 / 1.8) - 1)
        weight = rng.lognormal(size=count)
    else:
        label = truth + rng.standard_normal(count)
    event = arrival = np.arange(count) * case.pace
    if case.delay:
        arrival = event + rng.exponential(case.delay * np.where(label, 0.1, 1))
        order = arrival.argsort()[lead_in:]
        signal, label, event, arrival = signal[order], label[order], event[order], arrival[order]

    def scores(part: slice, biases: dict[int, float]) -> Scores:
        predictions = {v: predict(case, signal[part], bias) for v, bias in biases.items()}
        classes = CLASSES if case.task == "multiclass" else ()
        return Scores(predictions, label[part], weight[part], event[part], arrival[part], classes)

    return scores


def predict(case: Case, signal: np.ndarray, bias: float) -> np.ndarray:
    if case.task == "regression":
        return signal + bias
    if case.task == "binary":
        return 1 / (1 + np.exp(-(signal + case.offset + bias)))
    odds = np.exp(signal + bias * np.linspace(-1, 1, len(CLASSES)))
    return odds / odds.sum(axis=1, keepdims=True)


@cache
def settings(task: str) -> ModelConfig:
    parts = {"data": {"history": "none"}, "features": {"numeric": ["x"]}}
    return ModelConfig(name="gate", label={"column": "y", "task": task}, **parts)


def biases(case: Case, gain: float, rows: int) -> dict[int, float]:
    """Solve, on one large sample, for a challenger whose loss is lower by the share `gain`."""
    world = draw(replace(case, spell=min(case.spell, 1), delay=0), np.random.default_rng(0), rows)

    def mean_loss(bias: float) -> float:
        scores = world(slice(None), {0: bias})
        return float(scores.compute_loss(get_task(settings(case.task)), 0) @ scores.weight)

    target = mean_loss(0) / (1 - gain) if gain else mean_loss(case.bias)
    near, far = 0.0, 4 * (case.bias if gain else -case.bias)
    for _ in range(14):
        middle = (near + far) / 2
        near, far = (middle, far) if mean_loss(middle) < target else (near, middle)
    return {CHAMPION: far, CHALLENGER: 0} if gain else {CHAMPION: case.bias, CHALLENGER: near}


def trial(case: Case, bias: dict[int, float], seed: int, rounds: int = ROUNDS) -> float:
    """The rows from the challenger's entry to its promotion, or infinity."""
    config, size, warm = settings(case.task), case.round_rows, case.warm_rounds
    world = draw(case, np.random.default_rng([1, seed]), (warm + rounds) * size)
    state, _ = transitions.admit_version(PromotionState(), CHAMPION, None, config, 0)
    trained_until = None
    if warm:
        # With the challenger's bias: a step in the errors would lengthen blocks, and flatter them.
        scores = world(slice(warm * size), {CHAMPION: bias[CHALLENGER]})
        state, trained_until = (
            transitions.observe_scores(state, scores, config),
            scores.label_time[-1],
        )
    state, _ = transitions.admit_version(state, CHALLENGER, trained_until, config, 0)
    for i in range(warm, warm + rounds):
        state = transitions.observe_scores(
            state, world(slice(i * size, (i + 1) * size), bias), config
        )
        state, _ = transitions.apply_gate(state, config, 0)
        if state.champion == CHALLENGER:
            return (i + 1 - warm) * size
        if not state.challengers:
            break
    return np.inf


def false_wins(case: Case, trials: int, sample: int = 4_000_000) -> float:
    bias = biases(case, 0, sample)
    return float(np.isfinite([trial(case, bias, seed) for seed in range(trials)]).mean())


def rows_to_win(case: Case, gain: float, trials: int, sample: int = 1_000_000) -> float:
    """The median, with rounds a quarter of the usual size, for a finer figure."""
    bias = biases(case, gain, sample)
    case = replace(case, round_rows=case.round_rows // 4, warm_rounds=4 * case.warm_rounds)
    rows = [trial(case, bias, seed, 32 * ROUNDS) for seed in range(trials)]
    return float(np.quantile(rows, 0.5, method="higher"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=2000)
    trials = parser.parse_args().trials
    print("| Case | Rows a trial | False wins | Rows to win: 1% better | 5% better |")
    print("|---|---|---|---|---|")
    for case in CASES + BEYOND:
        needs = (f"{rows_to_win(case, gain, trials // 100 + 1):,.0f}" for gain in (0.01, 0.05))
        cells = (case.name, f"{ROUNDS * case.round_rows:,}", f"{false_wins(case, trials):.1%}")
        print("|", " | ".join((*cells, *needs)), "|", flush=True)


if __name__ == "__main__":
    main()
