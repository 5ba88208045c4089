import subprocess
import sys
from pathlib import Path

import pytest

FAULTS = (
    "mlflow_outage commit_reply_lost reader kafka_outage worker_mid_checkpoint s3_outage "
    "node controller_mid_commit"
)


@pytest.mark.ray
def test_a_short_chaos_run_loses_and_repeats_nothing():
    command = [sys.executable, "-m", "benchmarks.chaos", "--only", *FAULTS.split()]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert result.stdout.count("ok: ") == 4
