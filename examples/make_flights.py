"""Write a history and a stream of New York flights. It needs the `demo` extra.

python examples/make_flights.py configs/data/flights
"""

import sys
from pathlib import Path

from cl_runtime.demo.flights import load_flights

HISTORY, STREAM, FILE = 60_000, 30_000, 5_000

directory, flights = Path(sys.argv[1]), load_flights()
(directory / "stream").mkdir(parents=True, exist_ok=True)
flights[:HISTORY].to_parquet(directory / "history.parquet", index=False)
for start in range(HISTORY, HISTORY + STREAM, FILE):
    flights[start : start + FILE].to_parquet(directory / "stream" / f"{start}.parquet", index=False)
