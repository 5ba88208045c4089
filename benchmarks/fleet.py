"""Take a fleet through a month of the real admission queue, on a simulated clock.

The month has a drift storm, a spot drought and a freeze. The yardstick is a first-come-first-served
queue with the same models and workers, and no other rule.
"""

import argparse
import heapq
import json
import random
import time
from collections import Counter, defaultdict, deque
from dataclasses import dataclass, replace

import numpy as np

from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.sections.budget import BudgetConfig
from cl_runtime.policies.scheduling.admission_queue import AdmissionQueue, QueueMember
from cl_runtime.policies.scheduling.scheduler import WorkerCapacity

HOUR, DAY = 3600, 86_400
START = 1_798_761_600  # 1 January 2027
TICK, REVIEW = 10, 300
LARGE = 16


@dataclass(frozen=True)
class Model:
    name: str
    budget: BudgetConfig
    workers: int
    every: float
    seconds: float
    nightly: bool


def make_fleet(count, days):
    """One model in twenty is critical. One in ten, and four owners of forty, run out of budget."""
    dice, models, needs = random.Random(0), [], Counter()
    for n in range(count):
        critical = n % 20 == 0
        tier = "critical" if critical else "batch" if n % 3 == 0 else "standard"
        workers = dice.choices([1, 2, 8, LARGE], [85, 10, 4, 1])[0]
        workers, every = (min(workers, 2), HOUR) if critical else (workers, 6 * HOUR)
        seconds = dice.uniform(60, 300) if critical else dice.uniform(120, 480)
        hours = days * DAY / every * seconds * workers / HOUR
        owner = "core" if critical else f"team-{dice.randrange(40)}"
        limit = 0.7 * hours if n % 10 == 1 else None
        budget = BudgetConfig(tier=tier, owner=owner, gpu_hours=limit)
        models.append(Model(f"m{n}", budget, workers, every, seconds, n % 4 == 2))
        needs[owner] += hours
    owners = {f"team-{n}": needs[f"team-{n}"] for n in range(4)}
    return models, FleetConfig(gpu_hours=owners, window=20 * HOUR, retrains_per_hour=count // 100)


class FirstCome:
    """As much of `AdmissionQueue` as the simulation calls."""

    def __init__(self, models):
        self.capacity, self.blocked, self.members = WorkerCapacity(0), {}, {}
        self._sizes, self._line, self._used = {m.name: m.workers for m in models}, deque(), 0

    def submit(self, name, seconds, now):
        self._line.append(name)

    def start(self, now):
        started = []
        while self._line and self._used + self._sizes[self._line[0]] <= self.capacity.worker_count:
            started.append((name := self._line.popleft(), self._sizes[name]))
            self._used += self._sizes[name]
        return started

    def finish(self, name, worker_seconds):
        self._used -= self._sizes[name]

    def request_retrain(self, name, cause, now):
        return None

    def refresh_blocked_jobs(self, now):
        pass

    def list_unmet_demand(self, now):
        return []


class Admitted(AdmissionQueue):
    def __init__(self, models, fleet):
        super().__init__(fleet, START)
        for model in models:
            self.register_model(model.name, QueueMember(model.budget, model.workers))

    def start(self, now):
        return [(job.model, job.worker_count) for job in self.start_jobs(now)]


class Month:
    def __init__(self, queue, models, workers, days):
        self.queue, self.models, self.days = queue, {m.name: m for m in models}, days
        self.capacity, self.dice = (
            WorkerCapacity(workers, reserved_count=workers // 8),
            random.Random(1),
        )
        self.events = [(START + self.dice.uniform(0, m.every), m.name, 0, 0) for m in models]
        heapq.heapify(self.events)
        self.asked, self.retrains, self.was_held = {}, {}, set()
        self.delays, self.spent, self.largest = defaultdict(list), Counter(), Counter()
        self.used, self.use, self.slowest, self.deepest, self.short = 0, [], 0.0, 0, 0
        self.waiting, self.started_frozen = {}, 0

    def during(self, share, hours, now):
        return 0 <= now - (START + int(share * self.days) * DAY) < hours * HOUR

    def run(self):
        for now in range(START, START + self.days * DAY, TICK):
            while self.events and self.events[0][0] <= now:
                self.happen(*heapq.heappop(self.events))
            if (now - START) % REVIEW == 0:
                self.review(now)
            began = time.thread_time()
            started = self.queue.start(now)
            self.slowest = max(self.slowest, time.thread_time() - began)
            for name, workers in started:
                self.begin(self.models[name], workers, now)
        return self

    def happen(self, at, name, workers, seconds):
        """A round ends, or with no workers, new rows are due."""
        model = self.models[name]
        if not workers:
            heapq.heappush(self.events, (at + model.every, name, 0, 0))
            if name not in self.asked:
                self.ask(name, model.seconds, at)
            return
        self.queue.finish(name, workers * seconds)
        self.used -= workers
        del self.asked[name]
        for whose in (name, model.budget.owner):
            self.spent[whose] += workers * seconds / HOUR
            self.largest[whose] = max(self.largest[whose], workers * seconds / HOUR)

    def ask(self, name, seconds, now):
        self.asked[name], self.waiting[name] = seconds, now
        self.queue.submit(name, seconds, now)

    def begin(self, model, workers, now):
        delay, tier = now - self.waiting.pop(model.name), model.budget.tier
        self.started_frozen += tier != "critical" and self.during(0.8, 8, now)
        if model.name not in self.was_held:
            for group in (tier, *(["large"] if model.workers == LARGE else [])):
                self.delays[group].append(delay)
        self.was_held.discard(model.name)
        seconds = self.asked[model.name] * self.dice.uniform(0.6, 1.4)
        self.used += workers
        heapq.heappush(self.events, (now + seconds, model.name, workers, seconds))

    def review(self, now):
        queue, drought = self.queue, self.during(0.55, 24, now)
        queue.capacity = (
            replace(self.capacity, worker_count=self.capacity.worker_count // 2)
            if drought
            else self.capacity
        )
        frozen = "an incident" if self.during(0.8, 8, now) else None
        for member in queue.members.values():
            member.frozen = frozen
        self.was_held.update(queue.blocked)
        queue.refresh_blocked_jobs(now)
        self.was_held.update(queue.blocked)
        if (now - START) % DAY == 2 * HOUR:
            nightly = {m.name: "schedule" for m in self.models.values() if m.nightly}
            self.retrains = self.retrains | nightly
        if self.during(0.3, REVIEW / HOUR, now):
            self.retrains |= dict.fromkeys(self.models, "drift")
        put_off = False
        for name, cause in list(self.retrains.items()):
            if name not in self.asked:
                if not (reason := queue.request_retrain(name, cause, now)):
                    del self.retrains[name]
                    self.ask(name, 6 * self.models[name].seconds, now)
                put_off |= bool(reason) and "put off" in reason
        self.use += [self.used / queue.capacity.worker_count] if put_off and not drought else []
        self.deepest = max(self.deepest, len(self.waiting))
        self.short += bool(queue.list_unmet_demand(now))

    def start_delays(self):
        """Rounds that still wait at the end count with the time that they have waited."""
        end, delays = START + self.days * DAY, {k: list(v) for k, v in self.delays.items()}
        for name in self.waiting.keys() - self.was_held - self.queue.blocked.keys():
            delays[self.models[name].budget.tier].append(end - self.waiting[name])
        return {
            group: {"rounds": len(d), "p95": round(np.percentile(d, 95)), "most": round(max(d))}
            for group, d in sorted(delays.items())
        }


def simulate(count=2000, days=30):
    (models, fleet), workers = make_fleet(count, days), count * 128 // 2000
    ours = Month(Admitted(models, fleet), models, workers, days).run()
    plain = Month(FirstCome(models), models, workers, days).run()
    limits = fleet.gpu_hours | {m.name: m.budget.gpu_hours for m in models if m.budget.gpu_hours}
    overruns = [(ours.spent[k] - v) / ours.largest[k] for k, v in limits.items() if ours.spent[k]]
    return {
        "models": count,
        "workers": workers,
        "start_delay_seconds": ours.start_delays(),
        "first_come_start_delay_seconds": plain.start_delays(),
        "budgets_reached": sum(overrun >= 0 for overrun in overruns),
        "worst_overrun_in_rounds": round(max(overruns), 2),
        "started_during_freeze": ours.started_frozen,
        "utilisation_while_retrains_wait": round(float(np.mean(ours.use)), 2),
        "hours_asking_for_nodes": round(ours.short * REVIEW / HOUR, 1),
        "deepest_queue": ours.deepest,
        "slowest_decision_ms": round(1000 * ours.slowest, 1),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", type=int, default=2000)
    parser.add_argument("--days", type=int, default=30, choices=range(5, 32), metavar="5..31")
    arguments = parser.parse_args()
    print(json.dumps(simulate(arguments.models, arguments.days), indent=2))
