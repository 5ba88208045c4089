"""Whether memory, round time and restart time stay flat: python -m benchmarks.soak [--rounds N]

One `run` with the server on takes rounds of 32 rows. It ends with its idle CPU use, Ray's included.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from benchmarks.cliffs import gigabytes, start
from benchmarks.freshness import wait
from cl_runtime.store.model_store import ModelStore
from tests.support.servers import find_free_port
from tests.support.streams import append_stream_file, make_table, write_project

ROWS = 32


def restart(directory: Path, name: str) -> float:
    """Seconds for a `run` that starts, commits one round and exits."""
    append_stream_file(directory, name, make_table(ROWS))
    began = time.monotonic()
    if start(directory / "model.yaml", "--until-idle").wait():
        raise SystemExit("`run` failed")
    return time.monotonic() - began


def command_seconds(*arguments: object) -> float:
    def once() -> float:
        began, command = time.monotonic(), [sys.executable, "-m", "cl_runtime", *arguments]
        subprocess.run(command, check=True, stdout=subprocess.DEVNULL)
        return time.monotonic() - began

    return median(once() for _ in range(5))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=10_000)
    part = parser.parse_args().rounds // 10
    with tempfile.TemporaryDirectory() as name:
        triggers = {"min_rows": ROWS, "max_rows": ROWS}
        config = write_project(
            directory := Path(name), 40_000, triggers=triggers, mlflow=True, training={}
        )
        ledger = ModelStore(config).ledger
        restart(directory, "a")
        print(f"restart {restart(directory, 'b'):.1f} s", flush=True)
        process = start(directory / "model.yaml", "--port", str(find_free_port()))

        def commit(name: str, rounds: int) -> float:
            ledger.refresh()
            expected, began = ledger.state.round_count + rounds, time.monotonic()
            append_stream_file(directory, name, make_table(rounds * ROWS, expected))
            wait(
                lambda: (
                    (time.sleep(0.1), ledger.refresh()) and ledger.state.round_count >= expected
                ),
                900,
            )
            return (time.monotonic() - began) / rounds

        try:
            commit("c", 1)
            for number in range(10):
                seconds = commit(f"d{number}", part)
                line = f"{ledger.state.round_count:7,} rounds: {seconds * 1e3:.0f} ms each"
                print(f"{line}, {gigabytes(process):.2f} GB", flush=True)
            time.sleep(35)
            members = [process, *process.children(recursive=True)]
            before = sum(sum(member.cpu_times()[:2]) for member in members)
            time.sleep(10)
            used = sum(sum(member.cpu_times()[:2]) for member in members) - before
            print(f"idle: {used / 10:.0%} of a core")
        finally:
            process.terminate()
            process.wait()
        print(f"restart {restart(directory, 'e'):.1f} s")
        print(f"status {command_seconds('status', directory / 'model.yaml'):.2f} s")
        print(f"--help {command_seconds('--help'):.2f} s")


if __name__ == "__main__":
    main()
