"""Small synthetic streams on disk."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import yaml

from cl_runtime.config.load import load_config


def make_table(row_count, seed=0, angle=0.0):
    """Rows whose decision boundary is rotated by `angle` radians."""
    generator = np.random.default_rng(seed)
    a, b = generator.normal(size=(2, row_count))
    score = 4 * (np.cos(angle) * a + np.sin(angle) * b) + generator.logistic(size=row_count)
    return pa.table(
        {"a": a, "b": b, "shop": generator.integers(7, size=row_count), "y": (score > 0) * 1}
    )


def append_stream_file(directory, name, rows):
    pq.write_table(rows, directory / "draft")
    (directory / "draft").rename(directory / "stream" / f"{name}.parquet")


def write_project(directory, history=2000, **sections):
    """Write a history file, an empty stream directory and model.yaml, and load the config."""
    (directory / "stream").mkdir(parents=True)
    data = {"stream": "stream"}
    if history:
        pq.write_table(make_table(history), directory / "history.parquet")
        data["history"] = "history.parquet"
    content = {
        "name": "m",
        "mlflow": False,
        "data": data,
        "label": {"column": "y"},
        "features": {"numeric": ["a", "b"], "categorical": ["shop"]},
        "training": {"epochs": 10},
    }
    (directory / "model.yaml").write_text(yaml.safe_dump(content | sections))
    return load_config(directory / "model.yaml")
