"""Chunks (immutable safetensors files, named by timestamp and checksum) and manifests."""

import json
import re
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray
from xxhash import xxh3_128_hexdigest

from cl_runtime.errors import CorruptError
from cl_runtime.storage_format import Record
from cl_runtime.store.blobs.blob_store import BlobStore

PREFIX = "checkpoints/"
HEAD = ""
"""A placeholder for the id of the manifest's own chunk, which depends on the manifest."""

Arrays = dict[str, NDArray[Any]]


class TensorLayout(Record):
    """The shape of a tensor, and the chunks that hold it."""

    shape: tuple[int, ...]
    chunks: list[str]
    """The first holds the whole tensor, and each further one a patch of its rows."""


class CheckpointManifest(Record):
    """The layout of each tensor of a checkpoint, and the snapshot's metadata."""

    tensors: dict[str, TensorLayout]
    meta: dict[str, Any]

    @property
    def chunks(self) -> set[str]:
        return {chunk for layout in self.tensors.values() for chunk in layout.chunks}


def get_key(chunk: str) -> str:
    return f"{PREFIX}{chunk}.safetensors"


def is_chunk_key(key: str) -> bool:
    return bool(re.search(r"(^|/)\d{16}-[0-9a-f]{32}\.safetensors$", key))


def get_timestamp(chunk: str) -> int:
    """The start of the chunk's save, in microseconds since the Unix epoch."""
    return int(chunk.partition("-")[0])


def encode(
    arrays: Arrays, timestamp: int, manifest: CheckpointManifest | None = None
) -> tuple[str, bytes]:
    metadata = {"manifest": json.dumps(manifest.model_dump(by_alias=True))} if manifest else None
    data = safetensors.numpy.save(arrays, metadata)
    return f"{timestamp:016}-{xxh3_128_hexdigest(data)}", data


def read(blobs: BlobStore, chunk: str) -> bytes:
    data = blobs.get(get_key(chunk))
    if data is None:
        raise CorruptError(
            f"{blobs.location}/{get_key(chunk)} is missing: it was lost, or has expired"
        )
    if xxh3_128_hexdigest(data) != chunk.partition("-")[2]:
        raise CorruptError(f"{blobs.location}/{get_key(chunk)} fails its checksum")
    return data


def parse_manifest(chunk: str, data: bytes) -> CheckpointManifest:
    """Parse the header directly, because safetensors reads metadata only from a path."""
    header = json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])
    manifest = CheckpointManifest.model_validate_json(header["__metadata__"]["manifest"])
    for layout in manifest.tensors.values():
        layout.chunks = [name or chunk for name in layout.chunks]
    return manifest
