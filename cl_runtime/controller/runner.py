"""The threads of one model, so that a slow or failing model blocks no other."""

import logging
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from cl_runtime.config.model import ModelConfig
from cl_runtime.controller.fleet.admission import Admission
from cl_runtime.controller.fleet.admission_synchronizer import AdmissionSynchronizer
from cl_runtime.controller.fleet.segment_partitioner import SegmentIngestor, SegmentPartitioner
from cl_runtime.controller.loop import ModelLoop, UpstreamStatus
from cl_runtime.controller.webhook import WebhookNotifier, resolve_webhook_url
from cl_runtime.errors import ClError, SupersededError, UnavailableError
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)

_UNAVAILABLE_TIMEOUT = 60.0
"""The seconds for which `--until-idle` retries an unreachable server."""
_IDLE_POLL_SECONDS = 0.1
"""The maximum poll interval of an idle model that runs alone."""
_POLL_SECONDS_PER_MODEL = 0.04
"""What each other model adds to an idle model's poll interval."""
_MAX_POLL_SECONDS = 5.0


class ModelRunner:
    """One model under `run`: its store, its ingestion and its control loop."""

    def __init__(
        self,
        config: ModelConfig,
        admission: Admission,
        until_idle: bool,
        fallback_partitioner: SegmentPartitioner | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        """A segment model ingests its rows from `fallback_partitioner`."""
        self.config, self.store, self._clock = config, ModelStore(config, clock), clock
        self.store.ledger.claim(config)
        self.loop = ModelLoop(self.store, config, admission, clock())
        self.loop.planner.may_retrain = partial(admission.may_retrain, config.name)
        self.partitioner = (
            SegmentPartitioner(self.store, config) if config.is_segment_fallback else None
        )
        self.error: Exception | None = None
        """The exception that stopped this model, if any."""
        self.done = threading.Event()
        self._admission, self.until_idle = admission, until_idle
        self._ingestor: Ingestor | SegmentIngestor | None = None
        if fallback_partitioner:
            self._ingestor = SegmentIngestor(self.store, config, fallback_partitioner)
        elif config.uses_ingestion:
            self._ingestor = Ingestor(self.store, config)
        self._upstream = UpstreamStatus(ready=False)
        self._failing_since: float | None = None
        self._active_at, self._rounds = time.monotonic(), 0
        self._synchronizer = AdmissionSynchronizer(self.store, self.loop, admission, clock())
        self._threads: list[threading.Thread] = []

    def start(self) -> None:
        """Call `tick_loop` and `step_ingestion` in background threads until `stop`."""
        jobs = [self._train_and_wait, *([self._ingest_and_wait] if self._ingestor else [])]
        if url := resolve_webhook_url(self.config):
            jobs.append(partial(self._notify_and_wait, WebhookNotifier(self.config, url)))
        self._threads = [
            threading.Thread(
                target=self._repeat_until_stopped, args=(job,), name=self.config.name, daemon=True
            )
            for job in jobs
        ]
        for thread in self._threads:
            thread.start()

    def tick_loop(self) -> bool:
        """Return whether the loop is idle: all available rows are committed."""
        loop, now = self.loop, self._clock()
        loop.wake_event.clear()
        with suppress(UnavailableError):  # `loop.tick` handles the outage.
            self._synchronizer.synchronize(now)
        upstream = self._upstream if self._ingestor else UpstreamStatus(flush=self.until_idle)
        idle = loop.tick(now, upstream)
        self._failing_since = (self._failing_since or now) if loop.failure else None
        if self.until_idle and loop.failure:
            timeout = _UNAVAILABLE_TIMEOUT if isinstance(loop.failure, UnavailableError) else 0
            if now - (self._failing_since or now) >= timeout:
                raise loop.failure
        if self.until_idle and (reason := self._admission.get_blocking_reason(self.config.name)):
            raise ClError(f"{self.config.name} may not train: {reason}")
        if idle and upstream.flush:
            self.stop()
        return idle

    def step_ingestion(self) -> bool:
        """Return whether there was anything to ingest."""
        if not (ingestor := self._ingestor):
            return False
        state = self.store.ledger.state
        try:
            made_progress = ingestor.step(self._clock())
            ingestor.delete_trained_rows(state.cursors)
            if self.partitioner and ingestor.history_ready:
                made_progress |= self.partitioner.step(self._clock())
        except SupersededError:
            raise
        except ClError as error:
            self._upstream = UpstreamStatus(
                ingestor.history_ready, error=error, quarantine_reason=ingestor.quarantine_reason
            )
            return False
        drained = self.until_idle and ingestor.drained and not made_progress
        if self.partitioner:
            self.partitioner.drained, self.partitioner.quarantine_reason = (
                drained,
                ingestor.quarantine_reason,
            )
        before = self._upstream
        self._upstream = UpstreamStatus(
            ingestor.history_ready, flush=drained, quarantine_reason=ingestor.quarantine_reason
        )
        if made_progress or before != self._upstream:
            self.loop.wake_event.set()
        return made_progress

    def stop(self) -> None:
        self.done.set()
        self.loop.wake_event.set()

    def close(self) -> None:
        self.stop()
        for thread in self._threads:
            thread.join(10)
        writable = not isinstance(self.error, SupersededError | UnavailableError)
        self._synchronizer.close(record=writable)
        if self._ingestor:
            self._ingestor.close()
        self.loop.planner.stream.close()
        if writable:
            self.loop.write_heartbeat(self._clock(), running=False)

    def _repeat_until_stopped(self, job: Callable[[], None]) -> None:
        try:
            while not self.done.is_set():
                job()
        except Exception as error:
            if not self.done.is_set():
                self.error = error
                logger.debug("%s has stopped", self.config.name, exc_info=True)
            if self.partitioner:
                self.partitioner.drained = self.until_idle
            self.stop()

    def _train_and_wait(self) -> None:
        self.tick_loop()
        if self._rounds != (rounds := self.store.ledger.state.round_count):
            self._active_at, self._rounds = time.monotonic(), rounds
        self.loop.wake_event.wait(self._get_poll_interval(self.loop.planner.stream.poll_interval))

    def _ingest_and_wait(self) -> None:
        assert self._ingestor is not None
        if self.step_ingestion():
            self._active_at = time.monotonic()
        else:
            self.done.wait(
                1 if self._upstream.error else self._get_poll_interval(self._ingestor.poll_interval)
            )

    def _notify_and_wait(self, webhook: WebhookNotifier) -> None:
        self.done.wait(1)
        webhook.send_new_events()

    def _get_poll_interval(self, interval: float) -> float:
        """Back off from `interval` with the idle time and the number of models."""
        max_interval = min((len(self._admission) - 1) * _POLL_SECONDS_PER_MODEL, _MAX_POLL_SECONDS)
        idle_seconds = time.monotonic() - self._active_at
        return max(
            interval,
            min(idle_seconds / 200, _IDLE_POLL_SECONDS),
            min(max(idle_seconds / 4, max_interval / 8), max_interval),
        )
