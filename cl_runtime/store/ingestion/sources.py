"""Selects the source that a model's rounds read: the raw source, or the row log."""

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.sources.base import Source
from cl_runtime.data.sources.factory import open_source
from cl_runtime.data.spans import SourceName
from cl_runtime.features.live.live_features import LiveFeatures
from cl_runtime.store.ingestion.row_log import RowLog
from cl_runtime.store.model_store import ModelStore


def open_training_source(store: ModelStore, config: ModelConfig, name: SourceName) -> Source | None:
    """Open the raw source or the row log. None for the history of a model that has none."""
    if name in store.sources:
        return store.sources[name]
    if name == "history" and config.data.history is None:
        return None
    if is_read_raw(config, name):
        return open_source(getattr(config.data, name), config, growing=name == "stream")
    return open_row_log(store, config, name)


def is_read_raw(config: ModelConfig, name: SourceName) -> bool:
    """Whether rounds read the source `name` directly, and not through the row log."""
    if name == "history":
        return not (config.features.live or config.fallback_name)
    return not config.uses_ingestion


def open_row_log(store: ModelStore, config: ModelConfig, name: SourceName) -> RowLog:
    schema = build_served_schema(config)
    for flag in (columns.CORRECTION, columns.QUARANTINED):
        schema = schema.append(pa.field(flag, pa.bool_()))
    return RowLog(store.blobs, name, schema)


def build_served_schema(config: ModelConfig) -> pa.Schema:
    """The schema of cleaned rows with their live values and the version that served them."""
    schema = columns.build_schema(config).append(pa.field(columns.VERSION, pa.int64()))
    if config.features.live:
        values = pa.list_(pa.float32(), LiveFeatures(config).width)
        schema = schema.append(pa.field(columns.LIVE, values))
    return schema
