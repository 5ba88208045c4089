"""Synchronize one model's store with `Admission`, in the model's own thread."""

import logging
import math
from contextlib import suppress

from cl_runtime.controller.fleet.admission import Admission
from cl_runtime.controller.loop import ModelLoop
from cl_runtime.data.request_counts import get_model_location
from cl_runtime.errors import ClError
from cl_runtime.policies.scheduling.limits import check_inactivity
from cl_runtime.policies.scheduling.usage import Usage
from cl_runtime.store.blobs.read_cache import BACKSTOP_MAX_AGE
from cl_runtime.store.fleet_state import FreezeLog, read_last_call
from cl_runtime.store.heartbeat import INTERVAL
from cl_runtime.store.ledger.entries import UsageEntry
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)

_MIN_IDLE_SECONDS = 3600.0
"""The fleet's idle worker-seconds after which each model records its share."""
_TRAFFIC_CHECK_SECONDS = 60.0
_FREEZE_MAX_AGE = 30.0
"""On S3, the maximum delay of a thaw, or of a freeze while no new round is planned."""


class AdmissionSynchronizer:
    """Sends freeze state to `Admission`, and records lost and idle worker time in the ledger."""

    def __init__(self, store: ModelStore, loop: ModelLoop, admission: Admission, now: float):
        self._store, self._loop, self._admission = store, loop, admission
        self._freezes = FreezeLog(store.config.store, get_model_location(store.config))
        self._next_sync_at = self._next_status_at = self._next_traffic_check_at = -math.inf
        self._planned_rounds = 0
        self._no_traffic_reason: str | None = None
        admission.add_model(store.config, store.ledger.state.account.get_budget_hours(now))

    def synchronize(self, now: float) -> None:
        # After a new plan, read the freeze state uncached, so that a recent freeze applies to it.
        state = self._store.ledger.state
        planned = state.round_count + len(state.open_plans)
        if now < self._next_sync_at and planned == self._planned_rounds:
            return
        freeze = self._freezes.read_active(
            _FREEZE_MAX_AGE if planned == self._planned_rounds else 0
        )
        self._planned_rounds = planned
        self._next_sync_at, name, admission = now + 1, self._store.name, self._admission
        if self._no_traffic_reason or now >= self._next_traffic_check_at:
            self._no_traffic_reason = check_inactivity(
                self._store.config.budget, read_last_call(self._store, BACKSTOP_MAX_AGE), now
            )
            self._next_traffic_check_at = now + _TRAFFIC_CHECK_SECONDS
        admission.set_suspension(name, str(freeze) if freeze else None, self._no_traffic_reason)
        if violation := admission.pop_utilization_violation(name):
            message = f"{violation}. To go on, run `cl-runtime accept CONFIG`"
            self._loop.handle_error(ClError(message), now, retry=False)
        self._publish_status(now, str(freeze) if freeze else None)
        self._record_usage(admission.pop_unrecorded_usage(name, _MIN_IDLE_SECONDS))

    def close(self, record: bool) -> None:
        usage = self._admission.remove_model(self._store.name)
        if record and (usage.lost or usage.interruptions or usage.idle >= 1):
            with suppress(ClError):
                self._record_usage(usage)

    def _publish_status(self, now: float, frozen: str | None) -> None:
        published, status = (
            self._loop.admission_status,
            self._admission.get_status(self._store.name),
        )
        if self._store.config.budget.tier != "critical":
            status.waiting = status.waiting or frozen
        for flag in sorted({*status.flags} - {*published.flags}):
            logger.warning("%s: %s", self._store.name, flag)
        # Queue depth and start delay change constantly, so they are only updated periodically.
        changed = (status.waiting, status.flags) != (published.waiting, published.flags)
        if changed or now >= self._next_status_at:
            self._loop.admission_status, self._next_status_at = status, now + INTERVAL

    def _record_usage(self, usage: Usage | None) -> None:
        if usage:
            self._store.ledger.transact(lambda _: UsageEntry(usage=usage))
