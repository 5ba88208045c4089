import json
import subprocess
import sys

import pytest

from cl_runtime.cluster.spot import read_notice, wait_for_notice
from tests.support.metadata import serve_metadata

NOTICE = json.dumps({"action": "terminate", "time": "2030-01-01T00:02:00Z"})
DEADLINE = 1_893_456_120


@pytest.fixture
def metadata():
    with serve_metadata() as server:
        yield server


def test_a_notice_gives_its_deadline(metadata):
    metadata.replies = [(404, "Not Found"), (200, NOTICE)]
    assert [read_notice(metadata.address) for _ in range(2)] == [None, DEADLINE]


def test_the_watcher_retries_after_errors(metadata):
    metadata.replies = [(404, ""), (503, ""), (200, "<html>"), (200, "{}"), (200, NOTICE)]
    assert wait_for_notice(metadata.address, interval=0) == DEADLINE
    assert not metadata.replies


def test_the_watcher_has_no_default_address():
    result = subprocess.run(
        [sys.executable, "-m", "cl_runtime.cluster.spot"], capture_output=True, text=True
    )
    assert result.returncode == 2
    assert "required: --metadata" in result.stderr
