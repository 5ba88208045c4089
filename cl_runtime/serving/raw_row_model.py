"""Predict from raw rows with a portable checkpoint: the base of MLflow models and exports."""

import threading
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.data import rows as columns
from cl_runtime.data.clean import clean_records, clean_table
from cl_runtime.errors import DataError, UnavailableError
from cl_runtime.features.examples import Examples, pack_examples
from cl_runtime.learning.factory import load_predictor
from cl_runtime.store.checkpoints.portable import read_portable
from cl_runtime.store.ingestion.live_log import LiveFeatureFollower
from cl_runtime.store.model_store import ModelStore

type RawRows = pd.DataFrame | list[dict[str, Any]] | dict[str, Any]
"""A data frame, a list of records, a dict of columns, or one record."""


class RawRowModel:
    """Predicts as the server does. Live features are read from the store at each call."""

    def __init__(self, directory: Path) -> None:
        config, snapshot = read_portable(directory)
        self._config, self.predictor = config, load_predictor(config, snapshot)
        self._follower = (
            LiveFeatureFollower(ModelStore(config), config) if config.features.live else None
        )
        self._lock = threading.Lock()

    def predict(self, model_input: RawRows) -> NDArray[Any]:
        return np.array(self.predictor.compute_answers(self._build_examples(model_input)))

    def _build_examples(self, raw_rows: RawRows) -> Examples:
        rows = self._clean_rows(raw_rows)
        if (error_index := pc.index(rows[columns.ERROR].is_valid(), True).as_py()) >= 0:
            raise DataError(f"row {error_index}: {rows[columns.ERROR][error_index]}")
        if self._config.features.live:
            times = rows[columns.EVENT_TIME].fill_null(time.time())
            rows = rows.drop_columns(columns.EVENT_TIME).append_column(columns.EVENT_TIME, times)
            values = self._compute_live_values(rows)
            live_column = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            rows = rows.append_column(columns.LIVE, live_column)
        return pack_examples(rows, self._config)

    def _compute_live_values(self, rows: pa.Table) -> NDArray[np.float32]:
        assert self._follower
        with self._lock:
            self._follower.refresh()
        if not self._follower.is_ready:
            raise UnavailableError(f"the store at {self._config.store} has no live features")
        return self._follower.get_values(rows)

    def _clean_rows(self, raw_rows: RawRows) -> pa.Table:
        if not isinstance(raw_rows, pd.DataFrame):
            return clean_records(_convert_to_records(raw_rows), self._config)
        try:
            return clean_table(pa.Table.from_pandas(raw_rows, preserve_index=False), self._config)
        except (pa.ArrowException, OverflowError):  # A column of mixed types.
            records = raw_rows.astype(object).where(raw_rows.notna(), None).to_dict("records")
            return clean_records(records, self._config)


def _convert_to_records(raw_rows: Any) -> list[Any]:
    """A dict holds columns if all its values are lists, and is one record otherwise.

    >>> _convert_to_records({"x": np.array([1, 2])}), _convert_to_records({"x": 1, "v": [2]})
    ([{'x': 1}, {'x': 2}], [{'x': 1, 'v': [2]}])
    """
    raw_rows = _convert_to_builtin(raw_rows)
    if isinstance(raw_rows, list):
        return raw_rows
    if not (
        isinstance(raw_rows, dict)
        and raw_rows
        and all(isinstance(v, list) for v in raw_rows.values())
    ):
        return [raw_rows]
    lengths = {name: len(column) for name, column in raw_rows.items()}
    if len(set(lengths.values())) > 1:
        raise DataError(f"the columns must have equal lengths, got {lengths}")
    return [
        dict(zip(raw_rows, values, strict=True)) for values in zip(*raw_rows.values(), strict=True)
    ]


def _convert_to_builtin(value: Any) -> Any:
    """MLflow's scoring server wraps each JSON value, even a scalar or null, in a NumPy array."""
    if isinstance(value, np.ndarray | pd.Series):
        # `tolist` would turn a datetime64 into an integer that has lost its unit.
        value = (value.astype(str) if value.dtype.kind == "M" else value).tolist()
    if isinstance(value, dict):
        return {key: _convert_to_builtin(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_convert_to_builtin(item) for item in value]
    return None if value is pd.NA else value
