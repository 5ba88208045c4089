"""The models of a replica, of which the most recently requested are loaded in memory."""

import asyncio
import logging
import threading
import time
import uuid
from collections.abc import Iterable, Mapping, Sequence

from cl_runtime.config.model import ModelConfig
from cl_runtime.serving.deployment.remote_predictor import RemoteCall
from cl_runtime.serving.models.segment_router import SegmentRouter
from cl_runtime.serving.models.served_model import ServedModel

logger = logging.getLogger(__name__)

_LOAD_TIMEOUT = 30.0
_DRAIN_SECONDS = 5.0
"""Delay before a replaced model is closed, so that its requests can finish."""


class ModelCache:
    """Loads models on request, and unloads the least recently used beyond `max_models`."""

    def __init__(
        self, configs: Sequence[ModelConfig], remote_calls: Mapping[str, RemoteCall]
    ) -> None:
        self.models: dict[str, ServedModel] = {}
        """Replaced atomically by `update`, never mutated."""
        self._replica_id, self._remote_calls = uuid.uuid4().hex[:12], remote_calls
        self._capacity = 1
        self.update(configs, wait=False)

    def update(self, configs: Sequence[ModelConfig], wait: bool = True) -> None:
        """Serve `configs`. Unchanged models are reused; a changed one loads before the swap."""
        self._capacity = max((config.serving.max_models for config in configs), default=1)
        previous, updated = self.models, dict[str, ServedModel]()
        for config in sorted(
            configs, key=lambda c: (not c.is_segment_fallback, c.budget.tier != "critical")
        ):
            try:
                updated[config.name] = self._get_or_create(
                    config, updated, min(len(configs), self._capacity)
                )
            except Exception as error:
                logger.error("cannot serve %s: %s", config.name, error)
        free_slots = self._capacity - sum(model.is_loaded for model in updated.values())
        for name, model in updated.items():
            must_load = model.config.is_segment_fallback or (
                name in previous and previous[name].is_loaded
            )
            if previous.get(name) is not model and (must_load or free_slots > 0):
                model.load()
                free_slots -= 1
        if wait:
            wait_until_models_started(updated.values())
        self.models = updated
        for model in (model for name, model in previous.items() if updated.get(name) is not model):
            timer = threading.Timer(_DRAIN_SECONDS, model.close)
            timer.daemon = True
            timer.start()

    async def get_model(self, name: str) -> ServedModel | None:
        """Return the model `name` after its first attempt to load a champion."""
        if (model := self.models.get(name)) is None:
            return None
        model.last_request_at = now = time.monotonic()
        if not model.is_loaded:
            model.load()
        if not model.poller.started.is_set():
            model.waiting_request_count += 1
            self._evict_models()
            try:
                while not model.poller.started.is_set() and time.monotonic() < now + _LOAD_TIMEOUT:
                    await asyncio.sleep(0.005)
            finally:
                model.waiting_request_count -= 1
        return model

    def _evict_models(self) -> None:
        """Never unload a fallback model: its segment models share its live features."""
        loaded = [model for model in self.models.values() if model.is_loaded]
        evictable = [
            model
            for model in loaded
            if not model.waiting_request_count and not model.config.is_segment_fallback
        ]
        evictable.sort(key=lambda model: model.last_request_at)
        for model in evictable[: max(len(loaded) - self._capacity, 0)]:
            model.unload()

    def _get_or_create(
        self, config: ModelConfig, updated: dict[str, ServedModel], model_count: int
    ) -> ServedModel:
        fallback = updated[config.fallback_name] if config.fallback_name else None
        existing, remote_call = self.models.get(config.name), self._remote_calls.get(config.name)
        if existing and existing.config == config and existing.fallback is fallback:
            return existing
        if config.is_segment_fallback:
            return SegmentRouter(config, self._replica_id, model_count, remote_call, self.get_model)
        return ServedModel(config, self._replica_id, model_count, remote_call, fallback)


def wait_until_models_started(models: Iterable[ServedModel], timeout: float = 60) -> None:
    """Wait for each loaded model's first poll, so that a new model does not return 503."""
    deadline = time.monotonic() + timeout
    for model in (model for model in models if model.is_loaded):
        model.poller.started.wait(max(deadline - time.monotonic(), 0))
