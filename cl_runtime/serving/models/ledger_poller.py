"""Poll the store in a background thread for one model's versions and live features."""

import logging
import threading
import time
from collections.abc import Callable

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import clean_records
from cl_runtime.features.examples import pack_examples
from cl_runtime.serving.deployment.remote_predictor import RemoteCall
from cl_runtime.serving.http.messages import HttpError
from cl_runtime.serving.models.replica_metrics import ReplicaMetrics
from cl_runtime.serving.models.version_loader import LoadedVersions, VersionLoader
from cl_runtime.store.blobs.read_cache import read_cache
from cl_runtime.store.fleet_state import write_last_call
from cl_runtime.store.ingestion.live_log import LiveFeatureFollower
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.replica_reports import delete_old_reports, write_report

logger = logging.getLogger(__name__)

_IDLE_TIMEOUT, _IDLE_POLL_INTERVAL = 30.0, 0.25
"""Seconds without a request or ledger entry until a model is idle, and its poll interval then."""
_POLL_INTERVAL_PER_MODEL = 0.005
_REPORT_INTERVAL, _CLEANUP_INTERVAL, _RECORD_INTERVAL = 1.0, 600.0, 3600.0


class LedgerPoller:
    """Refreshes one model in a replica. Requests use the last loaded state if the store fails."""

    def __init__(
        self,
        store: ModelStore,
        config: ModelConfig,
        metrics: ReplicaMetrics,
        model_count: int,
        remote_call: RemoteCall | None = None,
        fallback: "LedgerPoller | None" = None,
    ) -> None:
        """The poll interval grows with `model_count`, the number of models in the replica.

        A segment model shares the live features of its `fallback`. Nothing loads until `start`.
        """
        self._store, self._metrics = store, metrics
        self._poll_interval = max(
            store.blobs.poll_interval,
            min(model_count * _POLL_INTERVAL_PER_MODEL, _IDLE_POLL_INTERVAL),
        )
        self._owned_follower = (
            LiveFeatureFollower(store, config) if config.features.live and not fallback else None
        )
        self._follower: LiveFeatureFollower | None = (
            fallback._follower if fallback else self._owned_follower
        )
        self._was_requested, self._recorded_at = False, float("-inf")
        warmup_examples = pack_examples(
            self.attach_live_features(clean_records([{}], config)), config
        )
        self._loader = VersionLoader(store, config, metrics, warmup_examples, remote_call)
        self._active_at = time.monotonic()
        self._reported_at = self._cleaned_up_at = float("-inf")
        self._report_lock = threading.Lock()
        self._warned_at: dict[str, float] = {}
        self._stopped = threading.Event()
        self.started = threading.Event()
        """Set after the first attempt to load the champion."""
        self._thread = threading.Thread(
            target=self._poll_loop, name=f"poll-{store.name}", daemon=True
        )

    def start(self) -> None:
        self._thread.start()

    @property
    def loaded_versions(self) -> LoadedVersions:
        return self._loader.loaded_versions

    @property
    def ready(self) -> bool:
        return self.loaded_versions.champion is not None and (
            self._follower is None or self._follower.is_ready
        )

    def get_serving_versions(self) -> LoadedVersions:
        """Record a request and return the loaded versions. Raise HttpError 503 if not ready."""
        self._active_at, self._was_requested = time.monotonic(), True
        # Under traffic, commands and other clusters' commits are seen without a notification.
        read_cache.expire_results(self._store.blobs.location)
        if not self.ready:
            raise HttpError(503, f"{self._store.name} has no champion loaded yet")
        return self.loaded_versions

    def attach_live_features(self, rows: pa.Table) -> pa.Table:
        if self._follower is None:
            return rows
        values = self._follower.get_values(rows)
        live_column = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
        return rows.append_column(columns.LIVE, live_column)

    def flush_metrics(self) -> None:
        """Write the metrics to the store if they have changed."""
        with self._report_lock:  # So that an older report never overwrites a newer one.
            if self._metrics.has_changes:
                write_report(self._store, self._metrics.build_report())

    def stop(self, wait: bool = True) -> None:
        """Stop polling. The loaded versions remain usable."""
        self._stopped.set()
        if wait and self._thread.is_alive():
            self._thread.join(5)

    def _poll_loop(self) -> None:
        while not self._stopped.is_set():
            if self._owned_follower:
                self._try_step("refresh live features", self._owned_follower.refresh)
            made_progress = self._try_step("poll the ledger", self._loader.refresh)
            self.started.set()
            self._try_step("report health", self._report_if_due)
            self._try_step("record the last request time", self._record_request_if_due)
            if made_progress:
                self._active_at = time.monotonic()
                continue
            is_idle = time.monotonic() - self._active_at > _IDLE_TIMEOUT
            self._stopped.wait(max(self._poll_interval, _IDLE_POLL_INTERVAL if is_idle else 0))
        self._try_step("record the last request time", self._record_request_if_due)

    def _record_request_if_due(self) -> None:
        if self._was_requested and time.monotonic() - self._recorded_at > _RECORD_INTERVAL:
            write_last_call(self._store, time.time())
            self._was_requested, self._recorded_at = False, time.monotonic()

    def _report_if_due(self) -> None:
        now = time.monotonic()
        if not self._metrics.has_changes or now - self._reported_at < _REPORT_INTERVAL:
            return
        self._reported_at = now
        self.flush_metrics()
        if now - self._cleaned_up_at > _CLEANUP_INTERVAL:
            self._cleaned_up_at = now
            delete_old_reports(self._store, time.time())

    def _try_step(self, description: str, step: Callable[[], object]) -> object:
        """Call `step`. On an exception return None, and log it at most once a minute."""
        try:
            return step()
        except Exception as error:
            if time.monotonic() - self._warned_at.get(description, float("-inf")) > 60:
                self._warned_at[description] = time.monotonic()
                logger.warning("%s: cannot %s: %s", self._store.name, description, error)
            return None
