"""A complete further task, in one file: Poisson regression on counts."""

import numpy as np

from cl_runtime.tasks import Task
from cl_runtime.tasks.base import MAX_VALUE


class Poisson(Task):
    """The output is the log of the expected count, which is the prediction."""

    name = "poisson"
    prediction_range = 0, MAX_VALUE

    def to_predictions(self, outputs):
        return outputs[:, 0].exp()

    def compute_training_loss(self, outputs, label):
        return outputs[:, 0].exp() - label.float() * outputs[:, 0]

    def compute_loss(self, predictions, label):
        half_deviance = predictions - label + label * np.log(label.clip(1e-9) / predictions)
        return np.fmin(2 * half_deviance, MAX_VALUE)
