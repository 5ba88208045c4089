"""Builds round plans from spans, and computes a round's steps, epochs and replay size."""

import math
import random
from collections.abc import Iterator, Sequence

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.spans import Span
from cl_runtime.policies.planning.plans import FirstFitPlan, ScoreOnlyPlan, UpdatePlan

FIT_ROUND_ROWS = 262_144
"""A history of up to this many rows is fitted in memory, in one round."""
_MAX_REPLAY_RATIO, _MAX_REPLAY_ROWS = 4, 8192
_BACKLOG_STEPS = 96
"""Beyond this many steps per round, the batch size grows. Only mature models get such rounds."""
_DECAY_START_ROWS = 8192
_MIN_RATE_FACTOR = 0.3


def count_steps(config: ModelConfig, rows: int, fit: bool) -> int:
    """The step count of one pass. A small round uses smaller batches, to get enough steps."""
    batch_size = config.training.step_rows
    if not (fit or config.training.batch_size):
        batch_size = min(max(rows // _BACKLOG_STEPS, batch_size), 4 * batch_size)
    return max(math.ceil(rows / batch_size), min(16 if fit else 3, rows // 16), 1)


def count_epochs(config: ModelConfig, rows: int) -> int:
    """The maximum passes of a first fit: `training.epochs`, or enough for about 600 steps."""
    return config.training.epochs or min(math.ceil(600 / count_steps(config, rows, fit=True)), 50)


def compute_learning_rate_factor(age: int) -> float:
    """Inverse square root decay in `age`, the trained row count, with a floor to track drift."""
    return min(max(math.sqrt(_DECAY_START_ROWS / max(age, 1)), _MIN_RATE_FACTOR), 1)


def count_replay_rows(config: ModelConfig, rows: int, age: int) -> int:
    """The count of old rows to replay with `rows` new ones. It is higher while `age` is low."""
    if config.training.replay is not None:
        return int(rows * config.training.replay)
    early_count = int(min(rows * min(65_536 / max(age, 1), _MAX_REPLAY_RATIO), 1024))
    return max(min(rows // 2, _MAX_REPLAY_ROWS), early_count)


def plan_history(
    config: ModelConfig, spans: Sequence[Span], first_number: int = 1
) -> list[FirstFitPlan]:
    """Every round of the first fit. The same spans always give the same plans."""
    rows = sum(span.size for span in spans)
    passes = count_epochs(config, rows)
    rounds = [(0, tuple(spans))]
    if rows > (round_rows := config.features.limit_round_rows(FIT_ROUND_ROWS)):
        rounds = [
            (e, r)
            for e in range(passes)
            for r in _split_epoch(spans, round_rows, _derive_seed(config, e), e > 0)
        ]
        passes = 1
    return [
        FirstFitPlan(
            number=first_number + i,
            source="history",
            spans=round_spans,
            seed=_derive_seed(config, first_number + i),
            trigger="the first fit",
            passes=passes,
            epoch=epoch,
            partial=i < len(rounds) - 1,
        )
        for i, (epoch, round_spans) in enumerate(rounds)
    ]


def plan_stream_fit(
    config: ModelConfig, number: int, spans: Sequence[Span], trigger: str
) -> FirstFitPlan:
    """The first fit of a model that has no history."""
    seed, passes = (
        _derive_seed(config, number),
        count_epochs(config, sum(span.size for span in spans)),
    )
    return FirstFitPlan(
        number=number, spans=tuple(spans), seed=seed, trigger=trigger, passes=passes
    )


def plan_stream(
    config: ModelConfig, number: int, spans: Sequence[Span], trigger: str
) -> UpdatePlan:
    return UpdatePlan(
        number=number, spans=tuple(spans), seed=_derive_seed(config, number), trigger=trigger
    )


def plan_scoring(
    config: ModelConfig, number: int, spans: Sequence[Span], trigger: str
) -> ScoreOnlyPlan:
    seed = _derive_seed(config, number)
    return ScoreOnlyPlan(number=number, spans=tuple(spans), seed=seed, trigger=trigger)


def _split_epoch(
    spans: Sequence[Span], size: int, seed: int, shuffle: bool
) -> Iterator[tuple[Span, ...]]:
    """Split one epoch into rounds of `size` rows. Each file is read forwards, as any format can."""
    order = random.Random(seed).sample(list(spans), len(spans)) if shuffle else spans
    round_spans: list[Span] = []
    remaining_rows = size
    for span in order:
        start = span.start
        while start < span.stop:
            stop = min(span.stop, start + remaining_rows)
            round_spans.append(span.model_copy(update={"start": start, "stop": stop}))
            start, remaining_rows = stop, remaining_rows - (stop - start)
            if not remaining_rows:
                yield tuple(round_spans)
                round_spans, remaining_rows = [], size
    if round_spans:
        yield tuple(round_spans)


def _derive_seed(config: ModelConfig, number: int) -> int:
    return (config.training.seed * 1_000_003 + number) % (1 << 62)
