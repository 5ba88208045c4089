"""Write history as shuffled Parquet shards, holding about one shard in memory.

Each row draws a random key. Runs sorted by key are spilled to disk, and a shard is one range of
keys from every run.
"""

import logging
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from crc32c import crc32c
from pydantic import BaseModel

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows, s3
from cl_runtime.data.input_columns import to_input_columns
from cl_runtime.data.sources.factory import open_source
from cl_runtime.data.spans import Span
from cl_runtime.errors import ConfigError, DataError

logger = logging.getLogger(__name__)

MANIFEST_NAME = "_manifest.json"
ROW_GROUP_SIZE = 32_768
_SORT_KEY = "\0key"


class Shard(BaseModel):
    """The manifest's entry for one shard file."""

    name: str
    rows: int
    bytes: int
    crc32c: int


class ShardManifest(BaseModel):
    """The result of `write_shards`, also stored as `_manifest.json`."""

    source: str
    seed: int
    columns: list[str] = []
    rows: int = 0
    rejected: int = 0
    reasons: list[str] = []
    """The errors of the first rejected records, with their partitions and offsets."""
    shards: list[Shard] = []


def write_shards(
    config: ModelConfig, destination: str | Path, *, shard_mb: float = 256, seed: int = 0
) -> ShardManifest:
    """Shuffle `data.history` to an empty directory or s3:// prefix. `shard_mb` is uncompressed."""
    if not (history := config.data.history):
        raise ConfigError("data.history is missing: there is nothing to shard")
    if not 0 < shard_mb <= 2000:
        raise ConfigError(f"shard_mb must be in (0, 2000], got {shard_mb}")
    if seed < 0:
        raise ConfigError(f"seed must be non-negative, got {seed}")
    target = str(destination) if "://" in str(destination) else str(Path(destination).resolve())
    if (target.rstrip("/") + "/").startswith(history.rstrip("/") + "/"):
        raise ConfigError(f"{target} is inside data.history, which would then hold each row twice")
    manifest = ShardManifest(source=history, seed=seed)
    with _open_destination(target) as (temp_dir, publish):
        chunks = _read_valid_rows(config, history, shard_mb * 1e6 / 2, manifest)
        schema = _spill_sorted_runs(chunks, temp_dir / "runs", np.random.default_rng(seed))
        if not manifest.rows:
            raise DataError(f"{history} has no usable row: {'; '.join(manifest.reasons[:3])}")
        manifest.columns = schema.names
        with pa.memory_map(str(temp_dir / "runs")) as spilled:
            runs = list(pa.ipc.open_stream(spilled))
            size = sum(run.drop_columns([_SORT_KEY]).nbytes for run in runs)
            count = min(math.ceil(size / (shard_mb * 1e6)), manifest.rows)
            for index in range(count):
                table = _merge_key_range(runs, index / count, (index + 1) / count).cast(schema)
                name = f"shard-{index:05}-of-{count:05}.parquet"
                manifest.shards.append(_write_shard(table, temp_dir / name))
                publish(temp_dir / name)
                logger.info("Wrote shard %d of %d", index + 1, count)
        (temp_dir / MANIFEST_NAME).write_text(manifest.model_dump_json(indent=2))
        publish(temp_dir / MANIFEST_NAME)
    return manifest


def _read_valid_rows(
    config: ModelConfig, history: str, chunk_bytes: float, manifest: ShardManifest
) -> Iterator[pa.Table]:
    with closing(open_source(history, config, growing=False)) as source:
        remaining, limit = source.waiting({}), 1024
        total = sum(span.size for span in remaining)
        while spans := source.take(remaining, limit):
            table, remaining = source.read(spans), _get_remaining_spans(remaining, spans)
            invalid = table.filter(table[rows.ERROR].is_valid())
            manifest.rejected += len(invalid)
            manifest.rows += len(table) - len(invalid)
            for row in invalid[: 20 - len(manifest.reasons)].to_pylist():
                location = f"{row[rows.PARTITION]}, offset {row[rows.OFFSET]}"
                manifest.reasons.append(f"{location}: {row[rows.ERROR]}")
            yield pa.table(to_input_columns(table.filter(table[rows.ERROR].is_null()), config))
            limit = max(min(int(chunk_bytes * len(table) / max(table.nbytes, 1)), 8 * limit), 1024)
            logger.info("Read %s/%s rows", f"{manifest.rows + manifest.rejected:,}", f"{total:,}")


