"""Rows packed into a few arrays: what models train on and predict from."""

import os
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.features.hashing import hash_columns, hash_strings
from cl_runtime.tasks import get_task

_HASH_VALUES = 16_384
"""Short columns are hashed together, up to this many values at once."""
_BLOCK_ROWS = 4000
"""Columns are transposed in blocks of this many rows, which fit the CPU cache."""
_THREADED_VALUES = 1 << 18
"""Record batches that average at least this many values are transposed in parallel."""
_thread_pool = ThreadPoolExecutor(min(os.cpu_count() or 1, 4), "pack")
NO_ID = 0
"""Pads a list of ids."""


@dataclass(frozen=True)
class Examples:
    """Model inputs, labels, weights and times, as arrays with one entry per row."""

    inputs: dict[str, NDArray[Any]]
    """`numbers` (n, d) float32, NaN where missing: numeric, then vectors, then live values.
    `categories` (n, c) and `id_lists` (n, lists, length): int64 hashes.
    If configured, `text`, `images` and `binary` (n, columns): str or bytes, empty if missing."""
    label: NDArray[np.float64]
    """From `Task.encode_labels`, such as an index into `classes`. NaN where there is none."""
    weight: NDArray[np.float64]
    event_time: NDArray[np.float64]
    """NaN without `data.event_time`."""
    label_time: NDArray[np.float64]
    """The event time, if the row has no label time."""
    classes: tuple[str, ...] = ()
    rows: pa.Table | None = None
    """The cleaned rows, kept so that a version with other features can pack them again."""

    def __len__(self) -> int:
        return len(self.label)

    def __getitem__(self, index: slice | NDArray[Any]) -> Self:
        rows = index
        if isinstance(index, np.ndarray) and index.dtype == np.bool_:
            rows = np.flatnonzero(index)

        def take_rows(array: NDArray[Any]) -> NDArray[Any]:
            return array[rows] if isinstance(rows, slice) else array.take(rows, axis=0)

        arrays = {f.name: getattr(self, f.name) for f in fields(self)}
        taken: dict[str, Any] = {
            k: take_rows(a) for k, a in arrays.items() if isinstance(a, np.ndarray)
        }
        if self.rows is not None:
            taken["rows"] = self.rows.take(np.arange(len(self))[index])
        return replace(self, inputs={k: take_rows(a) for k, a in self.inputs.items()}, **taken)


def pack_examples(rows: pa.Table, config: ModelConfig) -> Examples:
    """Pack cleaned rows, one example for each."""
    features, row_count = config.features, len(rows)
    categories = np.empty((row_count, len(features.categorical)), np.int64)
    group_size = max(_HASH_VALUES // max(row_count, 1), 1)
    for i in range(0, len(features.categorical) if row_count else 0, group_size):
        group = {
            name: rows[columns.get_category_name(name)]
            for name in features.categorical[i : i + group_size]
        }
        categories[:, i : i + group_size] = hash_columns(group).view(np.int64)
    id_lists = np.full(
        (row_count, len(features.id_lists), features.max_list_length), NO_ID, np.int64
    )
    for i, name in enumerate(features.id_lists):
        _fill_ids(id_lists[:, i], rows[columns.get_id_list_name(name)].combine_chunks(), name)

    label, classes = get_task(config).encode_labels(rows[columns.LABEL])
    event_time = to_float_array(rows[columns.EVENT_TIME])
    label_time = to_float_array(rows[columns.LABEL_TIME])
    return Examples(
        inputs={
            "numbers": _pack_numbers(rows, config),
            "categories": categories,
            "id_lists": id_lists,
            **{
                kind: _pack_payloads(rows, kind, names)
                for kind, names in features.payload_columns.items()
            },
        },
        label=label,
        weight=to_float_array(rows[columns.WEIGHT]),
        event_time=event_time,
        label_time=np.where(np.isnan(label_time), event_time, label_time),
        classes=classes,
        rows=rows if config.former_features else None,
    )


def to_float_array(column: pa.Array | pa.ChunkedArray) -> NDArray[np.float64]:
    """A numeric column as an array, with NaN for null."""
    return np.asarray(column.to_numpy(zero_copy_only=False), np.float64)


def _pack_numbers(rows: pa.Table, config: ModelConfig) -> NDArray[np.float32]:
    features = config.features
    matrices = [
        to_float_matrix(rows[columns.get_vector_name(c)], width)
        for c, width in features.vectors.items()
    ]
    if features.live:
        matrices.append(to_float_matrix(rows[columns.LIVE], rows[columns.LIVE].type.list_size))
    width = len(features.numeric)
    numbers = np.empty((len(rows), width + sum(part.shape[1] for part in matrices)), np.float32)
    batches = rows.select([columns.get_numeric_name(c) for c in features.numeric]).to_batches()
    output_slices = np.split(numbers[:, :width], np.cumsum([*map(len, batches)], dtype=int))
    is_parallel = len(rows) * width >= _THREADED_VALUES * max(len(batches), 2)
    list(
        (_thread_pool.map if is_parallel else map)(
            _transpose, batches if width else (), output_slices
        )
    )
    if matrices:
        np.concatenate(matrices, axis=1, out=numbers[:, width:])
    return numbers


def _transpose(batch: pa.RecordBatch, out: NDArray[np.float32]) -> None:
    arrays = [column.to_numpy(zero_copy_only=False) for column in batch.columns]
    for i in range(0, len(batch), _BLOCK_ROWS):
        out[i : i + _BLOCK_ROWS] = np.array([a[i : i + _BLOCK_ROWS] for a in arrays], np.float32).T


def _pack_payloads(rows: pa.Table, kind: str, names: tuple[str, ...]) -> NDArray[np.object_]:
    filled = [rows[columns.get_payload_name(kind, name)].fill_null("") for name in names]
    return np.stack([column.to_numpy() for column in filled], axis=1)


def to_float_matrix(column: pa.ChunkedArray, width: int) -> NDArray[np.float32]:
    """A column of lists as an array, with NaN for null."""
    lists = column.combine_chunks()
    values = lists.flatten().to_numpy(zero_copy_only=False).reshape(-1, width)
    if not lists.null_count:
        return np.asarray(values, np.float32)
    filled = np.full((len(lists), width), np.nan, np.float32)
    filled[lists.is_valid().to_numpy(zero_copy_only=False)] = values
    return filled


def _fill_ids(out: NDArray[np.int64], lists: pa.Array, salt: str) -> None:
    lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
    hashes = hash_strings(lists.flatten(), salt).view(np.int64)
    row_indices = np.repeat(np.arange(len(lists)), lengths)
    from_end = np.cumsum(lengths)[row_indices] - 1 - np.arange(len(row_indices))
    keep = from_end < out.shape[1]
    out[row_indices[keep], from_end[keep]] = hashes[keep]
