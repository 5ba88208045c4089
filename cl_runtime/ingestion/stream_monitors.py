"""The label anomaly detector and the drift monitor that run in a worker, for any learner."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.features.drift_report import Drift
from cl_runtime.features.monitoring.drift_monitor import DriftMonitor
from cl_runtime.features.monitoring.label_anomaly_detector import LabelAnomalyDetector
from cl_runtime.features.round_data import RoundData
from cl_runtime.learning.inference.predictor import select_tensors
from cl_runtime.policies.planning.plans import (
    FitPlan,
    MigratePlan,
    RefitPlan,
    RoundPlan,
    ScoreOnlyPlan,
)
from cl_runtime.store.checkpoints.snapshot import Snapshot
from cl_runtime.store.ingestion.sources import is_read_raw

PREFIX = "watch/"


class StreamMonitors:
    """Part of a worker's checkpoint. It checks only the labels that ingestion has not checked."""

    def __init__(self, config: ModelConfig, snapshot: Snapshot) -> None:
        self._config = config
        self._drift = DriftMonitor(config, select_tensors(snapshot, f"{PREFIX}drift/"))
        saved = select_tensors(snapshot, f"{PREFIX}screen/")
        # Rows that wait for a trigger pass twice: `ahead` when scored, `training` when trained.
        self._detectors = {
            name: LabelAnomalyDetector(config, a.tobytes()) for name, a in saved.items()
        }
        if not saved and is_read_raw(config, "history"):  # If the stream is, then so is history.
            self._detectors["training"] = LabelAnomalyDetector(config)

    @property
    def quarantine_reason(self) -> str | None:
        detector = self._detectors.get("ahead") or self._detectors.get("training")
        return detector.quarantine_reason if detector and not self._config.uses_ingestion else None

    def observe_drift(self, data: RoundData, plan: RoundPlan) -> Drift | None:
        if plan.reads_new_rows or (isinstance(plan, MigratePlan) and not plan.epoch):
            return self._drift.observe(data.examples, is_fit=isinstance(plan, FitPlan))
        return None

    def exclude_anomalies(self, data: RoundData, plan: RoundPlan) -> RoundData:
        """`data` with its quarantined labels held out."""
        detectors = self._detectors
        for detector in detectors.values() if plan.accept else ():
            detector.accept_labels()
        if isinstance(plan, RefitPlan):
            data = exclude_refit_anomalies(data, self._config, plan)
        elif not is_read_raw(self._config, plan.source):
            detectors.clear()
        elif detectors and (plan.reads_new_rows or plan.consumes_rows):
            name = "ahead" if isinstance(plan, ScoreOnlyPlan) else "training"
            if name not in detectors:
                detectors[name] = LabelAnomalyDetector(
                    self._config, detectors["training"].create_snapshot()
                )
            data = data.hold_out_examples(detectors[name].check_examples(data.examples))
        if plan.completes_trigger and "ahead" in detectors:
            detectors["training"] = detectors.pop("ahead")
        return data

    def export_tensors(self) -> dict[str, NDArray[Any]]:
        tensors = {f"{PREFIX}drift/{name}": array for name, array in self._drift.arrays.items()}
        for name, detector in self._detectors.items():
            tensors[f"{PREFIX}screen/{name}"] = np.frombuffer(detector.create_snapshot(), np.uint8)
        return tensors


def exclude_refit_anomalies(data: RoundData, config: ModelConfig, plan: RoundPlan) -> RoundData:
    """Check reread rows with a new detector: a raw source does not record quarantined labels."""
    if not any(is_read_raw(config, source) for source, _ in plan.list_source_spans()):
        return data
    return data.hold_out_examples(LabelAnomalyDetector(config).check_examples(data.examples))
