"""Persistence of the label join's pools: a snapshot that lists their pages, then deltas."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from cl_runtime.features.join.row_page import SERIAL, RowPage
from cl_runtime.features.join.row_pool import RowPool
from cl_runtime.store.blobs import arrow_codec
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.ingestion.ingestion_log import IngestionStep
from cl_runtime.store.ingestion.ingestion_state import SnapshotChain

JOIN_DIRECTORY = "join"
PAGES_PREFIX = "intake/pages/"
MAX_DELTA_COUNT, MAX_DELTA_BYTES = 256, 64 << 20
"""Reaching either limit triggers a snapshot, which bounds the replay after a restart."""


class JoinLog:
    """Saves the changes of the pools as part of each ingestion step."""

    def __init__(
        self, blobs: BlobStore, pools: Mapping[str, RowPool], chain: SnapshotChain | None
    ) -> None:
        """Restore `pools` from `chain`, if there is one."""
        self._blobs, self._pools, self._delta_bytes = blobs, pools, 0
        if chain:
            self._restore(chain)

    def save_delta(self, step: IngestionStep) -> bool:
        """Add the pools' changes to `step`. Returns whether there were any."""
        tables = {}
        for name, pool in self._pools.items():
            if changes := pool.pop_changes():
                tables[name], tables[f"{name}.removed"] = changes[0], pa.table({SERIAL: changes[1]})
        if not tables:
            return False
        assert step.state.join is not None
        chain = step.state.join = step.state.join.add_delta()
        self._delta_bytes += sum(table.nbytes for table in tables.values())
        if chain.last - chain.base >= MAX_DELTA_COUNT or self._delta_bytes >= MAX_DELTA_BYTES:
            self.save_snapshot(step)
        else:
            step.writes[chain.get_key(JOIN_DIRECTORY, chain.last)] = partial(
                arrow_codec.encode_tables, tables
            )
        return True

    def save_snapshot(self, step: IngestionStep, purge_removed: bool = False) -> None:
        """Add a snapshot to `step`. With `purge_removed`, no removed row stays in the store."""
        chain = step.state.join = SnapshotChain.start_after(step.state.join, step.state.epoch)
        stem, tables, self._delta_bytes = PAGES_PREFIX + chain.get_name(chain.base), {}, 0
        for name, pool in self._pools.items():
            pool.compact(purge_removed)
            for number, page in enumerate(pool.pages):
                if page.blob_key is None:
                    page.blob_key = f"{stem}-{name}-{number}"
                    step.writes[page.blob_key] = partial(
                        arrow_codec.encode_tables, {name: page.rows}
                    )
            removed_masks = [np.packbits(page.is_removed).tobytes() for page in pool.pages]
            tables[name] = pa.table(
                {"page": [page.blob_key for page in pool.pages], "gone": removed_masks}
            )
            tables[f"{name}.serial"] = pa.table({SERIAL: [pool.next_serial]})
        step.writes[chain.get_snapshot_key(JOIN_DIRECTORY)] = arrow_codec.encode_tables(
            tables, "zstd"
        )
        retained = {page.blob_key for pool in self._pools.values() for page in pool.pages}
        step.expiry_filters[PAGES_PREFIX] = lambda key: key < stem and key not in retained
        step.expiry_filters[f"intake/{JOIN_DIRECTORY}/"] = lambda key: (
            key < chain.get_snapshot_key(JOIN_DIRECTORY)
        )

    def _restore(self, chain: SnapshotChain) -> None:
        tables = arrow_codec.load_tables(self._blobs, chain.get_snapshot_key(JOIN_DIRECTORY))
        for name, pool in self._pools.items():
            pool.next_serial = tables[f"{name}.serial"][SERIAL][0].as_py()
            for entry in tables[name].to_pylist():
                rows = arrow_codec.conform_to_schema(
                    arrow_codec.load_tables(self._blobs, entry["page"])[name], pool.schema
                )
                pool.pages.append(page := RowPage(rows, pool.indexes))
                page.blob_key = entry["page"]
                page.remove(np.flatnonzero(np.unpackbits(np.frombuffer(entry["gone"], np.uint8))))
        for tables in arrow_codec.load_concurrently(
            arrow_codec.load_tables, self._blobs, chain.list_delta_keys(JOIN_DIRECTORY)
        ):
            for name, pool in self._pools.items():
                if name in tables:
                    pool.add(arrow_codec.conform_to_schema(tables[name], pool.schema))
                    pool.remove(tables[f"{name}.removed"][SERIAL].to_numpy())
                    pool.pop_changes()
