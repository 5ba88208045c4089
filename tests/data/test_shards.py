import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.shards import MANIFEST_NAME, write_shards
from cl_runtime.data.sources.factory import open_source
from cl_runtime.errors import ConfigError, DataError

ROW_COUNT = 5000


@pytest.fixture
def config(tmp_path):
    i = np.arange(ROW_COUNT)
    columns = {"id": i, "t": 1.7e9 + i / 4, "x": i / 7, "hour": i % 24, "v": [[1, 2]] * ROW_COUNT}
    columns |= {"y": np.where(i % 2, "up", "down"), "w": np.where(i == 7, -1, 2)}
    (tmp_path / "raw").mkdir()
    pq.write_table(pa.table(columns), tmp_path / "raw/a.parquet")
    return ModelConfig(
        name="m",
        data={"history": str(tmp_path / "raw"), "id": "id", "event_time": "t", "weight": "w"},
        label={"column": "y", "positive": "up"},
        features={"numeric": ["x", "hour"], "categorical": ["hour"], "vectors": {"v": 2}},
    )


def read_valid_rows(location, config):
    source = open_source(str(location), config, growing=False)
    table = source.read(source.waiting({}))
    source.close()
    return table.filter(table["error"].is_null()).drop_columns(["partition", "offset"])


def test_shards_hold_each_valid_row_once_in_random_order(config, tmp_path):
    manifest = write_shards(config, tmp_path / "out", shard_mb=0.05)
    assert (manifest.rows, manifest.rejected) == (ROW_COUNT - 1, 1)
    assert manifest.reasons[0].startswith("a.parquet, offset 7: w:")
    assert len(manifest.shards) > 3
    assert json.loads((tmp_path / "out" / MANIFEST_NAME).read_text()) == manifest.model_dump()
    shuffled = read_valid_rows(tmp_path / "out", config)
    assert shuffled.sort_by("event_time").equals(read_valid_rows(config.data.history, config))
    assert abs(np.corrcoef(shuffled["event_time"], np.arange(ROW_COUNT - 1))[0, 1]) < 0.05
    assert write_shards(config, tmp_path / "again", shard_mb=0.05) == manifest


def test_shards_on_s3(config, s3_bucket):
    write_shards(config, f"{s3_bucket}/out", shard_mb=0.1)
    shuffled = read_valid_rows(f"{s3_bucket}/out", config)
    assert shuffled.sort_by("event_time").equals(read_valid_rows(config.data.history, config))
    with pytest.raises(ConfigError, match="not empty"):
        write_shards(config, f"{s3_bucket}/out/")


def test_unsafe_destinations_are_rejected(config, tmp_path):
    with pytest.raises(ConfigError, match="not empty"):
        write_shards(config, tmp_path)
    with pytest.raises(ConfigError, match="twice"):
        write_shards(config, tmp_path / "raw/out")


def test_a_missing_or_corrupt_shard_is_an_error(config, tmp_path):
    path = tmp_path / "out" / write_shards(config, tmp_path / "out", shard_mb=0.1).shards[1].name
    content = bytearray(path.read_bytes())
    content[500] ^= 1
    path.write_bytes(content)
    with pytest.raises(DataError, match="corrupt"):
        read_valid_rows(tmp_path / "out", config)
    path.unlink()
    with pytest.raises(DataError, match=path.name):
        read_valid_rows(tmp_path / "out", config)
