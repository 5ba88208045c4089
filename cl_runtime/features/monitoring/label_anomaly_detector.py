"""Quarantines labels that have become inverted or constant, before anything learns from them.

Labels are evaluated in fixed-size windows, and a window's verdict applies from the next window on.
So a row's verdict depends only on earlier rows, however they are batched.
"""

import math
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import safetensors.numpy
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.features.examples import Examples, pack_examples
from cl_runtime.features.monitoring.label_scorer import Floats, LabelScorer, ScoredWindow
from cl_runtime.storage_format import Record
from cl_runtime.tasks import get_task
from cl_runtime.tasks.monitoring import BUCKET_COUNT

WINDOW_SIZE = 64
MAX_SUSPECT_LABELS = 2048
"""The maximum number of labels before a quarantine that are reported as suspect."""
_WARMUP_WINDOWS = 8
_SAMPLING_START_WINDOWS, _SAMPLING_INTERVAL = 512, 4
"""After this many trusted windows, one window per interval is scored while there is no anomaly."""
_BASELINE_WINDOWS = 200
_CUSUM_THRESHOLD = 12.0
"""The log likelihood ratio at which labels are considered inverted."""
_MAX_CUSUM_STEP = 4.0
_MIN_RUN_LENGTH = 256
_MIN_RUN_SURPRISAL = 40.0


class DetectorState(Record):
    """The detector's state, apart from its arrays. The field names are stored."""

    screened: int = 0
    """The number of labels in completed windows."""
    hold: str | None = None
    """The reason for the current quarantine."""
    suspect_from: int = 0
    trusted: int = 0
    """The number of non-constant windows that the scorer has learned."""
    skill: float = 0
    """The running mean of the scorer's agreement with a window."""
    suspicion: float = 0
    """The CUSUM statistic for inversion."""
    calm_at: int = 0
    """The label count at which the CUSUM statistic was last zero."""
    run: int = 0
    """The number of consecutive labels with the value `run_label`."""
    run_label: float = 0
    longest_runs: dict[int, int] = {}
    numbers: tuple[str, ...] = ()
    """The numeric and vector columns that the scorer's weights refer to."""


def is_labelled(rows: pa.Table) -> NDArray[np.bool_]:
    """Which cleaned rows have a label and are not rejected."""
    return np.asarray(pc.and_(rows[columns.LABEL].is_valid(), rows[columns.ERROR].is_null()), bool)


