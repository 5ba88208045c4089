"""Add 5,000 made-up rows to the SQLite file that configs/own-source.yaml reads."""

import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import numpy as np

if __name__ == "__main__":
    path = Path(sys.argv[1])
    path.parent.mkdir(parents=True, exist_ok=True)
    a, b, noise = np.random.default_rng().normal(size=(3, 5000))
    rows = zip(a.tolist(), b.tolist(), (a - b > noise).tolist(), strict=True)
    with closing(sqlite3.connect(path)) as database, database:
        database.execute("CREATE TABLE IF NOT EXISTS events (a REAL, b REAL, y INTEGER)")
        database.executemany("INSERT INTO events VALUES (?, ?, ?)", rows)
