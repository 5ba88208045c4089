"""Configs and rows for tests of live features."""

import numpy as np
import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns

TIMES = {"event_time": "t", "label_time": "lt"}


def make_live_config(task="binary", data=TIMES, half_lives=("20s", 7), **live):
    live = {"by": ["k"], "half_lives": half_lives, "sums": ["x"], "max_classes": 3, **live}
    return ModelConfig(
        name="m",
        data={"history": "h", **data},
        label={"column": "y", "task": task},
        features={"numeric": ["x"], "live": live},
    )


def draw_live_columns(seed, row_count, task="binary"):
    rng = np.random.default_rng(seed)
    t = np.sort(rng.integers(0, row_count, row_count)).astype(float)
    y = rng.integers(0, 2 if task == "binary" else 5, row_count).astype(float)
    return {
        "t": t,
        "lt": np.where(rng.random(row_count) < 0.2, np.nan, t + rng.integers(0, 40, row_count)),
        "y": np.where(rng.random(row_count) < 0.1, np.nan, y),
        "w": rng.choice([0.5, 1, 3], row_count),
        "k": rng.choice(list("abc"), row_count),
        "x": np.where(rng.random(row_count) < 0.1, np.nan, rng.uniform(1, 9, row_count)),
    }


def make_live_table(config, sample):
    label = pa.array(sample["y"], from_pandas=True)
    values = {
        columns.EVENT_TIME: sample["t"] if config.data.event_time else None,
        columns.LABEL_TIME: sample["lt"] if config.data.label_time else None,
        columns.LABEL: label.cast(pa.string()) if config.label.task == "multiclass" else label,
        columns.WEIGHT: sample["w"],
        columns.get_numeric_name("x"): sample["x"],
        columns.get_category_name("k"): sample["k"],
    }
    schema, nulls = columns.build_schema(config), [None] * len(label)
    arrays = [nulls if values.get(f.name) is None else values[f.name] for f in schema]
    return pa.table(
        [pa.array(a, f.type, from_pandas=True) for a, f in zip(arrays, schema, strict=True)],
        schema=schema,
    )


def to_live_matrix(rows):
    return np.array(rows[columns.LIVE].combine_chunks().flatten()).reshape(len(rows), -1)


def attach_in_batches(live, rows, batch_size):
    parts = [
        live.attach_values(rows.slice(i, batch_size))[0] for i in range(0, len(rows), batch_size)
    ]
    return to_live_matrix(pa.concat_tables(parts))
