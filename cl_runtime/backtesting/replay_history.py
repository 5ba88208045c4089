"""History indexed for replay: rows in event order, and the arrival of each label."""

import mmap
import tempfile
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.spans import Cursor, SourceName, Span
from cl_runtime.errors import ConfigError, DataError
from cl_runtime.features.examples import to_float_array, to_float_matrix
from cl_runtime.features.join.label_updates import apply_default_label, set_columns, to_bool_array
from cl_runtime.features.live.live_features import LiveFeatures
from cl_runtime.features.live.live_values import list_value_names
from cl_runtime.ingestion.history import HistoryFile

Positions = NDArray[np.intp]
"""Indices of rows in event order."""

POSITION = columns.OFFSET
"""The column in which a replayed row carries its position."""
LABEL_COLUMNS = [columns.LABEL, columns.LABEL_TIME, columns.WEIGHT, columns.QUARANTINED]
"""The columns that ingestion sets or changes."""
_RESIDENT_ROWS = 16_384
"""The mapped files' pages are released each time this many rows have been read."""


class ReplayHistory:
    """Features and live values stay in temporary files. Memory holds a few numbers for each row."""

    def __init__(self, config: ModelConfig, warmup: float) -> None:
        if not config.data.history:
            raise ConfigError("a backtest replays data.history, which is not set")
        self.config, self.has_event_time = config, bool(config.data.event_time)
        self._file, self._read_count = HistoryFile(config), 0
        rows = apply_default_label(self._file.rows, config.feedback)
        if not len(rows):
            raise DataError(f"{config.data.history} holds no rows")
        errors = rows[columns.ERROR].drop_null()
        self.first_rejection: str | None = errors[0].as_py() if len(errors) else None
        if len(errors) == len(rows):
            raise DataError(f"every row is rejected; the first: {self.first_rejection}")

        # A rejected row that has no time stays beside its neighbours in the input.
        times = to_float_array(
            pc.fill_null_backward(pc.fill_null_forward(rows[columns.EVENT_TIME]))
        )
        self.input_indices = times.argsort(kind="stable")
        """Each row's index in the input."""
        self.is_valid = to_bool_array(rows[columns.ERROR].is_null())[self.input_indices]
        self.is_labelled = (
            to_bool_array(rows[columns.LABEL].is_valid())[self.input_indices] & self.is_valid
        )
        self.times = (
            times[self.input_indices] if self.has_event_time else np.arange(len(rows), dtype=float)
        )
        """Event times, or positions if the config has no event time."""
        label_times = to_float_array(rows[columns.LABEL_TIME])[self.input_indices]
        self.label_times = np.fmax(self.times, label_times)
        """When each row's label is known, on the same clock."""
        following = self.times.searchsorted(self.label_times, "right")
        self.label_positions = np.where(np.isnan(label_times), np.arange(len(rows)) + 1, following)
        """The position of the first row whose prediction may depend on that label."""
        self.warmup_rows = int(warmup * len(rows))
        """The position of the first row after the warm-up."""
        self.fit_positions = np.flatnonzero(self.label_positions <= self.warmup_rows)
        """The rows of the first fit."""
        self.stream_positions = np.lexsort([self.label_times, self.label_positions])[
            len(self.fit_positions) :
        ]
        """The other rows, in the order in which their labels are known."""

        width = len(list_value_names(config)) if config.features.live else 0
        with tempfile.TemporaryFile() as file:
            file.truncate(8 * len(rows) * max(width, 1))
            self._mapping = mmap.mmap(file.fileno(), 0)
        arrays = np.ndarray((2, len(rows), width), np.float32, self._mapping)
        self.live_values, self._served_values = arrays
        self._has_served_values = np.zeros(len(rows), bool)

    def __len__(self) -> int:
        return len(self.times)

    def read(self, positions: Positions, as_served: bool = False) -> pa.Table:
        """These rows, with the live values that they are trained with, or were served with."""
        if self._read_count >= _RESIDENT_ROWS:
            self._read_count = 0
            self._file.release_pages()
            self._mapping.madvise(mmap.MADV_DONTNEED)
        self._read_count += len(positions)
        added = {POSITION: pa.array(positions)}
        if width := self.live_values.shape[1]:
            values = self.live_values[positions]
            if as_served and (differs := self._has_served_values[positions]).any():
                values[differs] = self._served_values[positions[differs]]
            added[columns.LIVE] = pa.FixedSizeListArray.from_arrays(values.ravel(), width)
        return set_columns(self._file.take(self.input_indices[positions]), added)

    def read_labels(self, positions: Positions) -> pa.Table:
        """POSITION and LABEL_COLUMNS of rows that bypass ingestion."""
        labels = self._file.rows.select(LABEL_COLUMNS[:-1]).take(self.input_indices[positions])
        labels = labels.append_column(columns.QUARANTINED, pa.repeat(False, len(labels)))
        return labels.add_column(0, POSITION, pa.array(positions))

    def save_live_values(self, rows: pa.Table) -> None:
        if width := self.live_values.shape[1]:
            self.live_values[rows[POSITION].to_numpy()] = to_float_matrix(rows[columns.LIVE], width)

    def save_served_values(self, positions: Positions, live: LiveFeatures) -> None:
        """Keep the values of rows that were served before a rollback, and ingested after it."""
        positions = positions[~self._has_served_values[positions]]
        self._served_values[positions] = live.compute_values(self.read(positions))
        self._has_served_values[positions] = True


class ReplaySource:
    """A `Source` of history's rows. Only the first `size` of them have arrived."""

    poll_interval = 0.0

    def __init__(self, history: ReplayHistory, name: SourceName, labels: pa.Table) -> None:
        """`labels` has POSITION and LABEL_COLUMNS for each row, in the order of arrival."""
        self._history, self._name, self.labels = history, name, labels.combine_chunks()
        self.positions: Positions = self.labels[POSITION].to_numpy()
        self.size = len(labels)

    def waiting(self, cursor: Cursor) -> list[Span]:
        start = cursor[self._name].offset if self._name in cursor else 0
        return [Span(partition=self._name, start=start, stop=self.size)] * (start < self.size)

    def take(self, waiting: Sequence[Span], limit: int) -> list[Span]:
        return [s.model_copy(update={"stop": min(s.stop, s.start + limit)}) for s in waiting]

    def read(self, spans: Sequence[Span]) -> pa.Table:
        labels = pa.concat_tables(self.labels.slice(span.start, span.size) for span in spans)
        rows = self._history.read(labels[POSITION].to_numpy())
        return set_columns(rows, {name: labels[name] for name in LABEL_COLUMNS})

    def committed(self, cursor: Cursor) -> None:
        """There is no broker to commit offsets to."""

    def close(self) -> None:
        """The history is shared, and stays open."""
