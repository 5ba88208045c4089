"""Cleaned rows: the Arrow schema to which records from files, Kafka and HTTP are converted.

A table of rows has every column of `build_schema(config)`, and one row for each record, valid or
not. A feature column's name is prefixed with its type, since one input column can have two uses.
"""

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.tasks import get_task

ID = "id"
EVENT_TIME = "event_time"
"""Seconds since 1970, UTC. Null when the config names no such column."""
LABEL_TIME = "label_time"
"""Null when the label is known right after its own row."""
LABEL = "label"
"""Of the task's `label_type`. Null when there is none."""
WEIGHT = "weight"
CENSORED = "censored"
ERROR = "error"
"""Why the record is rejected, starting with the field's name. Null for a valid record."""
PARTITION = "partition"
OFFSET = "offset"

# Columns that ingestion adds.
LIVE = "live"
"""Live feature values: a fixed-size list of float32."""
VERSION = "version"
"""The model version that served the row."""
QUARANTINED = "quarantined"
"""Whether the label is suspected to be corrupt, which excludes the row from training."""
CORRECTION = "correction"
"""The row was released before, with another label. It counts as reuse and is not evaluated."""


def get_numeric_name(column: str) -> str:
    return f"number:{column}"


def get_category_name(column: str) -> str:
    return f"category:{column}"


def get_vector_name(column: str) -> str:
    return f"vector:{column}"


def get_id_list_name(column: str) -> str:
    return f"ids:{column}"


def get_payload_name(kind: str, column: str) -> str:
    return f"{kind}:{column}"


def build_schema(config: ModelConfig) -> pa.Schema:
    return pa.unify_schemas([build_current_schema(each) for each in list_config_versions(config)])


def list_config_versions(config: ModelConfig) -> list[ModelConfig]:
    """`config`, followed by a copy for each of its `former_features`."""
    return [config] + [
        config.model_copy(update={"features": features, "former_features": ()})
        for features in config.former_features
    ]


def build_current_schema(config: ModelConfig) -> pa.Schema:
    features, live = config.features, config.features.live
    numbers = (*features.numeric, *(live.sums if live else ()))
    keys = (*(live.by if live else ()), *config.guards.columns, *config.feedback.key)
    keys += (config.segment.by,) if config.segment else ()
    sticky_keys = (config.rollout.sticky_key,) if config.rollout.sticky_key else ()
    return pa.schema(
        {
            ID: pa.string(),
            EVENT_TIME: pa.float64(),
            LABEL_TIME: pa.float64(),
            LABEL: get_task(config).label_type,
            WEIGHT: pa.float64(),
            CENSORED: pa.bool_(),
            ERROR: pa.string(),
            PARTITION: pa.string(),
            OFFSET: pa.int64(),
            **{get_numeric_name(c): pa.float64() for c in numbers},
            **{
                get_category_name(c): pa.string()
                for c in (*features.categorical, *keys, *sticky_keys)
            },
            **{get_vector_name(c): pa.list_(pa.float32()) for c in features.vectors},
            **{get_id_list_name(c): pa.list_(pa.string()) for c in features.id_lists},
            **{
                get_payload_name(kind, c): pa.string() if kind == "text" else pa.large_binary()
                for kind, names in features.payload_columns.items()
                for c in names
            },
        }
    )
