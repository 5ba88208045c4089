"""Backfill of columns that were added to the config after the row log was written."""

import logging
from collections.abc import Sequence
from contextlib import closing

import pyarrow as pa
import pyarrow.compute as pc

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.sources.factory import open_source
from cl_runtime.data.spans import SourceName, Span
from cl_runtime.errors import DataError
from cl_runtime.features.join.label_updates import set_columns
from cl_runtime.store.ingestion.row_log import RowLog

logger = logging.getLogger(__name__)


def read_backfilled(
    row_log: RowLog, spans: Sequence[Span], config: ModelConfig, name: SourceName
) -> pa.Table:
    """Read `spans`, and fill added columns from the raw source where it still has the records."""
    rows, location = row_log.read(spans), getattr(config.data, name)
    common = set.intersection(
        *(
            {*columns.build_current_schema(each).names}
            for each in columns.list_config_versions(config)
        )
    )
    added = [
        c
        for c in columns.build_current_schema(config).names
        if c not in common and rows[c].null_count
    ]
    if not (added and location):
        return rows
    try:
        raw = _read_raw(location, config, row_log.read_origin(spans), growing=name == "stream")
    except DataError as error:
        logger.warning("%s: cannot backfill new columns of the %s: %s", config.name, name, error)
        return rows
    raw = raw.take(pc.index_in(_make_row_keys(rows), _make_row_keys(raw).combine_chunks()))
    if pc.any(pc.not_equal(raw[columns.LABEL], rows[columns.LABEL])).as_py():
        logger.warning("%s: no backfill: the labels in %s have changed", config.name, location)
        return rows
    return set_columns(rows, {column: pc.coalesce(rows[column], raw[column]) for column in added})


def _read_raw(
    location: str, config: ModelConfig, origin: Sequence[Span], growing: bool
) -> pa.Table:
    with closing(open_source(location, config, growing=growing)) as source:
        available = {span.partition: span for span in source.waiting({})}
        spans = [
            current.model_copy(
                update={"start": max(s.start, current.start), "stop": min(s.stop, current.stop)}
            )
            for s in origin
            if (current := available.get(s.partition))
        ]
        return source.read([span for span in spans if span.size > 0])


def _make_row_keys(rows: pa.Table) -> pa.ChunkedArray:
    offsets = rows[columns.OFFSET].cast(pa.string())
    return pc.binary_join_element_wise(rows[columns.PARTITION], offsets, ":")
