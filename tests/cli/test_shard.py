import json

import pyarrow.parquet as pq
from typer.testing import CliRunner

from cl_runtime.cli.main import app
from tests.support.streams import write_project


def test_shard_writes_the_history_and_reports_it(tmp_path):
    write_project(tmp_path, history=503)
    command = ["shard", str(tmp_path / "model.yaml")]
    assert "503" in CliRunner().invoke(app, [*command, str(tmp_path / "a")]).stdout
    options = [str(tmp_path / "b"), "--shard-mb", "0.005", "--json"]
    manifest = json.loads(CliRunner().invoke(app, command + options).stdout)
    assert len(manifest["shards"]) > 1
    assert len(pq.read_table(tmp_path / "b")) == manifest["rows"] == 503
