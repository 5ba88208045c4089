"""Incremental checkpoints: a save writes only what changed since the previous one."""

import threading
import time
from collections import defaultdict, deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from cl_runtime.storage_format import upgrade_array_name
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.checkpoints import chunks, patches
from cl_runtime.store.checkpoints.chunks import HEAD, Arrays, CheckpointManifest, TensorLayout
from cl_runtime.store.checkpoints.patches import RowIndexes
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot

_OWN_CHUNK_BYTES = 4 << 20
"""A tensor or patch of at least this many bytes gets its own chunk."""
_MAX_CONCURRENT_REQUESTS = 4


@dataclass
class _StoredTensor:
    """A tensor, the chunks that hold it, and the row indexes of each patch chunk."""

    array: NDArray[Any]
    chunks: list[str] = field(default_factory=list)
    patches: list[RowIndexes] = field(default_factory=list)


class CheckpointStore:
    """Saves and loads snapshots as chunks.

    A checkpoint's id is that of its head chunk, which holds the manifest and the small model
    tensors. One thread may save while others load. Snapshots share their arrays with this object
    and with each other, so the arrays must not be modified.
    """

    def __init__(
        self, blobs: BlobStore, get_committed: Callable[[], str | None] = lambda: None
    ) -> None:
        self._blobs, self._get_committed = blobs, get_committed
        self._save_lock = threading.Lock()
        self._previous: dict[str, _StoredTensor] = {}
        self._timestamp = 0
        self._is_base_own_save = False
        self._recent_chunks: deque[dict[str, Arrays]] = deque(maxlen=2)

    def save(self, snapshot: Snapshot) -> str:
        """Durably write the difference from the last save or full load, and return the id."""
        with self._save_lock:
            timestamp = self._allocate_timestamp()
            stored: dict[str, _StoredTensor] = {}
            groups: dict[str, dict[str, Arrays]] = defaultdict(dict)
            for name, array in snapshot.tensors.items():
                array = np.asarray(array, order="C")
                stored[name], arrays = _diff_tensor(name, array, self._previous.get(name))
                if arrays:
                    groups[_select_group(name, arrays)][name] = arrays
            checkpoint = self._write_chunks(groups, stored, snapshot.meta, timestamp)
            self._previous, self._timestamp, self._is_base_own_save = stored, timestamp, True
            return checkpoint

    def load(self, checkpoint: str, prefix: str = "") -> Snapshot:
        """The tensors whose names start with `prefix`, bit for bit. Raises CorruptError."""
        head = chunks.read(self._blobs, checkpoint)
        manifest = chunks.parse_manifest(checkpoint, head)
        names = {name: upgrade_array_name(name, manifest.meta) for name in manifest.tensors}
        manifest.tensors = {
            n: t for n, t in manifest.tensors.items() if names[n].startswith(prefix)
        }
        loaded = {
            name: arrays for load in self._recent_chunks.copy() for name, arrays in load.items()
        }
        loaded[checkpoint] = safetensors.numpy.load(head)
        if missing := list(manifest.chunks - loaded.keys()):
            with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
                loaded.update(zip(missing, pool.map(self._read_chunk, missing), strict=True))
        stored = {name: _assemble_tensor(name, t, loaded) for name, t in manifest.tensors.items()}
        if prefix:
            self._recent_chunks.append({name: loaded[name] for name in manifest.chunks})
        else:
            with self._save_lock:
                self._previous, self._timestamp = stored, chunks.get_timestamp(checkpoint)
                self._is_base_own_save = False
        return Snapshot({names[n]: tensor.array for n, tensor in stored.items()}, manifest.meta)

    def _allocate_timestamp(self) -> int:
        """Return a timestamp after the committed checkpoint's, even if the clock is behind.

        Garbage collection retains that checkpoint and later chunks, so an older base is dropped.
        """
        committed = None if self._is_base_own_save else self._get_committed()
        if committed and chunks.get_timestamp(committed) > self._timestamp:
            self._previous, self._timestamp = {}, chunks.get_timestamp(committed)
        return max(time.time_ns() // 1000, self._timestamp + 1)

    def _write_chunks(
        self,
        groups: dict[str, dict[str, Arrays]],
        stored: dict[str, _StoredTensor],
        meta: dict[str, Any],
        timestamp: int,
    ) -> str:
        def encode(group: str, manifest: CheckpointManifest | None = None) -> tuple[str, bytes]:
            arrays = {key: a for part in groups[group].values() for key, a in part.items()}
            chunk, data = chunks.encode(arrays, timestamp, manifest)
            for name in groups[group]:
                stored[name].chunks[-1] = chunk
            return chunk, data

        with ThreadPoolExecutor(_MAX_CONCURRENT_REQUESTS) as pool:
            writes = []
            for group in groups.keys() - {HEAD}:
                chunk, data = encode(group)
                writes.append(pool.submit(self._blobs.put, chunks.get_key(chunk), data))
                if len(writes) == _MAX_CONCURRENT_REQUESTS:
                    writes.pop(0).result()
            layouts = {
                n: TensorLayout(shape=t.array.shape, chunks=t.chunks) for n, t in stored.items()
            }
            checkpoint, data = encode(HEAD, CheckpointManifest(tensors=layouts, meta=meta))
            self._blobs.put(chunks.get_key(checkpoint), data)
            for write in writes:
                write.result()
        return checkpoint

    def _read_chunk(self, chunk: str) -> Arrays:
        return safetensors.numpy.load(chunks.read(self._blobs, chunk))


def _diff_tensor(
    name: str, array: NDArray[Any], old: _StoredTensor | None
) -> tuple[_StoredTensor, Arrays]:
    """Return the tensor's new layout, and the arrays to write for it."""
    if old and (rows := patches.find_changed_rows(old.array, array)) is not None:
        if not len(rows):
            return _StoredTensor(array, old.chunks, old.patches), {}
        if chain := patches.append_patch(old.patches, rows, len(array)):
            patch = {f"rows:{name}": chain[-1], f"values:{name}": array[chain[-1]]}
            return _StoredTensor(array, [*old.chunks[: len(chain)], HEAD], chain), patch
    return _StoredTensor(array, [HEAD]), {f"whole:{name}": array}


def _select_group(name: str, arrays: Arrays) -> str:
    if sum(array.nbytes for array in arrays.values()) >= _OWN_CHUNK_BYTES:
        return f"own:{name}"
    return HEAD if name.startswith(MODEL_PREFIX) else "rest"


def _assemble_tensor(name: str, layout: TensorLayout, loaded: dict[str, Arrays]) -> _StoredTensor:
    base, *later = (loaded[chunk] for chunk in layout.chunks)
    chain = [(arrays[f"rows:{name}"], arrays[f"values:{name}"]) for arrays in later]
    array = patches.apply_patches(base[f"whole:{name}"], layout.shape, chain)
    return _StoredTensor(array, layout.chunks, [rows for rows, _ in chain])
