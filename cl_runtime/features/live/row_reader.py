"""Converts the columns that live features read into arrays."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.features.examples import to_float_array
from cl_runtime.features.hashing import hash_strings, mix_bits, to_float_keys
from cl_runtime.features.live.running_sums import Floats


class LiveRows(NamedTuple):
    """The event times, hashed keys and numeric features of a batch of rows."""

    times: Floats
    """Zero without `data.event_time`."""
    keys: Floats
    """`OVERALL_KEY`, and then one key for each column of `features.live.by`."""
    numbers: Floats

    def take(self, index: NDArray[np.bool_] | slice) -> "LiveRows":
        return LiveRows(*(array[index] for array in self))


class LiveRowReader:
    """Reads `LiveRows` from cleaned rows."""

    def __init__(
        self, config: ModelConfig, key_columns: tuple[str, ...], numeric_columns: tuple[str, ...]
    ) -> None:
        self._has_event_time = bool(config.data.event_time)
        self._key_columns = key_columns
        self._numeric_columns = numeric_columns
        self._salts = hash_strings(pa.array(key_columns, pa.string()))

    def read(self, rows: pa.Table, now: float) -> LiveRows:
        """`now` replaces a missing or out-of-range event time."""
        times, keys = np.zeros(len(rows)), np.zeros((len(rows), 1 + len(self._key_columns)))
        if self._has_event_time:
            times = to_float_array(rows[columns.EVENT_TIME])
            times = np.where(np.abs(times) < 1e17, times, now)
        if self._key_columns:
            chunks = [
                chunk
                for column in self._key_columns
                for chunk in rows[columns.get_category_name(column)].chunks
            ]
            hashes = hash_strings(pa.chunked_array(chunks, pa.string()))
            keys[:, 1:] = to_float_keys(
                mix_bits(hashes.reshape(len(self._salts), -1).T ^ self._salts)
            )
        return LiveRows(times, keys, read_numeric_columns(rows, self._numeric_columns))


def read_numeric_columns(rows: pa.Table, names: tuple[str, ...]) -> Floats:
    numbers = np.empty((len(rows), len(names)))
    for i, name in enumerate(names):
        numbers[:, i] = to_float_array(rows[columns.get_numeric_name(name)])
    return numbers
