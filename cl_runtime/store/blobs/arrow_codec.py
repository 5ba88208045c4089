"""The encoding of ingestion's blobs: named Arrow tables or plain bytes, with a checksum."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pyarrow as pa
from xxhash import xxh3_64_digest

from cl_runtime.errors import CorruptError
from cl_runtime.store.blobs.blob_store import BlobStore

_CHECKSUM_BYTES = 8
_MAX_CONCURRENT_REQUESTS = 16


def add_checksum(data: bytes | memoryview) -> bytes:
    return xxh3_64_digest(data) + data


def verify_checksum(blob: bytes, location: str) -> bytes:
    if xxh3_64_digest(data := blob[_CHECKSUM_BYTES:]) != blob[:_CHECKSUM_BYTES]:
        raise CorruptError(f"{location} fails its checksum")
    return data


def encode_tables(tables: Mapping[str, pa.Table], compression: str | None = None) -> bytes:
    """Concatenate one Arrow IPC stream per table, with the table's name in its schema."""
    sink, options = pa.BufferOutputStream(), pa.ipc.IpcWriteOptions(compression=compression)
    for name, table in tables.items():
        table = table.replace_schema_metadata({"name": name}).combine_chunks()
        with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
            writer.write_table(table)
    return add_checksum(memoryview(sink.getvalue()))


def decode_tables(blob: bytes, location: str) -> dict[str, pa.Table]:
    source, tables = pa.BufferReader(verify_checksum(blob, location)), {}
    while source.tell() < source.size():
        table = pa.ipc.open_stream(source).read_all()
        tables[table.schema.metadata[b"name"].decode()] = table.replace_schema_metadata()
    return tables


def load_tables(blobs: BlobStore, key: str) -> dict[str, pa.Table]:
    return decode_tables(*_fetch_blob(blobs, key))


def load_bytes(blobs: BlobStore, key: str) -> bytes:
    return verify_checksum(*_fetch_blob(blobs, key))


def load_concurrently[T](
    read: Callable[[BlobStore, str], T], blobs: BlobStore, keys: Sequence[str]
) -> Iterator[T]:
    """Yield `read(blobs, key)` for each of `keys` in order, with concurrent requests."""
    with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
        yield from (pool.map if len(keys) > 2 else map)(partial(read, blobs), keys)


def conform_to_schema(rows: pa.Table, schema: pa.Schema) -> pa.Table:
    """Return exactly the columns of `schema`. A missing one, or one of another type, is null."""
    if rows.schema == schema:
        return rows
    existing = dict(zip(rows.column_names, rows.columns, strict=True))
    columns = [
        column
        if (column := existing.get(field.name)) is not None and column.type == field.type
        else pa.nulls(len(rows), field.type)
        for field in schema
    ]
    return pa.table(columns, schema=schema)


def _fetch_blob(blobs: BlobStore, key: str) -> tuple[bytes, str]:
    location = f"{blobs.location}/{key}"
    if (blob := blobs.get(key)) is None:
        raise CorruptError(f"{location} is missing")
    return blob, location
