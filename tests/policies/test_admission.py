from hypothesis import given, settings
from hypothesis import strategies as st

from benchmarks.fleet import simulate
from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.sections.budget import BudgetConfig
from cl_runtime.policies.scheduling import utilization
from cl_runtime.policies.scheduling.admission_queue import AdmissionQueue, QueueMember
from cl_runtime.policies.scheduling.scheduler import RoundJob, WorkerCapacity, schedule_jobs

DAY = 86_400


def create_job(name, workers=1, seconds=10, since=0, tier="standard"):
    return RoundJob(name, tier, workers, seconds, since)


def create_queue(count, workers=4, budget=None, **fleet):
    queue = AdmissionQueue(FleetConfig(**fleet), 0)
    queue.capacity = WorkerCapacity(workers)
    for n in range(count):
        queue.register_model(f"m{n}", QueueMember(budget or BudgetConfig(owner="ads"), 1))
    return queue


def test_small_jobs_backfill_only_if_the_large_one_is_not_delayed():
    waiting = [
        create_job("large", 4),
        create_job("slow", 1, 500, since=1),
        create_job("quick", 1, 50, since=2),
    ]
    start, waits = schedule_jobs(waiting, [create_job("running", 2, 100)], WorkerCapacity(4), 10)
    assert [job.model for job in start] == ["quick"]
    assert "kept for large" in waits["slow"]


def test_an_old_batch_job_goes_before_new_standard_ones():
    waiting = [create_job("new", since=4000), create_job("old", tier="batch")]
    assert schedule_jobs(waiting, [], WorkerCapacity(1), 4000).started_jobs[0].model == "old"


JOBS = st.tuples(st.integers(1, 9), st.sampled_from(["critical", "standard", "batch"]))


@settings(derandomize=True, deadline=None)
@given(st.lists(JOBS, min_size=1, max_size=12), st.integers(1, 8), st.integers(0, 8))
def test_capacity_limits_hold_and_each_job_starts_or_has_a_wait_reason(jobs, workers, reserved):
    waiting = [create_job(str(n), size, tier=tier) for n, (size, tier) in enumerate(jobs)]
    room = WorkerCapacity(workers, reserved)
    start, waits = schedule_jobs(waiting, [], room, 0)
    assert 0 < sum(job.worker_count for job in start) <= workers
    assert sum(job.worker_count for job in start if job.tier != "critical") <= room.shared_count
    assert len(start) + len(waits) == len(waiting)


def test_an_owner_near_the_limit_runs_one_round_at_a_time_until_the_month_ends():
    queue = create_queue(3, gpu_hours={"ads": 1})
    for name in queue.members:
        queue.submit(name, 3600, 0)
    (first,) = queue.start_jobs(0)
    queue.finish(first.model, 3600)
    queue.refresh_blocked_jobs(DAY)
    assert not queue.start_jobs(DAY) and "over budget: the owner ads" in queue.get_wait_reason("m1")
    queue.refresh_blocked_jobs(31 * DAY)
    assert len(queue.start_jobs(31 * DAY)) == 1 and queue.compute_start_delay(31 * DAY) == 0


def test_drift_retrains_are_capped_by_the_hour():
    queue = create_queue(5, workers=100, retrains_per_hour=2)
    assert [queue.request_retrain(name, "drift", 0) is None for name in queue.members].count(
        True
    ) == 2
    assert queue.request_retrain("m4", "schedule", 0) is None
    assert queue.request_retrain("m3", "drift", 3601) is None


def test_scheduled_retrains_fill_to_the_target_and_none_waits_past_the_window():
    queue = create_queue(8)
    for name in queue.members:
        if not queue.request_retrain(name, "schedule", 0):
            queue.submit(name, DAY, 0)
    assert len(queue.start_jobs(0)) == 3
    assert queue.request_retrain("m7", "schedule", 3600)
    assert not queue.request_retrain("m7", "schedule", queue.fleet.window)


def test_only_a_job_with_a_backlog_can_be_flagged():
    busy = slow_stream = utilization.UtilizationWindow()
    for _ in range(1800):
        busy = utilization.record_round(busy, 0.25, 1, loader=0.75, checkpoint=0)
        slow_stream = utilization.record_round(slow_stream, 0.25, 1, loader=0.75, checkpoint=None)
    assert (
        busy.violation_count == 3 and "25% busy for 10 minutes; it waits for data" in busy.warning
    )
    assert not slow_stream.warning
    assert "batch_size" in utilization.record_round(slow_stream, 700, 0.2, 0, None).warning
    assert not utilization.record_round(busy, 700, 0.9, 0, 0).violation_count


def test_simulated_fleet_bounds_start_delays_and_respects_budgets_and_freezes():
    result = simulate(count=500, days=6)
    scheduled, first_come = result["start_delay_seconds"], result["first_come_start_delay_seconds"]
    assert scheduled["critical"]["p95"] < min(60, first_come["critical"]["p95"] / 10)
    assert all(group["most"] < DAY for group in scheduled.values())
    assert result["budgets_reached"] > 10 and result["worst_overrun_in_rounds"] <= 1
    assert not result["started_during_freeze"] and result["hours_asking_for_nodes"]