class LabelAnomalyDetector:
    """Detects inverted, swapped and constant labels, in ingestion or in a training worker."""

    _state: DetectorState
    _scorer: LabelScorer

    def __init__(self, config: ModelConfig, snapshot: bytes | None = None) -> None:
        features = config.features.model_copy(update={"live": None})
        self._config = config.model_copy(update={"features": features})
        self._monitoring = get_task(config).create_monitoring()
        self._output_count = self._monitoring.output_count
        self._numeric_count = len(features.numeric) + sum(features.vectors.values())
        id_count = len(features.categorical) + len(features.id_lists) * features.max_list_length
        self._pending: dict[str, NDArray[Any]] = {
            "numbers": np.empty((0, self._numeric_count), np.float32),
            "ids": np.empty((0, id_count), np.int64),
            "labels": np.empty(0),
        }
        self.suspect_ranges: list[range] = []
        """For each quarantine that the last call started, the indices of its suspect labels."""
        self._reset(0)
        if snapshot is not None and config.guards.labels:
            self._restore(safetensors.numpy.load(snapshot))

    @property
    def quarantine_reason(self) -> str | None:
        """The reason for the current quarantine, or None."""
        return self._state.hold

    @property
    def label_count(self) -> int:
        """The number of labels checked so far."""
        return self._state.screened + len(self._pending["labels"])

    def check_rows(self, rows: pa.Table) -> NDArray[np.bool_]:
        """The mask of cleaned `rows` to quarantine. They must be in label arrival order."""
        quarantined = np.zeros(len(rows), bool)
        labelled = is_labelled(rows)
        self.suspect_ranges = []
        if self._config.guards.labels and labelled.any():
            examples = pack_examples(
                rows if labelled.all() else rows.filter(labelled), self._config
            )
            quarantined[labelled] = self.check_examples(examples)
        return quarantined

    def check_examples(self, examples: Examples) -> NDArray[np.bool_]:
        """Like `check_rows`, for examples that all have a label. Live values are ignored."""
        self.suspect_ranges = []
        if not self._config.guards.labels or not len(examples):
            return np.zeros(len(examples), bool)
        new = self._extract_arrays(examples)
        joined = {name: np.concatenate([old, new[name]]) for name, old in self._pending.items()}
        count, verdicts = len(joined["labels"]), [self.quarantine_reason is not None]
        end = count - count % WINDOW_SIZE
        spreads = np.ptp(joined["labels"][:end].reshape(-1, WINDOW_SIZE), axis=1)
        for start, is_varied in zip(
            range(0, end, WINDOW_SIZE), (spreads > 0).tolist(), strict=True
        ):
            self._state.screened += WINDOW_SIZE
            if not is_varied or self._should_score_window():
                arrays = {
                    name: array[start : start + WINDOW_SIZE] for name, array in joined.items()
                }
                self._evaluate_window(is_varied, **arrays)
            verdicts.append(self.quarantine_reason is not None)
        quarantined = np.repeat(verdicts, WINDOW_SIZE)[len(self._pending["labels"]) : count]
        self._pending = {name: array[end:].copy() for name, array in joined.items()}
        return quarantined

    def accept_labels(self) -> None:
        """End any quarantine, and learn a new baseline from the following labels."""
        self._reset(self._state.screened)

    def create_snapshot(self) -> bytes:
        state = np.frombuffer(self._state.model_dump_json(by_alias=True).encode(), np.uint8)
        return safetensors.numpy.save(self._get_tensors() | {"record": state})

    def _get_tensors(self) -> dict[str, NDArray[Any]]:
        statistics = {"counts": self._counts, "links": self._recent_agreement}
        return self._scorer.arrays | self._pending | statistics

    def _restore(self, saved: dict[str, NDArray[Any]]) -> None:
        state = DetectorState.model_validate_json(saved["record"].tobytes())
        shapes_match = all(
            saved[name].shape[1:] == array.shape[1:] for name, array in self._get_tensors().items()
        )
        if not shapes_match or state.numbers != self._state.numbers:
            return  # the features have changed
        self._state = state
        self._scorer.arrays = {name: saved[name].copy() for name in self._scorer.arrays}
        self._pending = {name: saved[name] for name in self._pending}
        self._counts, self._recent_agreement = saved["counts"], saved["links"]

    def _reset(self, label_count: int) -> None:
        numbers = (*self._config.features.numeric, *self._config.features.vectors)
        self._state = DetectorState(screened=label_count, calm_at=label_count, numbers=numbers)
        self._scorer = LabelScorer(self._numeric_count, self._output_count)
        self._counts = np.zeros(BUCKET_COUNT)
        self._recent_agreement = np.zeros((self._output_count, self._output_count))

    def _extract_arrays(self, examples: Examples) -> dict[str, NDArray[Any]]:
        inputs, labels = examples.inputs, examples.label
        ids = np.hstack([inputs["categories"], inputs["id_lists"].reshape(len(labels), -1)])
        return {
            "numbers": inputs["numbers"][:, : self._numeric_count],
            "ids": ids,
            "labels": self._monitoring.encode_labels(labels, examples.classes),
        }

    def _should_score_window(self) -> bool:
        state = self._state
        is_stable = state.trusted >= _SAMPLING_START_WINDOWS and not (state.suspicion or state.run)
        return not is_stable or not state.screened % (_SAMPLING_INTERVAL * WINDOW_SIZE)

    def _evaluate_window(
        self, is_varied: bool, numbers: Floats, ids: NDArray[np.int64], labels: Floats
    ) -> None:
        state, buckets = self._state, self._monitoring.to_buckets(labels)
        is_constant = self._update_run(None if is_varied else float(labels[0]), int(buckets[0]))
        step, window, agreement = 0.0, None, 0.0
        if self._output_count > 1 and not state.hold and np.mean(self._counts[buckets] == 0) > 0.05:
            state.skill = 0  # A new class displaces others without a swap.
        if is_varied:
            targets = self._monitoring.to_targets(labels, buckets)
            window = self._scorer.score_window(numbers.astype(np.float64), ids, targets)
            agreement, step = self._compute_evidence(window, labels)
        if state.trusted >= _WARMUP_WINDOWS:
            step += _CUSUM_THRESHOLD * self._monitoring.detect_inversion(labels, self._counts)
        step = max(-_MAX_CUSUM_STEP, min(step, _MAX_CUSUM_STEP))
        was_inverted = state.hold is not None and state.suspicion > 0
        state.suspicion = max(0, min(state.suspicion + step, _CUSUM_THRESHOLD))
        if not state.suspicion:
            state.calm_at = state.screened
        if state.suspicion >= _CUSUM_THRESHOLD or (was_inverted and state.suspicion):
            # Estimating the permutation of swapped classes takes a few windows.
            verb, lag = ("swapped", 4 * WINDOW_SIZE) if self._output_count > 1 else ("inverted", 0)
            self._start_quarantine(f"the labels look {verb}", state.calm_at - lag)
        elif is_constant:
            self._start_quarantine("the labels are all the same", state.screened - state.run)
        else:
            state.hold = None
        if state.hold or state.suspicion or not (window or self._is_run_plausible(int(buckets[0]))):
            return
        self._counts = self._counts * (1 - 1e-3) + np.bincount(buckets, minlength=BUCKET_COUNT)
        if window:
            self._scorer.learn_window(window)
            state.trusted += 1
            state.skill += (agreement - state.skill) / min(1 + state.trusted / 3, _BASELINE_WINDOWS)

    def _start_quarantine(self, reason: str, start_index: int) -> None:
        state = self._state
        if state.hold is None:
            state.hold = reason
            state.suspect_from = max(
                start_index - WINDOW_SIZE, state.screened - MAX_SUSPECT_LABELS, 0
            )
            self.suspect_ranges.append(range(state.suspect_from, state.screened))

    def _compute_surprisal(self, bucket: int) -> float:
        return -math.log((self._counts[bucket] + 1) / (self._counts.sum() + 2))

    def _is_run_plausible(self, bucket: int) -> bool:
        """Whether the current run of one label is short enough to count toward its frequency."""
        state = self._state
        return state.trusted < _WARMUP_WINDOWS or state.run * self._compute_surprisal(bucket) < 10

    def _update_run(self, label: float | None, bucket: int) -> bool:
        """Whether the run of `label` is far longer than its frequency and earlier runs explain."""
        state = self._state
        if state.run and label != state.run_label:
            if not state.hold:
                previous = int(self._monitoring.to_buckets(np.array([state.run_label]))[0])
                state.longest_runs[previous] = max(state.longest_runs.get(previous, 0), state.run)
            state.run = 0
        if label is None:
            return False
        state.run, state.run_label = state.run + WINDOW_SIZE, label
        return (
            state.trusted >= _WARMUP_WINDOWS
            and state.run >= max(_MIN_RUN_LENGTH, 4 * state.longest_runs.get(bucket, 0))
            and state.run * self._compute_surprisal(bucket) >= _MIN_RUN_SURPRISAL
        )

    def _compute_evidence(self, window: ScoredWindow, labels: Floats) -> tuple[float, float]:
        """The window's agreement with the scorer, and its log likelihood ratio for inversion.

        Inversion negates the agreement and keeps its magnitude. A rotation of the decision boundary
        reduces the magnitude.
        """
        state, matrix = self._state, window.compute_agreement()
        agreement, baseline = float(matrix.trace()), state.skill
        inverted_agreement, required_fraction = -agreement, 0.75
        if self._output_count > 1:  # Pair each class with its recently best-matching output.
            outputs = self._recent_agreement.argmax(axis=0)
            inverted_agreement = float(matrix[outputs, range(self._output_count)].sum())
            self._recent_agreement = 0.7 * self._recent_agreement + matrix
        if state.trusted < _WARMUP_WINDOWS or baseline < 0.5:
            return agreement, -1
        if state.hold or self._monitoring.is_base_rate_mirrored(labels, self._counts):
            required_fraction = 0.2
        margin = min(inverted_agreement - required_fraction * baseline, 0.6 * baseline - agreement)
        return agreement, 2 * (1 - required_fraction) * baseline * margin
