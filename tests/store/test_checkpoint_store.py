import tempfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.errors import CorruptError, UnavailableError
from cl_runtime.store.blobs.blob_store import LocalBlobStore
from cl_runtime.store.checkpoints.checkpoint_store import CheckpointStore
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from tests.support.ledgers import make_weights, record_calls


def get_tensor_bytes(snapshot):
    return {name: (a.dtype, a.shape, a.tobytes()) for name, a in snapshot.tensors.items()}


def get_stored_bytes(blobs):
    return sum(blobs.list_sizes("").values())


def increment_rows(table, rows):
    table = table.copy()
    table[rows] += 1
    return table


def test_every_kind_of_array_round_trips_exactly(tmp_path):
    grid = np.arange(20_000.0).reshape(100, 200)
    tensors = {
        "scalar": np.array(3),
        "empty": np.empty((0, 3), np.float16),
        "flags": np.ones((9000, 3), bool),
        "transposed": grid.T,
        "strided": grid[::2, ::3],
        "__metadata__": np.array([2**64 - 1], np.uint64),
        "signs": np.zeros(9000),
    }
    checkpoints = CheckpointStore(LocalBlobStore(tmp_path))
    checkpoints.save(Snapshot(tensors, {}))
    signs = np.concatenate([[-0.0, np.nan], np.zeros(8998)])
    snapshot = Snapshot(tensors | {"signs": signs}, {"classes": ["é"], "best": np.inf})
    loaded = CheckpointStore(LocalBlobStore(tmp_path)).load(checkpoints.save(snapshot))
    assert (get_tensor_bytes(loaded), loaded.meta) == (get_tensor_bytes(snapshot), snapshot.meta)


CHANGES = {
    "few": lambda a, random: increment_rows(a, random.integers(len(a), size=5)),
    "many": lambda a, random: increment_rows(a, random.integers(len(a), size=len(a) // 5)),
    "all": lambda a, random: a + 1,
    "none": lambda a, random: a.copy(),
    "grow": lambda a, random: np.concatenate([a, a[:50] + 1]),
    "shrink": lambda a, random: a[:-70],
    "reinterpret": lambda a, random: a.view(np.int32 if a.dtype == np.uint32 else np.uint32),
}


@settings(derandomize=True, deadline=None, max_examples=30, database=None)
@given(st.lists(st.sampled_from([*CHANGES, "resume"]), min_size=4, max_size=14))
def test_any_history_of_changes_loads_exactly(steps):
    random, table, saved = np.random.default_rng(0), np.zeros((3000, 3), np.int32), {}
    with tempfile.TemporaryDirectory() as directory:
        writer, reader = (
            CheckpointStore(LocalBlobStore(directory)),
            CheckpointStore(LocalBlobStore(directory)),
        )
        for step in ["none", *steps]:
            if step == "resume":
                writer = CheckpointStore(LocalBlobStore(directory))
                table = writer.load(random.choice(list(saved))).tensors["model/table"]
            else:
                table = CHANGES[step](table, random)
            snapshot = Snapshot({"model/table": table}, {})
            saved[writer.save(snapshot)] = get_tensor_bytes(snapshot)
        for checkpoint, expected in saved.items():
            assert get_tensor_bytes(reader.load(checkpoint, MODEL_PREFIX)) == expected


def test_saves_and_loads_transfer_only_changed_rows(tmp_path):
    random, blobs = np.random.default_rng(0), LocalBlobStore(tmp_path)
    table, frozen = random.random((2, 140_000, 8), np.float32)
    writer, replica = CheckpointStore(blobs), CheckpointStore(blobs)
    replica.load(
        writer.save(Snapshot({"model/table": table, "model/frozen": frozen}, {})), MODEL_PREFIX
    )
    first, reads = get_stored_bytes(blobs), record_calls(blobs, "get")
    for _ in range(60):
        table = increment_rows(table, random.integers(len(table), size=100))
        checkpoint = writer.save(Snapshot({"model/table": table, "model/frozen": frozen}, {}))
        assert np.array_equal(replica.load(checkpoint, MODEL_PREFIX).tensors["model/table"], table)
    assert get_stored_bytes(blobs) - first < table.nbytes / 3
    assert len(reads) == 60
    reads.clear()
    CheckpointStore(blobs).load(checkpoint)
    assert len(reads) <= 8


def test_a_small_model_is_two_files_and_predicting_reads_one(tmp_path):
    blobs = LocalBlobStore(tmp_path)
    checkpoint = CheckpointStore(blobs).save(make_weights(1))
    reads = record_calls(blobs, "get")
    assert set(CheckpointStore(blobs).load(checkpoint, MODEL_PREFIX).tensors) == {
        "model/table",
        "model/bias",
    }
    assert (len(blobs.list("")), len(reads)) == (2, 1)


def test_any_corrupt_or_missing_chunk_is_detected(tmp_path):
    blobs = LocalBlobStore(tmp_path)
    writer = CheckpointStore(blobs)
    writer.save(make_weights(1))
    checkpoint = writer.save(make_weights(2))
    keys = blobs.list("")
    assert len(keys) == 4
    for key in keys:
        data = blobs.get(key)
        blobs.put(key, data[:-1] + bytes([data[-1] ^ 1]))
        with pytest.raises(CorruptError, match="checksum"):
            CheckpointStore(blobs).load(checkpoint)
        blobs.delete([key])
        with pytest.raises(CorruptError, match="missing"):
            CheckpointStore(blobs).load(checkpoint)
        blobs.put(key, data)


def test_a_failed_save_is_not_used_as_a_base(tmp_path):
    def fail(key, data):
        raise UnavailableError("down")

    blobs = LocalBlobStore(tmp_path)
    writer = CheckpointStore(blobs)
    writer.save(make_weights(1))
    blobs.put = fail
    with pytest.raises(UnavailableError, match="down"):
        writer.save(make_weights(50))
    del blobs.put
    assert get_tensor_bytes(
        CheckpointStore(blobs).load(writer.save(make_weights(51)))
    ) == get_tensor_bytes(make_weights(51))
