"""The archive: Parquet shards of ingested rows, under the user's column names."""

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import get_cleaner
from cl_runtime.data.input_columns import to_input_columns, to_input_values
from cl_runtime.data.request_counts import get_model_location
from cl_runtime.data.spans import Span
from cl_runtime.features.live.live_values import list_value_names
from cl_runtime.store.blobs.blob_store import open_blob_store
from cl_runtime.store.ingestion.ingestion_state import IngestionState
from cl_runtime.store.ingestion.row_log import BLOCK_ROWS, PARTITION, RowLog

SHARD_BYTES = 256 << 20
_METADATA_COLUMNS = (
    columns.PARTITION,
    columns.OFFSET,
    columns.VERSION,
    columns.ID,
    columns.EVENT_TIME,
)


def to_archive_columns(rows: pa.Table, config: ModelConfig) -> pa.Table:
    """Invert cleaning. The names of the runtime's own columns start with `cl_` or `live:`."""
    fields, output = get_cleaner(config).fields, to_input_columns(rows, config)
    for target in _METADATA_COLUMNS:
        if target not in fields and rows[target].null_count < len(rows):
            output[f"cl_{target}"] = to_input_values(rows, target, config)
    for index, name in enumerate(list_live_columns(config)):
        output[name] = pc.list_element(rows[columns.LIVE], index)
    return pa.table(output)


def list_live_columns(config: ModelConfig) -> list[str]:
    return [f"live:{name}" for name in list_value_names(config)]


def encode_parquet(rows: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(rows, sink, row_group_size=BLOCK_ROWS, compression="zstd")
    return bytes(sink.getvalue())


def get_shard_row_count(config: ModelConfig) -> int:
    """The row count of a full shard, limited so that about SHARD_BYTES are held in memory."""
    features = config.features
    value_count = len(features.columns) + sum(features.vectors.values())
    value_count += len(features.id_lists) * features.max_list_length
    return max(
        BLOCK_ROWS,
        SHARD_BYTES
        // (1024 + 8 * value_count + features.max_payload_bytes)
        // BLOCK_ROWS
        * BLOCK_ROWS,
    )


def write_shard(config: ModelConfig, row_log: RowLog, state: IngestionState) -> None:
    """Write the next shard. Rejected rows are omitted, and quarantined labels become null."""
    assert config.archive is not None
    start, stop = state.archived, state.archiving
    rows = row_log.read([Span(partition=PARTITION, start=start, stop=stop)])
    rows = rows.filter(rows[columns.ERROR].is_null())
    label = pc.if_else(rows[columns.QUARANTINED].fill_null(False), None, rows[columns.LABEL])
    rows = rows.set_column(rows.schema.get_field_index(columns.LABEL), columns.LABEL, label)
    name = f"{config.name}-{state.created_at_microseconds}-{start:015}-{stop:015}.parquet"
    if len(rows):
        open_blob_store(config.archive, get_model_location(config)).put(
            name, encode_parquet(to_archive_columns(rows, config))
        )
