import json
import subprocess
import sys
import time
import uuid

import pytest
from kafka import KafkaAdminClient, KafkaProducer

import cl_runtime as cl
from cl_runtime.data import s3
from cl_runtime.data.sources.kafka import connection
from tests.support.servers import find_free_port
from tests.support.streams import make_table


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    make_table(500).to_pandas().to_csv("rows.csv", index=False)
    features = {"numeric": ["a", "b"], "categorical": ["shop"]}
    return {
        "name": "m",
        "data": {"history": "rows.csv"},
        "label": {"column": "y"},
        "features": features,
    }


def collect_errors(config):
    report = cl.check(config)
    messages = [f"{f.subject}: {f.message}" for f in report.findings if f.level == "error"]
    assert report.ok == (not messages)
    return "\n".join(messages)


def test_valid_config_passes_and_leaves_no_files(config, tmp_path):
    config["features"]["live"] = {"by": ["shop"], "half_lives": [10]}
    report = cl.check(config | {"store": "not/yet", "mlflow": "sqlite:///runs.db"})
    assert {finding.level for finding in report.findings} == {"ok"}
    assert report.loader_rows_per_second > 0 and report.model_rows_per_second > 0
    assert [path.name for path in tmp_path.iterdir()] == ["rows.csv"]


def test_all_errors_are_reported_in_one_run(config):
    rows = make_table(500).to_pandas().assign(y=1, b=None, a=["1", "2", "3", "cheap"] * 125)
    rows.to_csv("rows.csv", index=False)
    config["data"]["stream"] = "absent"
    uri = f"http://ann:secret@127.0.0.1:{find_free_port()}"
    messages = collect_errors(config | {"store": "rows.csv/store", "mlflow": uri})
    for fault in (
        "125 rows (25.0%) are rejected, as at offset 3 of rows.csv: a: 'cheap' is not a number",
        "y has the same value",
        "b is empty",
        "cannot be written",
        "stream: ",
        "mlflow: http://127.0.0.1",
    ):
        assert fault in messages
    assert "secret" not in messages


@pytest.mark.parametrize(
    ("uri", "message"),
    [
        ("databricks", "Databricks is not supported: Unity Catalog requires three-level"),
        ("databricks://profile", "Databricks is not supported"),
        ("databricks-uc", "Databricks is not supported"),
        ("uc:http://127.0.0.1:1", "Unity Catalog is not supported"),
        ("azureml://127.0.0.1:1/mlflow/v1.0/workspaces/w", "Azure ML is not supported"),
        ("arn:aws:sagemaker:us-east-1:1:mlflow-app/a", "needs the sagemaker extra: pip install"),
        ("./mlruns", "MLflow refuses its file store, ./mlruns: use sqlite:///"),
    ],
)
def test_unusable_mlflow_uri_is_refused_by_name(uri, message, config, monkeypatch):
    monkeypatch.setitem(sys.modules, "sagemaker_mlflow", None)
    assert message in collect_errors(config | {"mlflow": uri})


def test_s3_store_is_probed_and_left_empty(config, s3_bucket):
    assert not collect_errors(config | {"store": f"{s3_bucket}/models"})
    assert not s3.create_boto_client().list_objects_v2(Bucket=s3_bucket[5:])["KeyCount"]
    assert "store: " in collect_errors(config | {"store": f"{s3_bucket}-absent/models"})


def test_missing_topic_is_not_blamed_on_permissions(config, kafka_broker):
    report = cl.check(config | {"data": {"stream": f"kafka://{kafka_broker}/misspelled"}})
    assert [f.subject for f in report.findings if "misspelled" in f.message] == ["stream"]


def test_windows_longer_than_topic_retention_are_errors(config, kafka_broker):
    name = f"t{uuid.uuid4().hex}"
    url, spec = f"kafka://{kafka_broker}/{name}", {"num_partitions": 1, "replication_factor": 1}
    admin, producer = (
        connection.create_client(kind, url) for kind in (KafkaAdminClient, KafkaProducer)
    )
    admin.create_topics({name: spec | {"configs": {"retention.ms": str(2 * 86_400_000)}}})
    admin.wait_for_topics([name])
    for minutes, record in enumerate(make_table(100).to_pylist(), -100):
        timestamp_ms = int(time.time() + 60 * minutes) * 1000
        producer.send(name, json.dumps(record).encode(), timestamp_ms=timestamp_ms)
    producer.close()
    admin.close()
    assert "feedback.window is 7d" in collect_errors(config | {"feedback": {"log": url}})
    config["data"] = {"stream": url}
    assert not collect_errors(config | {"retrain": {"window": 1000, "schedule": "1d"}})
    messages = collect_errors(
        config | {"retrain": {"window": 14_400}, "triggers": {"schedule": "3d"}}
    )
    assert "retrain.window is about 9.9d" in messages and "triggers.schedule is 3d" in messages


def test_exit_code_is_1_on_errors(config, tmp_path):
    (tmp_path / "m.yaml").write_text(json.dumps(config | {"label": {"column": "z"}}))
    command = [sys.executable, "-m", "cl_runtime", "check", "m.yaml", "--json"]
    result = subprocess.run(command, capture_output=True)
    assert result.returncode == 1 and "has no column 'z'" in str(json.loads(result.stdout))


def test_package_imports_its_api_lazily():
    code = "import sys, cl_runtime.cli.main; print({'pydantic', 'numpy'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
    assert all(callable(getattr(cl, name)) for name in cl.__all__)
