"""The dashboard's JSON data for one model."""

import math
import time
from threading import Lock
from typing import Any

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ClError
from cl_runtime.policies.promotion import sequential_test
from cl_runtime.policies.promotion.records import Challenger
from cl_runtime.serving.dashboard.model_history import ModelHistory
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.status import ModelStatus, read_status
from cl_runtime.tasks import get_task

_STALE_SECONDS = 30
"""A ledger not read for this long is reopened at its last snapshot instead of replayed."""


class ModelView:
    """One model's `summary` for the fleet table, and the details for its own page."""

    def __init__(self, config: ModelConfig) -> None:
        self.config, self.read_at, self.opened_at = config, -math.inf, -math.inf
        self.summary: dict[str, Any] = {"name": config.name, "state": "loading", "why": []}
        self.history: ModelHistory | None = None
        self._lock = Lock()

    def refresh_summary(self) -> None:
        try:
            with self._lock:
                self._refresh_status()
        except ClError as error:
            self.summary = {"name": self.config.name, "state": "unreadable", "why": [str(error)]}

    def read_details(self) -> dict[str, Any]:
        with self._lock:
            status, self.opened_at = self._refresh_status(), time.monotonic()
            ledger, history = self._store.ledger, self.history or ModelHistory()
            history.update(ledger)
            state, self.history = ledger.state, history
            return self.summary | {
                "now": time.time(),
                "status": status,
                "timed": bool(self.config.data.event_time),
                "loss": get_task(self.config).loss_name,
                "level": self.config.gate.error_level,
                "challengers": [
                    self._describe_challenger(c) for c in state.promotion_state.challengers
                ],
                "spend": state.account.months,
                "points": history.get_metric_points(),
                "turns": list(history.champion_changes.values()),
                "verdicts": list(history.other_decisions),
                "branches": history.read_branches(ledger),
            }

    def _refresh_status(self) -> ModelStatus:
        seconds_since_read, self.read_at = time.monotonic() - self.read_at, time.monotonic()
        if seconds_since_read > _STALE_SECONDS:
            self._store = ModelStore(self.config)
        self._store.ledger.refresh()
        status = read_status(self._store)
        state, reasons = _classify_status(status)
        self.summary = {
            "name": status.model,
            "state": state,
            "why": reasons,
            "task": self.config.label.task,
            "champion": status.champion,
            "contending": len(status.challengers),
            "trained": status.rows.trained + status.history.trained,
            "lag": status.lag,
            "committed_at": status.committed_at,
            "drifted": sum(distance > limit for distance, limit in status.drift.values()),
            "hours": self._store.ledger.state.account.get_budget_hours(time.time()),
        }
        return status

    def _describe_challenger(self, challenger: Challenger) -> dict[str, Any]:
        evidence, level = challenger.evidence, self.config.gate.error_level
        return {
            **challenger.model_dump(include={"version", "stage", "traffic", "waiting_for"}),
            **sequential_test.estimate_effect(evidence, level),
            "win": sequential_test.compute_progress(evidence.better_log_e_values, level),
            "defeat": sequential_test.compute_progress(evidence.worse_log_e_values, level),
        }


def _classify_status(status: ModelStatus) -> tuple[str, list[str]]:
    """The model's state, and every reason why it is blocked or waiting, most severe first."""
    ingestion, newest = status.intake, status.challengers[-1:]
    unlabelled = ingestion.served.waiting if ingestion else 0
    causes = [
        ("paused", status.paused and f"Learning is paused: {status.paused}"),
        ("held", status.hold and f"Labels are held: {status.hold}. If that is real, run `accept`"),
        ("stopped", not status.running and "No controller is running: start `cl-runtime run`"),
        ("paused", ingestion and ingestion.problem),
        ("waiting", status.admission.waiting and f"Not admitted: {status.admission.waiting}"),
        ("pinned", status.pinned and "The champion is pinned: only a person can replace it"),
        ("learning", status.running and status.activity != status.paused and status.activity),
        *(("learning", flag) for flag in status.admission.flags),
        ("learning", unlabelled and f"{unlabelled:,} served rows wait for their labels"),
        *(
            ("learning", f"Version {c.version} waits for {c.waiting_for}")
            for c in [c for c in status.challengers if c.stage != "evidence"] or newest
        ),
    ]
    active_causes = [(state, str(text)) for state, text in causes if text]
    return active_causes[0][0] if active_causes else "learning", [text for _, text in active_causes]
