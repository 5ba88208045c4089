"""An in-memory model store for a single-threaded simulation. It skips serialization."""

from collections.abc import Callable
from itertools import count

from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.planning.plans import UpdatePlan
from cl_runtime.store.checkpoints.checkpoint_store import CheckpointStore
from cl_runtime.store.checkpoints.snapshot import Snapshot
from cl_runtime.store.ledger.entries import LedgerEntry
from cl_runtime.store.ledger.ledger import Ledger, stamp_entry
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.store.model_store import ModelStore


class MemoryLedger(Ledger):
    """Keeps the state, and each entry until `refresh` has returned it."""

    def __init__(self, store: ModelStore, clock: Callable[[], float]) -> None:
        super().__init__(store.blobs, clock)
        self._state = LedgerState()
        self._unread: list[LedgerEntry] = []

    def refresh(self, max_age: float = 0) -> list[LedgerEntry]:
        entries, self._unread = self._unread, []
        return entries

    def transact(
        self, make_entry: Callable[[LedgerState], LedgerEntry | None], max_age: float = 0
    ) -> LedgerEntry | None:
        if (entry := make_entry(self.state)) is not None:
            self._unread.append(entry := stamp_entry(entry, self.state, self._clock()))
            self._state = self.state.apply_entries([entry])
        return entry


class MemoryCheckpointStore(CheckpointStore):
    """Holds the snapshots themselves. `load` returns all tensors, whatever the prefix."""

    def __init__(self) -> None:
        self.snapshots: dict[str, Snapshot] = {}
        self._ids = map(str, count(1))

    def save(self, snapshot: Snapshot) -> str:
        self.snapshots[checkpoint := next(self._ids)] = snapshot
        return checkpoint

    def load(self, checkpoint: str, prefix: str = "") -> Snapshot:
        return self.snapshots[checkpoint]


class MemoryStore(ModelStore):
    """The ledger and checkpoints are in memory. Other blobs, which can be large, are on disk."""

    checkpoints: MemoryCheckpointStore

    def __init__(self, config: ModelConfig, directory: str, clock: Callable[[], float]) -> None:
        super().__init__(config.model_copy(update={"store": directory}), clock)
        self.ledger, self.checkpoints = MemoryLedger(self, clock), MemoryCheckpointStore()

    def delete_unused_checkpoints(self) -> None:
        """Call it right after a commit, when no later checkpoint has been saved."""
        state, snapshots = self.ledger.state, self.checkpoints.snapshots
        restarts = [state.main_learner, *(plan.restart for plan in state.open_plans)]
        used = {state.checkpoint, *(version.checkpoint for version in state.versions.values())}
        used |= {restart[1] for restart in restarts if restart}
        used |= {plan.teacher for plan in state.open_plans if isinstance(plan, UpdatePlan)}
        for checkpoint in snapshots.keys() - used:
            del snapshots[checkpoint]
