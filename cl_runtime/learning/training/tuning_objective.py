"""The objective of `tune`: progressive validation on recent rows, starting from a checkpoint."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from cl_runtime.config.model import ModelConfig
from cl_runtime.features.round_data import RoundData
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.learning.inference.scoring import score_round
from cl_runtime.learning.interfaces import Learner, Predictor
from cl_runtime.policies.planning import backlog_trigger, round_planning
from cl_runtime.store.checkpoints.snapshot import Snapshot
from cl_runtime.tasks import get_task

TRIAL_STEP_COUNT = 8
_MAX_ROUNDS_PER_STEP = 16


@dataclass(frozen=True)
class TuningObjective:
    """Evaluates `training` settings on `data`. The same settings give the same weights."""

    config: ModelConfig
    start: Snapshot
    """Trained with the config's features and network."""
    data: RoundData

    def iterate_losses(self, settings: dict[str, Any]) -> Iterator[float]:
        """Yield the gate's mean loss on all rows so far, after each trial step."""
        learner, rounds, total_loss, total_weight = (
            self._create_learner(settings),
            self._split_rounds(),
            0.0,
            0.0,
        )
        for number, data in enumerate(rounds, 1):
            if scores := score_round(data, {0: load_predictor(self.config, learner.snapshot())}):
                total_loss += float(scores.compute_loss(get_task(self.config), 0) @ scores.weight)
                total_weight += float(scores.weight.sum())
            self._train_round(learner, data, number)
            if number % (len(rounds) // TRIAL_STEP_COUNT) == 0:
                yield total_loss / (total_weight or 1)

    def train_all_rounds(self, settings: dict[str, Any]) -> tuple[Snapshot, int]:
        """The snapshot after the last round, and the number of rows trained."""
        learner = self._create_learner(settings)
        rows = sum(
            self._train_round(learner, data, n) for n, data in enumerate(self._split_rounds(), 1)
        )
        return learner.snapshot(), rows

    def _create_learner(self, settings: dict[str, Any]) -> Learner:
        tuned = {"over": self.config.training.model_dump(mode="json"), "settings": settings}
        meta = self.start.meta | ({"tuned": tuned} if settings else {})
        return create_learner(self.config, replace(self.start, meta=meta))

    def _split_rounds(self) -> list[RoundData]:
        """Split the data into rounds of the live loop's size, which affects the best settings."""
        data, row_count = self.data, len(self.data.examples)
        round_size = backlog_trigger.get_min_rows(
            self.config, self.start.meta.get("seen") or row_count
        )
        round_count = TRIAL_STEP_COUNT * min(
            max(row_count // (round_size * TRIAL_STEP_COUNT), 1), _MAX_ROUNDS_PER_STEP
        )
        return [
            replace(data, examples=data.examples[rows], is_new=data.is_new[rows], slices={})
            for rows in np.array_split(np.arange(row_count), round_count)
        ]

    def _train_round(self, learner: Learner, data: RoundData, number: int) -> int:
        plan = round_planning.plan_stream(self.config, number, [], "tune")
        return learner.train(data.examples, plan, self._teacher).reused_rows + len(data.examples)

    @cached_property
    def _teacher(self) -> Predictor:
        return load_predictor(self.config, self.start)
