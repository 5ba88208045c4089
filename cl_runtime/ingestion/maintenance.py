"""Background maintenance of the row log: compacting its blocks and writing the archive."""

import logging
import math
from concurrent.futures import Future, ThreadPoolExecutor

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ClError
from cl_runtime.store.ingestion.archive import get_shard_row_count, write_shard
from cl_runtime.store.ingestion.ingestion_state import IngestionState
from cl_runtime.store.ingestion.row_log import BLOCK_ROWS, RowLog

logger = logging.getLogger(__name__)

SHARD_SECONDS = 3600
"""The longest time that rows wait for an archive shard to fill."""
RETRY_SECONDS = 10


class RowLogMaintenance:
    """Runs one task at a time. Tasks read only committed rows, so any controller can repeat
    them."""

    def __init__(self, config: ModelConfig, segments: RowLog) -> None:
        self._config, self._row_log = config, segments
        self._executor = ThreadPoolExecutor(1, "row-log-maintenance")
        self._running: Future[dict[str, int]] | None = None
        self._retry_at, self._shard_at = -math.inf, math.inf

    def advance(self, committed: IngestionState, next_state: IngestionState, now: float) -> None:
        """Record a finished task's result in the next state, or start a task."""
        if self._running is None and now >= self._retry_at:
            self._running = self._submit_next_task(committed)
        elif self._running and self._running.done():
            running, self._running = self._running, None
            try:
                _record_progress(next_state, running.result())
                next_state.problem = None
            except ClError as error:
                if next_state.problem != str(error):
                    logger.warning("%s: %s; retrying", self._config.name, error)
                next_state.problem, self._retry_at = str(error), now + RETRY_SECONDS
        if not self._config.retains_rows:
            next_state.compacted_block_count = math.ceil(next_state.stream_rows / BLOCK_ROWS)
        elif next_state.stream_rows > next_state.archiving:
            self._shard_at = min(self._shard_at, now + SHARD_SECONDS)
            self._plan_shard(next_state, allow_partial=now >= self._shard_at)

    def advance_final_archive(self, state: IngestionState) -> None:
        """Run one step of completing the archive. `state` is a copy of the committed state."""
        running, self._running = self._running or self._submit_next_task(state), None
        if running:
            _record_progress(state, running.result())
        self._plan_shard(state, allow_partial=True)

    def close(self) -> None:
        self._executor.shutdown()

    def _plan_shard(self, state: IngestionState, allow_partial: bool) -> None:
        """Commit a shard's end before it is written, so that every writer makes the same shard."""
        if self._config.archive and state.archiving == state.archived:
            full_shard_end = state.archived + get_shard_row_count(self._config)
            if allow_partial or state.stream_rows >= full_shard_end:
                state.archiving, self._shard_at = min(full_shard_end, state.stream_rows), math.inf

    def _submit_next_task(self, state: IngestionState) -> Future[dict[str, int]] | None:
        if self._config.archive and state.archiving > state.archived:
            return self._executor.submit(self._write_archive_shard, state.model_copy())
        if (
            self._config.retains_rows
            and state.compacted_block_count < state.stream_rows // BLOCK_ROWS
        ):
            return self._executor.submit(
                self._compact_blocks, state.compacted_block_count, state.stream_rows // BLOCK_ROWS
            )
        return None

    def _write_archive_shard(self, state: IngestionState) -> dict[str, int]:
        write_shard(self._config, self._row_log, state)
        return {"archived": state.archiving}

    def _compact_blocks(self, first: int, stop: int) -> dict[str, int]:
        for block in range(first, stop := min(stop, first + 16)):
            self._row_log.compact_block(block)
        return {"compacted_block_count": stop}


def _record_progress(state: IngestionState, progress: dict[str, int]) -> None:
    for name, value in progress.items():
        setattr(state, name, value)
