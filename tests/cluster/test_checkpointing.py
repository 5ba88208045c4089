"""When the loop checkpoints: with slow saves, with a retiring group, and after failures."""

from concurrent.futures import Future
from dataclasses import replace
from itertools import pairwise

import pytest

from cl_runtime.cluster.durability import check_store_is_mounted
from cl_runtime.cluster.rpc.messages import WorkLostError
from cl_runtime.errors import ConfigError
from cl_runtime.store.ledger.entries import CommitEntry
from tests.support.inline import InlineWorkers, LoopDriver
from tests.support.streams import append_stream_file, make_table, write_project

ROUND_SECONDS, SAVE_SECONDS = 5, 10
YOUNG_INTERVAL = (2 * SAVE_SECONDS * 3600) ** 0.5


class SlowWorkers(InlineWorkers):
    """Completes rounds and saves after a fixed number of simulated seconds."""

    def __init__(self):
        super().__init__()
        self.now, self.is_retiring, self.scheduled, self.calls = 0, False, [], []

    def train(self, request, data):
        result = replace(super().train(request, data).result(), is_group_retiring=self.is_retiring)
        return self._schedule_result("train", ROUND_SECONDS, result)

    def save(self, request):
        return self._schedule_result("save", SAVE_SECONDS, super().save(request).result())

    def run(self, driver, seconds):
        for _ in range(seconds):
            self.now += 1
            for due_time, future, result in self.scheduled:
                if due_time == self.now:
                    (
                        future.set_exception
                        if isinstance(result, WorkLostError)
                        else future.set_result
                    )(result)
            driver.tick(seconds=1)

    def crash(self):
        self.scheduled = [
            (self.now + 1, f, WorkLostError("killed")) for _, f, _ in self.scheduled if not f.done()
        ]

    def get_call_times(self, call):
        return [due_time for name, due_time in self.calls if name == call]

    def _schedule_result(self, name, seconds, result):
        self.calls.append((name, self.now))
        self.scheduled.append((self.now + seconds, future := Future(), result))
        return future


@pytest.fixture
def slow_loop(tmp_path):
    config = write_project(tmp_path, 300, training={"epochs": 1}, triggers={"max_rows": 16})
    driver = LoopDriver(config, workers := SlowWorkers())
    workers.run(driver, 20)
    assert driver.state.round_count == 1
    workers.calls.clear()
    return driver, workers


def test_a_backlog_is_saved_in_the_background_at_youngs_interval(slow_loop, tmp_path):
    driver, workers = slow_loop
    append_stream_file(tmp_path, "0", make_table(4000, 1))
    workers.run(driver, 600)
    first, second = workers.get_call_times("save")
    assert second - (first + SAVE_SECONDS) == pytest.approx(YOUNG_INTERVAL, rel=0.1)
    assert {b - a for a, b in pairwise(workers.get_call_times("train"))} == {ROUND_SECONDS}
    assert driver.state.round_count > 100


def test_a_slow_stream_is_committed_as_soon_as_the_learner_is_idle(slow_loop, tmp_path):
    driver, workers = slow_loop
    for number in range(5):
        append_stream_file(tmp_path, str(number), make_table(16, number))
        workers.run(driver, 7)
    workers.run(driver, 2 * SAVE_SECONDS + ROUND_SECONDS)
    assert driver.state.rows["stream"].trained == 80
    assert len(workers.get_call_times("save")) < 5


def test_a_retiring_group_commits_before_any_further_round(slow_loop, tmp_path):
    driver, workers = slow_loop
    append_stream_file(tmp_path, "0", make_table(4000, 1))
    workers.run(driver, 30)
    workers.is_retiring = True
    workers.run(driver, ROUND_SECONDS)
    workers.is_retiring, trained = False, len(workers.get_call_times("train"))
    while driver.state.round_count == 1:
        workers.run(driver, 1)
    assert driver.state.round_count == 1 + trained
    assert workers.get_call_times("train")[trained] == workers.now < 100


def test_kills_with_progress_between_them_are_no_crash_loop(slow_loop, tmp_path):
    driver, workers = slow_loop
    append_stream_file(tmp_path, "0", make_table(4000, 1))
    for _ in range(8):
        workers.run(driver, 25)
        workers.crash()
    assert not driver.state.paused
    assert sum(isinstance(entry, CommitEntry) for _, entry in driver.store.ledger.read()) >= 8


def test_a_worker_rejects_an_unmounted_store(slow_loop, tmp_path):
    config = slow_loop[0].loop.config
    check_store_is_mounted(config)
    with pytest.raises(ConfigError, match="does not see the store"):
        check_store_is_mounted(config.model_copy(update={"store": str(tmp_path / "unmounted")}))
