"""Run the versions of a large or user-defined model in a dedicated process.

The shared replica still parses, routes and logs requests. It sends packed examples here.
"""

import logging
import threading
import time
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.features.examples import Examples
from cl_runtime.learning.factory import load_predictor
from cl_runtime.learning.interfaces import Predictor
from cl_runtime.store.blobs.read_cache import REMOTE_MAX_AGE
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX
from cl_runtime.store.model_store import ModelStore
from cl_runtime.tasks import Task

logger = logging.getLogger(__name__)

RemoteResult = tuple[tuple[str, ...], NDArray[np.float64]]
RemoteCall = Callable[[str, Examples], RemoteResult]
"""A remote call of `PredictorHost.predict`."""
_POLL_INTERVAL = 0.5
_UNLOAD_DELAY = 10.0
"""Seconds that a retired version stays loaded after its last use, for replicas that lag."""


class PredictorHost:
    """Keeps the predictors of one model's active versions loaded, keyed by checkpoint."""

    def __init__(self, config: ModelConfig, device: str) -> None:
        self._store, self._device = ModelStore(config), device
        self._load_lock = threading.Lock()
        self._predictors: dict[str, Predictor] = {}
        self._last_used_at: dict[str, float] = {}

    def predict(self, checkpoint: str, examples: Examples) -> RemoteResult:
        predictor = self._get_predictor(checkpoint)
        return predictor.classes, predictor.predict(examples)

    def refresh(self) -> None:
        """Load the versions that have become active, and unload the retired ones."""
        try:
            self._store.ledger.refresh(REMOTE_MAX_AGE)
            state = self._store.ledger.state
            active = [
                state.versions[number].checkpoint for number in state.promotion_state.versions
            ]
            for checkpoint, used_at in self._last_used_at.copy().items():
                if checkpoint not in active and time.monotonic() - used_at > _UNLOAD_DELAY:
                    self._predictors.pop(checkpoint, None)
                    del self._last_used_at[checkpoint]
            for checkpoint in (new for new in active if new not in self._last_used_at):
                self._get_predictor(checkpoint)
        except Exception as error:  # `predict` raises the same error to a caller, which reports it.
            logger.debug("%s: cannot preload a version: %s", self._store.name, error)

    def poll_forever(self) -> None:
        while True:
            time.sleep(_POLL_INTERVAL)
            self.refresh()

    def _get_predictor(self, checkpoint: str) -> Predictor:
        self._last_used_at[checkpoint] = time.monotonic()
        if predictor := self._predictors.get(checkpoint):
            return predictor
        with self._load_lock:
            if not (predictor := self._predictors.get(checkpoint)):
                snapshot = self._store.checkpoints.load(checkpoint, prefix=MODEL_PREFIX)
                config = self._store.get_effective_config()
                predictor = load_predictor(config, snapshot, self._device)
                self._predictors[checkpoint] = predictor
                self._last_used_at[checkpoint] = time.monotonic()
        return predictor


class RemotePredictor(Predictor):
    """The shared replica's proxy for a version that runs in a `PredictorHost`."""

    def __init__(self, call: RemoteCall, checkpoint: str, task: Task) -> None:
        self._call, self._checkpoint, self.task = call, checkpoint, task

    def predict(self, examples: Examples) -> NDArray[np.float64]:
        self.classes, predictions = self._call(self._checkpoint, examples)
        return predictions
