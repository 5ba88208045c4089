import os
import signal
import subprocess

from cl_runtime.cluster.reaper import reap_processes


def test_only_processes_of_the_private_home_are_ended(tmp_path):
    (home := tmp_path / "home").mkdir()
    with reap_processes(str(home)):
        private, other = (
            subprocess.Popen(["sleep", "100"], env=os.environ | {"HOME": f"{home}{suffix}"})
            for suffix in ("", "2")
        )
    with other:
        has_survived = other.poll() is None
        other.kill()
    assert (private.wait(), has_survived, home.exists()) == (-signal.SIGKILL, True, False)
