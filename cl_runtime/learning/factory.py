"""Chooses the implementation of `Learner` and `Predictor`. PyTorch's is the only one."""

from cl_runtime.config.model import ModelConfig
from cl_runtime.learning.compute.context import DistributedContext
from cl_runtime.learning.inference.predictor import TorchPredictor
from cl_runtime.learning.interfaces import Learner, Predictor
from cl_runtime.learning.training.learner import TorchLearner
from cl_runtime.store.checkpoints.snapshot import Snapshot


def create_learner(
    config: ModelConfig, snapshot: Snapshot | None = None, context: DistributedContext | None = None
) -> Learner:
    """A new learner, or one that resumes from `snapshot`."""
    return TorchLearner(config, snapshot, context)


def load_predictor(config: ModelConfig, snapshot: Snapshot, device: str | None = None) -> Predictor:
    return TorchPredictor(config, snapshot, device)