def _get_remaining_spans(waiting: list[Span], taken: list[Span]) -> list[Span]:
    stops = {span.partition: span.stop for span in taken}
    advanced = (
        span.model_copy(update={"start": stops[span.partition]})
        if span.partition in stops
        else span
        for span in waiting
    )
    return [span for span in advanced if span.size]


def _spill_sorted_runs(
    chunks: Iterator[pa.Table], path: Path, rng: np.random.Generator
) -> pa.Schema:
    """Returns the output schema, with float32 wherever that is lossless."""
    writer, schema, unchanged = None, pa.schema([]), set()
    with path.open("wb") as file:
        for table in chunks:
            schema = table.schema
            for name in schema.names:
                if name not in unchanged and not _fits_float32(table[name]):
                    unchanged.add(name)
            keys = rng.random(len(table))
            run = table.append_column(_SORT_KEY, pa.array(keys)).take(np.argsort(keys))
            writer = writer or pa.ipc.new_stream(file, run.schema)
            writer.write_table(run.combine_chunks())
        if writer:
            writer.close()
    return pa.schema(f if f.name in unchanged else f.with_type(pa.float32()) for f in schema)


def _fits_float32(column: pa.ChunkedArray) -> bool:
    return column.type == pa.float64() and column.cast(pa.float32()).cast(column.type) == column


def _merge_key_range(runs: list[pa.RecordBatch], low: float, high: float) -> pa.Table:
    parts = [run[slice(*np.searchsorted(run[_SORT_KEY].to_numpy(), [low, high]))] for run in runs]
    return pa.Table.from_batches(parts).sort_by(_SORT_KEY).drop_columns([_SORT_KEY])


def _write_shard(table: pa.Table, path: Path) -> Shard:
    string_columns = [field.name for field in table.schema if field.type == pa.string()]
    pq.write_table(
        table,
        path,
        ROW_GROUP_SIZE,
        compression="lz4",
        use_dictionary=string_columns,
        write_page_checksum=True,
    )
    content = path.read_bytes()
    return Shard(name=path.name, rows=len(table), bytes=len(content), crc32c=crc32c(content))


@contextmanager
def _open_destination(target: str) -> Iterator[tuple[Path, Callable[[Path], None]]]:
    """Yield a temporary directory, and a function that moves a file from it to `target`."""
    not_empty_error = ConfigError(f"the destination {target} is not empty")
    try:
        if target.startswith("s3://"):
            bucket, prefix = s3.split_url(target.rstrip("/") + "/")
            with s3.translate_errors(target), tempfile.TemporaryDirectory() as temp_dir:
                client = s3.create_boto_client()
                if client.list_objects_v2(Bucket=bucket, Prefix=prefix, MaxKeys=1).get("Contents"):
                    raise not_empty_error

                def upload(path: Path) -> None:
                    with path.open("rb") as body:
                        client.put_object(Bucket=bucket, Key=prefix + path.name, Body=body)
                    path.unlink()

                yield Path(temp_dir), upload
        elif "://" in target:
            raise ConfigError(f"destination must be a directory or an s3:// prefix, got {target}")
        else:
            os.makedirs(target, exist_ok=True)
            if os.listdir(target):
                raise not_empty_error
            with tempfile.TemporaryDirectory(prefix=".", dir=target) as temp_dir:
                yield (Path(temp_dir), lambda path: os.replace(path, Path(target, path.name)))
    except OSError as error:
        raise DataError(f"cannot write shards to {target}: {error}") from None
