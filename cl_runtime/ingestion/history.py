"""Reads history in event order, also when it is larger than memory."""

import mmap
import tempfile
from collections.abc import Iterator
from contextlib import closing

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.sources.factory import open_source
from cl_runtime.features.live.live_features import argsort_by_event_time
from cl_runtime.ingestion.input_readers import STEP_ROWS

READ_ROWS = 65_536


class HistoryFile:
    """The cleaned rows of `data.history` in input order, mapped from a temporary file."""

    def __init__(self, config: ModelConfig) -> None:
        assert config.data.history is not None
        source = open_source(config.data.history, config, growing=False)
        size = config.features.limit_round_rows(READ_ROWS)
        with closing(source), tempfile.TemporaryFile() as file:
            with pa.ipc.new_stream(file, columns.build_schema(config)) as writer:
                for span in source.waiting({}):
                    for start in range(span.start, span.stop, size):
                        part = {"start": start, "stop": min(start + size, span.stop)}
                        writer.write_table(source.read([span.model_copy(update=part)]))
            file.flush()
            self._mapping = mmap.mmap(file.fileno(), 0)
        self.rows = pa.ipc.open_stream(pa.py_buffer(self._mapping)).read_all()
        self._batches = self.rows.to_batches()
        self._starts = np.cumsum([0, *map(len, self._batches)])

    def take(self, indices: NDArray[np.intp]) -> pa.Table:
        """Copy these rows. `Table.take` would first concatenate each whole column in memory."""
        distinct, order = np.unique(indices, return_inverse=True)
        boundaries = distinct.searchsorted(self._starts)
        if len(batch_indices := np.flatnonzero(np.diff(boundaries))) == 1:
            rows = self._batches[batch_indices[0]].take(indices - self._starts[batch_indices[0]])
            return pa.Table.from_batches([rows])
        parts = [
            self._batches[i].take(distinct[boundaries[i] : boundaries[i + 1]] - self._starts[i])
            for i in batch_indices
        ]
        return pa.Table.from_batches(parts, self.rows.schema).take(order)

    def release_pages(self) -> None:
        """Drop the pages that have been read from the process's resident memory."""
        self._mapping.madvise(mmap.MADV_DONTNEED)


def read_ordered_history(config: ModelConfig) -> Iterator[pa.Table]:
    """Yield history in event order. Only the row indices are held in memory."""
    file = HistoryFile(config)
    order = argsort_by_event_time(file.rows)
    for start in range(0, len(order), STEP_ROWS):
        file.release_pages()
        yield file.take(order[start : start + STEP_ROWS])
