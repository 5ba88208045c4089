"""Load a model's champion, previous champion and challengers into a replica."""

import asyncio
import logging
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import UnavailableError
from cl_runtime.features.examples import Examples
from cl_runtime.learning.factory import load_predictor
from cl_runtime.learning.interfaces import Predictor
from cl_runtime.policies.promotion.records import Challenger, PromotionState
from cl_runtime.serving.deployment.remote_predictor import RemoteCall, RemotePredictor
from cl_runtime.serving.models.replica_metrics import ReplicaMetrics
from cl_runtime.store.blobs.read_cache import REMOTE_MAX_AGE
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX
from cl_runtime.store.ledger.entries import Version
from cl_runtime.store.model_store import ModelStore
from cl_runtime.tasks import get_task

logger = logging.getLogger(__name__)

_MAX_INLINE_SECONDS = 0.02
"""`predict` runs on the event loop, with no thread switch, if the last call took fewer seconds."""
_RETRY_DELAY = 1.0
"""Seconds until a version that failed to load is tried again."""


class LoadedVersion:
    """A version's predictor, with its own thread so that a hang blocks no other version."""

    def __init__(
        self, number: int, predictor: Predictor, max_latency: float, metrics: ReplicaMetrics
    ) -> None:
        self.number, self._predictor = number, predictor
        self._max_latency, self._metrics = max_latency, metrics
        self.shadowed_at = float("-inf")
        self._executor = ThreadPoolExecutor(1, f"version-{number}")
        self._busy_since: float | None = None
        self._is_local = not isinstance(predictor, RemotePredictor)
        self._run_inline, self._is_healthy = self._is_local, True

    async def predict(self, examples: Examples) -> list[Any]:
        """Predict without a timeout. Only for the champion and the previous champion."""
        if self._run_inline:
            return self._predict_and_record(examples)
        return await asyncio.wrap_future(self._executor.submit(self._predict_and_record, examples))

    def submit(self, examples: Examples, timeout: float = 0) -> Future[list[Any]]:
        """Predict in the version's thread. Raise TimeoutError if the running call is overdue.

        A call is overdue after `timeout` or `guards.latency` seconds, whichever is longer.
        """
        busy_since, timeout = self._busy_since, max(self._max_latency, timeout)
        if busy_since is not None and time.monotonic() - busy_since > timeout:
            self._metrics.record_call(self.number, slow=True)
            raise TimeoutError(f"version {self.number} has an overdue call")
        return self._executor.submit(self._predict_and_record, examples)

    def _predict_and_record(self, examples: Examples) -> list[Any]:
        started_at = self._busy_since = time.monotonic()
        was_healthy, self._is_healthy = self._is_healthy, False
        try:
            predictions = self._predictor.compute_answers(examples)
            self._is_healthy = True
            return predictions
        except Exception as error:
            if was_healthy:
                logger.warning("version %d failed: %r", self.number, error)
            raise
        finally:
            duration = time.monotonic() - started_at
            self._busy_since = None
            self._run_inline = self._is_local and duration < _MAX_INLINE_SECONDS
            self._metrics.record_call(
                self.number, error=not self._is_healthy, slow=duration > self._max_latency
            )


@dataclass(frozen=True)
class LoadedVersions:
    """An immutable snapshot of the active versions that are loaded. A swap replaces it."""

    champion: LoadedVersion | None = None
    previous: LoadedVersion | None = None
    challengers: tuple[Challenger, ...] = ()
    by_number: dict[int, LoadedVersion] = field(default_factory=dict)


class VersionLoader:
    """Keeps `loaded_versions` in step with the ledger, as far as checkpoints can be loaded."""

    def __init__(
        self,
        store: ModelStore,
        config: ModelConfig,
        metrics: ReplicaMetrics,
        warmup_examples: Examples,
        remote_call: RemoteCall | None = None,
    ) -> None:
        """A version is served only after it has predicted `warmup_examples` successfully."""
        self._store, self._config = store, config
        self._metrics, self._warmup_examples = metrics, warmup_examples
        self._retry_at: dict[int, float] = {}
        self._entry_count, self._remote_call = 0, remote_call
        self.loaded_versions = LoadedVersions()

    def refresh(self) -> bool:
        """Read the ledger and load at most one version, champion first. Return False if idle."""
        self._store.ledger.refresh(REMOTE_MAX_AGE)
        state, now = self._store.ledger.state, time.monotonic()
        active, loaded = state.promotion_state.versions, self.loaded_versions.by_number
        self._retry_at = {n: at for n, at in self._retry_at.items() if n in active}
        due = [n for n in active if n not in loaded and self._retry_at.get(n, now) <= now]
        if has_new_entries := state.entry_count != self._entry_count:
            self._entry_count = state.entry_count
            self._publish(state.promotion_state, loaded)
        if due and (version := self._load_version(state.versions[due[0]])):
            self._publish(
                state.promotion_state, {**self.loaded_versions.by_number, version.number: version}
            )
        return has_new_entries or bool(due)

    def _load_version(self, version: Version) -> LoadedVersion | None:
        try:
            predictor = self._create_predictor(version.checkpoint)
            if not np.isfinite(predictor.predict(self._warmup_examples)).all():
                raise ValueError("its predictions are not finite")
        except Exception as error:
            if version.number not in self._retry_at:
                logger.error("cannot load %s %d: %s", self._config.name, version.number, error)
            self._retry_at[version.number] = time.monotonic() + _RETRY_DELAY
            # A store outage does not count against the version's health.
            if not isinstance(error, UnavailableError):
                self._metrics.record_call(version.number, error=True)
            return None
        return LoadedVersion(version.number, predictor, self._config.guards.latency, self._metrics)

    def _create_predictor(self, checkpoint: str) -> Predictor:
        if self._remote_call:
            return RemotePredictor(self._remote_call, checkpoint, get_task(self._config))
        snapshot = self._store.checkpoints.load(checkpoint, prefix=MODEL_PREFIX)
        return load_predictor(self._config, snapshot, "cpu")

    def _publish(self, promotion: PromotionState, loaded: dict[int, LoadedVersion]) -> None:
        versions = {n: loaded[n] for n in promotion.versions if n in loaded}
        by_number: dict[int | None, LoadedVersion] = dict(versions.items())
        previous = by_number.get(promotion.previous)
        # Until the new champion has loaded, keep serving the one before it.
        champion = by_number.get(promotion.champion) or self.loaded_versions.champion or previous
        if champion:
            versions[champion.number] = champion
        challengers = tuple(c for c in promotion.challengers if c.version in versions)
        self.loaded_versions = LoadedVersions(
            champion, None if previous is champion else previous, challengers, versions
        )
