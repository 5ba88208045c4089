"""A source of your own: a SQLite table that only gains rows. See configs/own-source.yaml."""

import sqlite3
from pathlib import Path

from cl_runtime.data.clean import clean_records, locate
from cl_runtime.data.spans import Span


class SqliteSource:
    poll_interval = 1.0

    def __init__(self, location, config, *, growing):
        file = Path(location.removeprefix("sqlite://")).resolve().as_uri()
        self.config = config
        self.database = sqlite3.connect(f"{file}?mode=ro", uri=True, check_same_thread=False)
        self.database.row_factory = sqlite3.Row

    def waiting(self, cursor):
        start = cursor["events"].offset if "events" in cursor else 0
        stop = self.database.execute("SELECT max(rowid) FROM events").fetchone()[0] or 0
        return [Span(partition="events", start=start, stop=stop)] if stop > start else []

    def take(self, waiting, limit):
        return [s.model_copy(update={"stop": min(s.stop, s.start + limit)}) for s in waiting]

    def read(self, spans):
        query = "SELECT rowid - 1 AS _at, * FROM events WHERE rowid > ? AND rowid <= ? ORDER BY 1"
        found = [dict(r) for s in spans for r in self.database.execute(query, (s.start, s.stop))]
        rows = clean_records(found, self.config)
        return locate(rows, "events", [record["_at"] for record in found], self.config)

    def committed(self, cursor):
        pass

    def close(self):
        self.database.close()
