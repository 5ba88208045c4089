"""One model's part of a store."""

import time
from collections.abc import Callable
from functools import cached_property
from typing import TYPE_CHECKING

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.request_counts import get_model_location
from cl_runtime.store.blobs.blob_store import open_blob_store
from cl_runtime.store.ledger.ledger import Ledger

if TYPE_CHECKING:
    from cl_runtime.data.sources.base import Source
    from cl_runtime.store.checkpoints.checkpoint_store import CheckpointStore


class ModelStore:
    """A model's blobs, ledger and checkpoints. Opening and reading it create no file."""

    def __init__(self, config: ModelConfig, clock: Callable[[], float] = time.time) -> None:
        self.name, self.config = config.name, config
        location = get_model_location(config)
        self.blobs = open_blob_store(location, account=location)
        self.ledger = Ledger(self.blobs, clock)
        self.sources: dict[str, Source] = {}
        """Sources that replace the config's `history` and `stream`, as a backtest's do."""

    @cached_property
    def checkpoints(self) -> "CheckpointStore":
        from cl_runtime.store.checkpoints.checkpoint_store import CheckpointStore

        return CheckpointStore(self.blobs, self._read_committed_checkpoint)

    def get_effective_config(self) -> ModelConfig:
        """Return the config, extended with the features that stored versions were trained with."""
        state = self.ledger.state
        return self.config.inherit_former_features(state.config if state.round_count else None)

    def _read_committed_checkpoint(self) -> str | None:
        # Refreshing `self.ledger` would consume entries that its own poller must receive.
        return Ledger(self.blobs).state.checkpoint
