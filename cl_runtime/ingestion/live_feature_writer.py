"""Checks labels for anomalies, updates live features, and stores the state of both."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.features.examples import to_float_array
from cl_runtime.features.join.label_updates import apply_default_label, set_columns, to_bool_array
from cl_runtime.features.live.live_features import LiveFeatures
from cl_runtime.features.monitoring.label_anomaly_detector import (
    MAX_SUSPECT_LABELS,
    LabelAnomalyDetector,
    is_labelled,
)
from cl_runtime.store.blobs import arrow_codec
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.blobs.read_cache import BACKSTOP_MAX_AGE, cache_reads
from cl_runtime.store.ingestion import live_log
from cl_runtime.store.ingestion.ingestion_log import IngestionStep
from cl_runtime.store.ingestion.ingestion_state import (
    ACCEPT_KEY,
    IngestionState,
    RestorePoint,
    SnapshotChain,
)
from cl_runtime.store.ingestion.live_log import LIVE_DIRECTORY

MAX_DELTAS = 500
DELTA_OVERHEAD_BYTES, MIN_DELTA_BUDGET_BYTES = 32 << 10, 2 << 20
"""A snapshot is written once its deltas would cost more bytes to load than it does."""
RESTORE_POINT_INTERVAL = 256
"""The label count between the restore points that a quarantine can roll back to."""
DETECTOR_PREFIX, KEPT_DETECTOR_SNAPSHOTS = "intake/screen/", 16


class LiveFeatureWriter:
    """Adds the label anomaly detector's state and the live features' deltas to each step."""

    def __init__(self, blobs: BlobStore, config: ModelConfig, step: IngestionStep) -> None:
        self._blobs, self._config, state = blobs, config, step.state
        saved = (
            arrow_codec.load_bytes(blobs, state.label_monitor_key)
            if state.label_monitor_key
            else None
        )
        self._detector = LabelAnomalyDetector(config, saved)
        state.hold, self._checked_count = (
            self._detector.quarantine_reason,
            self._detector.label_count,
        )
        self._quarantined_count = self._delta_budget_bytes = self._detector_save_count = 0
        self._snapshot_key = state.live.get_snapshot_key(LIVE_DIRECTORY) if state.live else ""
        self._suspects: list[range] = []
        self._live: LiveFeatures | None = None
        if config.features.live and state.live:
            self._live = live_log.restore_live_features(blobs, config, state.live)
            self._write_snapshot(step, SnapshotChain.start_after(state.live, state.epoch))
        elif config.features.live:
            self._live = LiveFeatures(config)

    @property
    def features(self) -> LiveFeatures | None:
        """The live features as of the last step."""
        return self._live

    def is_accept_requested(self, state: IngestionState) -> bool:
        """Whether an operator has requested the end of the current quarantine."""
        blobs = cache_reads(self._blobs, BACKSTOP_MAX_AGE)  # `accept` also writes to the ledger.
        return bool(state.hold) and blobs.get(ACCEPT_KEY) == b"%d" % state.quarantine_count

    def accept_labels(self, step: IngestionStep) -> None:
        self._detector.accept_labels()
        self._save_detector(step)

    def detect_anomalies(self, rows: pa.Table) -> NDArray[np.bool_]:
        """The mask of labels to quarantine. It does not depend on the step boundaries."""
        quarantined = self._detector.check_rows(rows)
        self._suspects += self._detector.suspect_ranges
        self._quarantined_count += int(quarantined.sum())
        return quarantined

    def add_history(self, rows: pa.Table) -> pa.Table:
        """Check rows of history in label time order, and attach their live values."""
        rows = apply_default_label(rows, self._config.feedback)
        order = to_float_array(rows[columns.LABEL_TIME]).argsort(kind="stable")
        quarantined = np.empty(len(rows), bool)
        quarantined[order] = self.detect_anomalies(rows.take(order))
        rows = set_columns(rows, {columns.QUARANTINED: quarantined})
        return self._live.attach_values(rows)[0] if self._live else rows

    def add_labelled(self, step: IngestionStep, rows: pa.Table) -> pa.Table:
        """Check and aggregate one step's stream records, and attach their live values."""
        flags = {columns.QUARANTINED: self.detect_anomalies(rows)}
        return set_columns(
            self.attach(step, self.exclude_suspects(set_columns(rows, flags))), flags
        )

    def publish_initial_state(self, step: IngestionStep) -> None:
        """Add the initial state, which includes any history, to `step`."""
        if self._detector.label_count != self._checked_count:
            self._save_detector(step)
        if self._live and not step.state.live:
            self._write_snapshot(step, SnapshotChain.start_after(None, step.state.epoch))

    def exclude_suspects(self, labels: pa.Table) -> pa.Table:
        """Also quarantine the `labels`, in detection order, that led up to a new quarantine."""
        if not self._suspects:
            return labels
        # A retracted label has a negative weight, and was checked in an earlier step.
        is_checked = is_labelled(labels) & ~np.signbit(to_float_array(labels[columns.WEIGHT]))
        indices = self._checked_count + is_checked.cumsum() - 1
        is_suspect = is_checked & np.isin(indices, np.concatenate(self._suspects))
        return set_columns(
            labels, {columns.QUARANTINED: to_bool_array(labels[columns.QUARANTINED]) | is_suspect}
        )

    def attach(
        self, step: IngestionStep, rows: pa.Table, served: NDArray[np.float32] | None = None
    ) -> pa.Table:
        """Aggregate a step's checked rows, which carry their labels: see `attach_values`."""
        restored, delta = self._roll_back(step.state), None
        if self._live:
            rows, delta = self._live.attach_values(rows, served)
        self._publish(step, delta, restored)
        return rows

    def update(self, step: IngestionStep, events: pa.Table | None, labels: pa.Table | None) -> None:
        """Aggregate a step's served rows and checked labels: see `LiveFeatures.update`."""
        restored, delta = self._roll_back(step.state), None
        if self._live and (events or labels):
            delta = self._live.update(events, labels)
        self._publish(step, delta, restored)

    def _roll_back(self, state: IngestionState) -> bool:
        """If a quarantine has begun, restore the live features from before its suspect labels."""
        suspect_from = self._suspects[0].start if self._suspects else self._checked_count
        if suspect_from >= self._checked_count or not self._live or not state.restore_points:
            return False
        state.restore_points = [
            m for m in state.restore_points if m.labels <= suspect_from
        ] or state.restore_points[:1]
        self._live = live_log.restore_live_features(
            self._blobs, self._config, state.restore_points[-1].live
        )
        return True

    def _publish(self, step: IngestionStep, delta: bytes | None, restored: bool) -> None:
        state = step.state
        if self._detector.label_count != self._checked_count:
            if state.live and not restored:
                self._add_restore_point(
                    state, RestorePoint(labels=self._checked_count, live=state.live)
                )
            self._save_detector(step)
        if restored:
            self._write_snapshot(step, SnapshotChain.start_after(state.live, state.epoch))
        elif delta is not None and state.live:
            chain = state.live = state.live.add_delta()
            step.writes[chain.get_key(LIVE_DIRECTORY, chain.last)] = arrow_codec.add_checksum(delta)
            self._delta_budget_bytes -= len(delta) + DELTA_OVERHEAD_BYTES
            if self._delta_budget_bytes < 0 or chain.last - chain.base >= MAX_DELTAS:
                self._write_snapshot(step, chain.model_copy(update={"base": chain.last}))

    def _add_restore_point(self, state: IngestionState, point: RestorePoint) -> None:
        if (
            not state.restore_points
            or point.labels >= state.restore_points[-1].labels + RESTORE_POINT_INTERVAL
        ):
            points = [*state.restore_points, point]
            expired_count = sum(m.labels <= point.labels - MAX_SUSPECT_LABELS for m in points)
            state.restore_points = points[max(expired_count - 1, 0) :]

    def _write_snapshot(self, step: IngestionStep, chain: SnapshotChain) -> None:
        """Write a snapshot. Earlier deltas are kept until the next one, for lagging replicas."""
        assert self._live is not None
        kept = [
            (m.live.get_snapshot_key(LIVE_DIRECTORY), m.live.get_end_key(LIVE_DIRECTORY))
            for m in step.state.restore_points
        ]
        oldest, step.state.live = self._snapshot_key, chain
        self._snapshot_key = chain.get_snapshot_key(LIVE_DIRECTORY)
        step.writes[self._snapshot_key] = snapshot = arrow_codec.add_checksum(
            self._live.create_snapshot()
        )
        self._delta_budget_bytes = max(MIN_DELTA_BUDGET_BYTES, len(snapshot))
        step.expiry_filters[f"intake/{LIVE_DIRECTORY}/"] = lambda key: (
            key < oldest and not any(first <= key <= last for first, last in kept)
        )

    def _save_detector(self, step: IngestionStep) -> None:
        state = step.state
        state.hold, state.quarantine_count = (
            self._detector.quarantine_reason,
            state.quarantine_count + len(self._suspects),
        )
        state.quarantined += self._quarantined_count
        self._checked_count, self._quarantined_count, self._suspects = (
            self._detector.label_count,
            0,
            [],
        )
        if self._config.guards.labels:
            key = state.label_monitor_key = f"{DETECTOR_PREFIX}{state.epoch:08}-{state.number:012}"
            step.writes[key] = arrow_codec.add_checksum(self._detector.create_snapshot())
            self._detector_save_count += 1
            if (
                self._detector_save_count % KEPT_DETECTOR_SNAPSHOTS == 1
                or not self._config.retains_rows
            ):
                step.expiry_filters[DETECTOR_PREFIX] = lambda other: other < key
