import pytest

from cl_runtime.cluster.workers import gpu_utilization


@pytest.mark.parametrize(
    ("percent_by_time", "expected"),
    [({}, {}), ({1: 10}, {}), ({3: 90, 1: 10, 2: 70}, {"device_use": 0.8})],
)
def test_window_that_began_before_the_round_is_left_out(monkeypatch, percent_by_time, expected):
    monkeypatch.setattr(gpu_utilization, "_read_samples", lambda device, since: percent_by_time)
    with (
        gpu_utilization.measure_utilization("cuda:0") as gpu,
        gpu_utilization.measure_utilization("cpu") as cpu,
    ):
        pass
    assert (gpu, cpu) == (expected, {})
