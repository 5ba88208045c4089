"""A replica's inbox and an ingestor on one store, with a clock that the test advances."""

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import clean_records, clean_table
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.store.ingestion.inbox import InboxWriter
from cl_runtime.store.ingestion.ingestion_state import read_ingestion_status
from cl_runtime.store.ingestion.live_log import LiveFeatureFollower
from cl_runtime.store.ingestion.sources import open_training_source
from cl_runtime.store.model_store import ModelStore

DAY = 86_400.0
T0 = 1_357_000_000.0
"""When the replayed data begins."""
LIVE = {"by": ["k"], "half_lives": ["1h", "7d"]}


def make_config(directory, live=None, data=None, task="binary", **sections):
    history = directory / "history.csv"
    if not history.exists():
        lines = (f"h{i},{T0 - 100 + i},{T0 - 90 + i},{i % 2},{i},k{i % 3}" for i in range(40))
        history.write_text("\n".join(["id,t,lt,y,x,k", *lines, ""]))
    times = {"id": "id", "event_time": "t", "label_time": "lt"}
    return ModelConfig.model_validate(
        {
            "name": "m",
            "store": str(directory / "store"),
            "data": {"history": str(history), **times, **(data or {})},
            "label": {"column": "y", "task": task},
            "features": {"numeric": ["x"], "categorical": ["k"], "live": live},
            **sections,
        }
    )


class IngestionHarness:
    """Logs served rows and labels, runs ingestion, and reads the rows that it releases."""

    def __init__(self, config):
        self.config, self.store, self.now = config, ModelStore(config), 1_700_000_000.0
        self.inbox = InboxWriter(self.store, config, lambda: self.now)
        self.ingestor = Ingestor(self.store, config)
        self.follower = LiveFeatureFollower(self.store, config)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.inbox.close()
        self.ingestor.close()

    def serve(self, *records):
        """Log rows as a replica does: dicts, or one table."""
        is_table = isinstance(records[0], pa.Table)
        rows = (
            clean_table(records[0], self.config)
            if is_table
            else clean_records(records, self.config)
        )
        if not self.config.data.id:
            rows = rows.set_column(0, columns.ID, pa.array([str(r["id"]) for r in records]))
        rows = rows.append_column(columns.VERSION, pa.repeat(7, len(rows)))
        if self.config.features.live:
            self.follower.refresh()
            values = self.follower.get_values(rows)
            live = pa.FixedSizeListArray.from_arrays(values.ravel(), values.shape[1])
            rows = rows.append_column(columns.LIVE, live)
        self.inbox.log_rows(rows)
        self.inbox.flush()
        return rows

    def add_labels(self, *labels):
        return self.inbox.add_labels(list(labels))

    def ingest_all(self, after=0.0):
        self.now += after
        while self.ingestor.step(self.now):
            pass

    def restart(self):
        self.ingestor.close()
        self.ingestor = Ingestor(self.store, self.config)

    @property
    def status(self):
        return read_ingestion_status(self.store)

    def get_counts(self, group):
        return getattr(self.status, group).model_dump(exclude_defaults=True)

    def read_released(self, name="stream"):
        source = open_training_source(ModelStore(self.config), self.config, name)
        return source.read(source.waiting({}))

    def list_labels(self):
        rows = self.read_released()
        return list(zip(rows[columns.ID].to_pylist(), rows[columns.LABEL].to_pylist(), strict=True))
