"""Time the store on a local directory: python benchmarks/store.py [--entries N]"""

import argparse
import tempfile
import time
from collections.abc import Callable
from statistics import median
from unittest import mock

import numpy as np

from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.promotion.records import PromotionState
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from cl_runtime.store.ledger.entries import CommitEntry, Version
from cl_runtime.store.model_store import ModelStore

RANDOM = np.random.default_rng(0)


def milliseconds(work: Callable, *arguments: object) -> tuple[float, object]:
    start = time.perf_counter()
    result = work(*arguments)
    return 1000 * (time.perf_counter() - start), result


def open_store(directory: str, name: str) -> ModelStore:
    columns = {"label": {"column": "y"}, "features": {"numeric": ["x"]}}
    config = {"name": name, "store": directory, "data": {"stream": directory}, **columns}
    return ModelStore(ModelConfig.model_validate(config))


def checkpoints(directory: str, name: str, table_name: str, shape: tuple[int, int]) -> None:
    """Each save changes 30 dense tensors, and 512 scattered rows of a table."""
    writer, reader = open_store(directory, name), open_store(directory, name)
    table, saves, loads = RANDOM.random(shape, np.float32), [], []
    for _ in range(101):
        table = table.copy()
        table[RANDOM.integers(len(table), size=512)] += 1
        names = [f"{prefix}{i}" for prefix in (MODEL_PREFIX, "mean/", "square/") for i in range(10)]
        dense = {name: RANDOM.random((32, 64), np.float32) for name in names}
        took, saved = milliseconds(
            writer.checkpoints.save, Snapshot(dense | {table_name: table}, {})
        )
        saves.append(took)
        loads.append(milliseconds(reader.checkpoints.load, saved, MODEL_PREFIX)[0])
    size = table.nbytes + sum(array.nbytes for array in dense.values())
    written = (sum(writer.blobs.list_sizes("").values()) - size) / 100
    print(
        f"{name}, {size / 1e6:.1f} MB: save {median(saves):.1f} ms, "
        f"load {median(loads):.1f} ms, {written / 1e6:.2f} MB written per save"
    )


def ledger(directory: str, entries: int) -> None:
    writer, writes = open_store(directory, "ledger").ledger, []
    for number in range(1, entries + 1):
        entry = CommitEntry(
            plans=[],
            checkpoint="",
            rows={},
            version=Version(number=number, parent=number - 1 or None, checkpoint=""),
            metrics={},
            promotion_state=PromotionState(champion=number),
            decisions=[],
        )
        if number > 1_199 and number < entries - 1000:  # Only filling, so nothing need be durable.
            with mock.patch("os.fsync", int):
                writer.transact(lambda _, entry=entry: entry)
            continue
        writes.append(milliseconds(writer.transact, lambda _, entry=entry: entry)[0])
        if number in (1_199, entries):
            readers = [open_store(directory, "ledger").ledger for _ in range(9)]
            start = median(milliseconds(reader.refresh)[0] for reader in readers)
            idle = median(milliseconds(reader.refresh)[0] for reader in readers)
            find = median(milliseconds(reader.read_version, 7)[0] for reader in readers)
            print(
                f"{number:,} entries: append {median(writes[-1000:]):.1f} ms, "
                f"start {start:.1f} ms, idle refresh {idle:.3f} ms, old version {find:.1f} ms"
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--entries", type=int, default=100_199)
    count = parser.parse_args().entries
    with tempfile.TemporaryDirectory() as root:
        checkpoints(root, "small", "replay", (16_384, 20))
        checkpoints(root, "embeddings", f"{MODEL_PREFIX}table", (1 << 20, 8))
        ledger(root, count)
