"""Admission control: a `Workers` implementation that queues each round before it trains."""

import threading
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from typing import Any

from cl_runtime.cluster.rpc.messages import TrainRequest, TrainResult, WorkerPool
from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.model import ModelConfig
from cl_runtime.controller.fleet.admission_state import ModelAdmissionState, PendingRound
from cl_runtime.controller.fleet.worker_group_allocator import (
    GroupKey,
    WorkerGroupAllocator,
    count_reserved_groups,
)
from cl_runtime.policies.planning.plans import RoundPlan
from cl_runtime.policies.scheduling import limits
from cl_runtime.policies.scheduling.admission_queue import AdmissionQueue, QueueMember, RetrainCause
from cl_runtime.policies.scheduling.usage import Usage
from cl_runtime.policies.scheduling.utilization import MAX_VIOLATIONS, UtilizationWindow
from cl_runtime.store.heartbeat import AdmissionStatus

_ISOLATED_READER_INDEX = -1
"""The group index of the reader for models whose last read failed, which may block again."""


class Admission:
    """Shares a worker pool between models. Call `rebalance` once a second.

    An admitted round starts in the caller's thread. The pool is never called under the lock, since
    it completes futures under its own locks.
    """

    def __init__(
        self, pool: WorkerPool, fleet: FleetConfig, clock: Callable[[], float] = time.time
    ) -> None:
        self._pool, self._clock, self._allocator = pool, clock, WorkerGroupAllocator(pool)
        self._lock = threading.RLock()
        self._queue = AdmissionQueue(fleet, clock())
        self._models: dict[str, ModelAdmissionState] = {}
        self._running_rounds: Counter[GroupKey] = Counter()
        self._rebalanced_at, self._p95_start_delay = clock(), 0.0

    def __len__(self) -> int:
        return len(self._models)

    def configure(self, fleet: FleetConfig) -> None:
        with self._lock:
            self._queue.fleet = fleet
            self._update_capacity()

    def add_model(self, config: ModelConfig, month_gpu_hours: float) -> None:
        """`month_gpu_hours` is the usage that the model's ledger records for this month."""
        with self._lock:
            self._models[config.name] = ModelAdmissionState(config)
            member = QueueMember(
                config.budget, config.workers.count, config.workers, month_gpu_hours
            )
            self._queue.register_model(config.name, member)
            self._update_capacity()

    def remove_model(self, name: str) -> Usage:
        """Return the model's usage that is not yet recorded in its ledger."""
        with self._lock:
            model = self._models.pop(name)
            self._queue.withdraw(name)
            self._update_capacity()
            model.drop_unsaved()
            return model.unrecorded_usage

    def read(self, config: ModelConfig, plan: RoundPlan) -> Future[Any]:
        model = self._models[config.name]
        times = model.read_times[plan.number] = [self._clock()] * 2

        def on_done(read: Future[Any]) -> None:
            times[1], model.last_read_failed = self._clock(), read.exception() is not None

        reader_index = _ISOLATED_READER_INDEX if model.last_read_failed else 0
        future = self._pool.read(model.get_group_config(reader_index), plan)
        future.add_done_callback(on_done)
        return future

    def train(self, request: TrainRequest, data: Any) -> Future[TrainResult]:
        name, pending = request.config.name, PendingRound(request, data, Future(), self._clock())
        with self._lock:
            model = self._models[name]
            model.set_pending_round(pending)
            self._queue.submit(name, model.estimate_seconds(request.plan), pending.queued_at)
        self._dispatch()
        return pending.future

    def save(self, request: TrainRequest) -> Future[str]:
        model = self._models[request.config.name]
        result: Future[str] = Future()

        def on_done(saving: Future[str]) -> None:
            with self._lock:
                if error := saving.exception():
                    model.record_failure(error, 0, self._clock())
                else:
                    model.record_checkpoint(request.plan.number)
            result.set_exception(error) if error else result.set_result(saving.result())

        config = model.get_group_config(model.group_index)
        self._pool.save(replace(request, config=config)).add_done_callback(on_done)
        return result

    def may_retrain(self, name: str, cause: RetrainCause) -> bool:
        """Return whether a retrain may be planned now."""
        with self._lock:
            reason = self._queue.request_retrain(name, cause, self._clock())
            self._models[name].retrain_deferral_reason = reason
            return not reason

    def set_suspension(self, name: str, frozen: str | None, paused: str | None) -> None:
        """Set why the model is suspended. With unsaved rounds, this applies after the next."""
        with self._lock:
            model = self._models[name]
            model.frozen, model.paused = frozen, paused
            if not model.unsaved_seconds or not (frozen or paused):
                self._apply_suspension(model)

    def get_blocking_reason(self, name: str) -> str | None:
        """Return why the model's round cannot start even though all workers are free."""
        with self._lock:
            queue = self._queue
            is_blocked = name in queue.blocked and not queue.running
            return queue.get_block_reason(name) if is_blocked else None

    def pop_utilization_violation(self, name: str) -> str | None:
        """Return, once, why the model should be paused for low GPU utilization."""
        with self._lock:
            model = self._models[name]
            exempt = not model.gpu or model.config.budget.tier == "critical"
            if exempt or model.streak.violation_count < MAX_VIOLATIONS:
                return None
            flag, model.streak = model.streak.warning, UtilizationWindow()
            return f"{MAX_VIOLATIONS} times in a row, {flag}"

    def pop_unrecorded_usage(self, name: str, min_idle_seconds: float) -> Usage | None:
        with self._lock:
            model = self._models[name]
            usage, min_idle = model.unrecorded_usage, min_idle_seconds / len(self._models)
            if not (usage.lost or usage.restarting) and usage.idle < min_idle:
                return None
            model.unrecorded_usage = Usage()
            return usage

    def get_status(self, name: str) -> AdmissionStatus:
        with self._lock:
            queue, model = self._queue, self._models[name]
            reason = model.retrain_deferral_reason
            deferral = reason and f"a retrain waits: {reason}"
            budget_warnings = limits.list_budget_warnings(queue.list_budget_usage(name))
            flags = [*budget_warnings, model.streak.warning, model.paused]
            return AdmissionStatus(
                waiting=queue.get_wait_reason(name) or deferral,
                flags=list(filter(None, flags)),
                queue_depth=len(queue.waiting) + len(queue.blocked),
                p95_start_delay=self._p95_start_delay,
            )

    def rebalance(self) -> None:
        now, queue = self._clock(), self._queue
        with self._lock:
            queue.refresh_blocked_jobs(now)
            self._p95_start_delay, busy = queue.compute_start_delay(now), set(+self._running_rounds)
            overloaded_sections = [
                self._models[job.model].config.workers for job in queue.list_unmet_demand(now)
            ]
        self._allocator.scale_groups(queue.fleet, overloaded_sections, busy)
        with self._lock:
            queue.capacity = self._allocator.get_capacity(queue.fleet)
            self._attribute_idle_time(now - self._rebalanced_at, busy)
            self._rebalanced_at = now
        self._dispatch()

    def _update_capacity(self) -> None:
        fleet = self._queue.fleet
        self._allocator.reserved_counts = count_reserved_groups(
            (model.config for model in self._models.values()), fleet
        )
        self._queue.capacity = self._allocator.get_capacity(fleet)

    def _apply_suspension(self, model: ModelAdmissionState) -> None:
        member = self._queue.members[model.config.name]
        member.frozen, member.paused = model.frozen, model.paused

    def _attribute_idle_time(self, seconds: float, busy: set[GroupKey]) -> None:
        for group, allocation in self._allocator.allocations.items():
            idle = allocation.standby + (0 if group in busy else allocation.workers)
            users = [model for model in self._models.values() if model.config.workers == group[0]]
            for model in users:
                model.unrecorded_usage.idle += idle * seconds / len(users)

    def _dispatch(self) -> None:
        with self._lock:
            now = self._clock()
            started = [
                self._assign_group(self._models[job.model], now)
                for job in self._queue.start_jobs(now)
            ]
        for model, group, pending in started:
            request = replace(pending.train_request, config=model.get_group_config(group[1]))
            training = self._pool.train(request, pending.data)
            training.add_done_callback(partial(self._finish_round, model, group, pending))

    def _assign_group(
        self, model: ModelAdmissionState, now: float
    ) -> tuple[ModelAdmissionState, GroupKey, PendingRound]:
        """Keep the model on its worker group if that is free or has its unsaved rounds."""
        section, pending, model.pending_round = model.config.workers, model.pending_round, None
        assert pending is not None
        free = [
            index
            for index in self._allocator.list_available_groups(section)
            if not self._running_rounds[section, index]
        ]
        if free and model.group_index not in free and not model.unsaved_seconds:
            model.group_index = free[0]
        self._running_rounds[section, model.group_index] += 1
        pending.sent_at = now
        return model, (section, model.group_index), pending

    def _finish_round(
        self,
        model: ModelAdmissionState,
        group: GroupKey,
        pending: PendingRound,
        training: Future[TrainResult],
    ) -> None:
        name, now = model.config.name, self._clock()
        allocation = self._allocator.get_allocation(group)
        with self._lock:
            self._running_rounds[group] -= 1
            if error := training.exception():
                current = self._allocator.allocations.get(group)
                started_at = max(pending.sent_at, current.since) if current else now
                worker_seconds = max(now - started_at, 0) * group[0].count
                model.record_failure(error, worker_seconds, now)
            else:
                result = training.result()
                worker_seconds = result.seconds * result.worker_count
                model.gpu = allocation.gpu if allocation else model.gpu
                is_spot = bool(allocation and allocation.spot)
                metrics = {"loader_wait_seconds": model.record_training(pending, result, now)}
                metrics |= {"gpu": float(model.gpu), "spot": float(is_spot)}
            self._queue.finish(name, worker_seconds)
            self._apply_suspension(model)
            is_blocked = bool(self._queue.get_block_reason(name))
        if error:
            pending.future.set_exception(error)
        else:
            metrics |= result.worker_metrics
            is_retiring = result.is_group_retiring or is_blocked
            result = replace(result, worker_metrics=metrics, is_group_retiring=is_retiring)
            pending.future.set_result(result)
        self._dispatch()
