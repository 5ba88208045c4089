"""POST promotions, rollbacks, quarantines and pauses to a URL, in order and at least once."""

import html
import logging
import os
import time
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

import requests

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ClError, ConfigError
from cl_runtime.storage_format import Record, encode_record
from cl_runtime.store.blobs.read_cache import BACKSTOP_MAX_AGE
from cl_runtime.store.ingestion.ingestion_state import read_ingestion_status
from cl_runtime.store.ledger.entries import CommitEntry, DecisionEntry, LedgerEntry, PauseEntry
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)

_KEY = "webhook"
_SAVE_INTERVAL_ENTRIES = 200


class _DeliveryCursor(Record):
    """The last ledger entry delivered, and the last label quarantine reported (`hold`)."""

    entry: int
    hold: str | None = None


def resolve_webhook_url(config: ModelConfig) -> str | None:
    url = config.rollout.webhook
    if url and url.startswith("$"):
        url = os.environ.get(url[1:], "")
        if urlsplit(url).scheme not in ("http", "https"):
            raise ConfigError(f"rollout.webhook: {config.rollout.webhook} does not hold a URL")
    return url


class WebhookNotifier:
    """Delivers ledger events to `rollout.webhook`, and stores its position in the ledger."""

    def __init__(self, config: ModelConfig, url: str) -> None:
        self._store, self._url, self._failing = ModelStore(config), url, False
        saved = self._store.blobs.get(_KEY)
        self._cursor = _DeliveryCursor(entry=self._store.ledger.state.entry_count)
        if saved:
            self._cursor = _DeliveryCursor.model_validate_json(saved)
        self._save_cursor()

    def send_new_events(self) -> None:
        """Send undelivered events. The next call retries a failed delivery."""
        try:
            self._deliver_pending()
            self._failing = False
        except (requests.RequestException, ClError) as error:
            if not self._failing:  # The error's text would show the URL, which may be a secret.
                cause = type(error).__name__
                logger.warning(
                    "%s: webhook delivery failed (%s); retrying", self._store.name, cause
                )
            self._failing = True

    def _deliver_pending(self) -> None:
        ledger, cursor = self._store.ledger, self._cursor
        ledger.refresh(BACKSTOP_MAX_AGE)
        is_behind = ledger.state.entry_count > cursor.entry
        for number, entry in (
            ledger.read(max(cursor.entry, ledger.read_pruned_through()) + 1) if is_behind else ()
        ):
            events = list(_list_events(entry))
            for index, event in enumerate(events):
                self._post(f"{number}.{index}", event | {"time": entry.time})
            if isinstance(entry, CommitEntry) and not self._store.config.uses_ingestion:
                self._report_quarantine(entry.quarantine_reason, number, entry.time)
            cursor.entry = number
            if events or number % _SAVE_INTERVAL_ENTRIES == 0:
                self._save_cursor()
        if self._store.config.uses_ingestion:
            ingestion = read_ingestion_status(self._store, BACKSTOP_MAX_AGE)
            self._report_quarantine(
                ingestion.hold, ingestion.labels.received or ingestion.stream_rows, time.time()
            )

    def _report_quarantine(
        self, quarantine_reason: str | None, position: int, timestamp: float
    ) -> None:
        if quarantine_reason != self._cursor.hold:
            event = "held" if quarantine_reason else "released"
            reason = quarantine_reason or "labels are learnt from again"
            self._post(f"{position}.{event}", {"event": event, "reason": reason, "time": timestamp})
            self._cursor.hold = quarantine_reason
            self._save_cursor()

    def _post(self, event_id: str, event: dict[str, Any]) -> None:
        name = self._store.name
        subject = f"version {event['version']} " if "version" in event else ""
        text = f"{name}: {subject}{event['event'].replace('_', ' ')}: {event['reason']}"
        body = {
            "id": f"{name}/{event_id}",
            "model": name,
            **event,
            "text": html.escape(text, False),
        }
        response = requests.post(self._url, json=body, timeout=5, allow_redirects=False)
        if response.status_code >= 300:
            raise requests.HTTPError

    def _save_cursor(self) -> None:
        self._store.blobs.put(_KEY, encode_record(self._cursor))


def _list_events(entry: LedgerEntry) -> Iterator[dict[str, Any]]:
    if isinstance(entry, PauseEntry) and entry.reason:
        yield {"event": "paused", "reason": entry.reason}
    for decision in entry.decisions if isinstance(entry, CommitEntry | DecisionEntry) else ():
        if decision.outcome in ("promoted", "rolled_back"):
            yield {
                "event": decision.outcome,
                **decision.model_dump(exclude={"outcome", "suspects"}),
            }
