"""Live features in the store: a snapshot, then numbered deltas."""

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import CorruptError
from cl_runtime.features.live.live_features import LiveFeatures
from cl_runtime.store.blobs import arrow_codec
from cl_runtime.store.blobs.blob_store import BlobStore
from cl_runtime.store.blobs.read_cache import BACKSTOP_MAX_AGE
from cl_runtime.store.ingestion.ingestion_state import IngestionStateReader, SnapshotChain
from cl_runtime.store.model_store import ModelStore

LIVE_DIRECTORY = "live"


class LiveFeatureFollower:
    """A replica's copy of the live features, updated from the stored deltas."""

    def __init__(self, store: ModelStore, config: ModelConfig) -> None:
        self.poll_interval = store.blobs.poll_interval
        self.is_ready = config.features.live is None
        """Whether the values include all of the history."""
        if config.fallback_name:
            store = ModelStore(config.model_copy(update={"name": config.fallback_name}))
        self._blobs, self._config = store.blobs, config
        # MLflow models contain this code, and must be able to read a later release's store.
        self._reader = IngestionStateReader(store.blobs, BACKSTOP_MAX_AGE, unknown_keys="ignore")
        self._live = LiveFeatures(config) if config.features.live else None
        self._applied_chain: SnapshotChain | None = None

    def refresh(self) -> bool:
        """Apply the new deltas, and return whether there were any. Not thread-safe."""
        if self._live is None or (chain := self._reader.read_latest().live) in (
            None,
            self._applied_chain,
        ):
            return False
        assert chain is not None
        try:
            if not self._apply_deltas(self._live, chain):
                self._live, self._applied_chain = (
                    restore_live_features(self._blobs, self._config, chain),
                    chain,
                )
        except CorruptError:
            if self._reader.read_latest().live == chain:
                raise
            return False  # Ingestion has deleted that chain. The next call reads the new one.
        self.is_ready = True
        return True

    def get_values(self, rows: pa.Table) -> NDArray[np.float32]:
        if self._live is None:
            return np.empty((len(rows), 0), np.float32)
        return self._live.compute_values(rows)

    def _apply_deltas(self, live: LiveFeatures, chain: SnapshotChain) -> bool:
        """Apply deltas up to the end of `chain`. False if one is missing or the epoch differs."""
        if self._applied_chain is None or self._applied_chain.epoch != chain.epoch:
            return False
        for number in range(self._applied_chain.last + 1, chain.last + 1):
            if (data := self._blobs.get(key := chain.get_key(LIVE_DIRECTORY, number))) is None:
                return False
            live.apply_delta(arrow_codec.verify_checksum(data, f"{self._blobs.location}/{key}"))
            self._applied_chain = chain.model_copy(update={"last": number})
        self._applied_chain = chain
        return True


def restore_live_features(
    blobs: BlobStore, config: ModelConfig, chain: SnapshotChain
) -> LiveFeatures:
    live = LiveFeatures(
        config, arrow_codec.load_bytes(blobs, chain.get_snapshot_key(LIVE_DIRECTORY))
    )
    for delta in arrow_codec.load_concurrently(
        arrow_codec.load_bytes, blobs, chain.list_delta_keys(LIVE_DIRECTORY)
    ):
        live.apply_delta(delta)
    return live
