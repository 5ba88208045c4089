"""The conformance suite, on a learner that does not use PyTorch."""

import numpy as np
import pytest

from cl_runtime.learning.interfaces import Learner, Predictor, TrainingProgress
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from cl_runtime.tasks import get_task
from cl_runtime.testing import check_learner
from tests.support.publishing import make_config

RECORDS = [{"x": index, "y": index**2} for index in range(20)]


class MeanPredictor(Predictor):
    def __init__(self, config, snapshot, device="cpu"):
        self.task, self.sums = get_task(config), snapshot.tensors[MODEL_PREFIX + "sums"]

    def predict(self, examples):
        return np.full(len(examples), self.sums[0] / self.sums[1])


class MeanLearner(Learner):
    def __init__(self, config, snapshot, context):
        self.config = config
        self.sums = snapshot.tensors[MODEL_PREFIX + "sums"] if snapshot else np.zeros(2)

    def train(self, examples, plan, teacher=None):
        self.sums = self.sums + np.array([examples.label.sum(), len(examples)])
        return TrainingProgress()

    def predict(self, examples):
        return MeanPredictor(self.config, self.snapshot()).predict(examples)

    def snapshot(self):
        return Snapshot({MODEL_PREFIX + "sums": self.sums}, {})


class NonResumingLearner(MeanLearner):
    def __init__(self, config, snapshot, context):
        super().__init__(config, None, context)


class BatchDependentPredictor(MeanPredictor):
    def predict(self, examples):
        return super().predict(examples) * len(examples)


def test_learner_without_pytorch_conforms(tmp_path):
    check_learner(MeanLearner, MeanPredictor, make_config(tmp_path, task="regression"), RECORDS)


@pytest.mark.parametrize(
    ("learner", "predictor", "message"),
    [
        (NonResumingLearner, MeanPredictor, "must equal training straight through"),
        (MeanLearner, BatchDependentPredictor, "must not depend on its batch"),
    ],
)
def test_suite_names_the_violated_requirement(tmp_path, learner, predictor, message):
    with pytest.raises(AssertionError, match=message):
        check_learner(learner, predictor, make_config(tmp_path, task="regression"), RECORDS)
