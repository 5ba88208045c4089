import os
import queue
import shutil
import subprocess
import sys
from contextlib import closing, suppress

import mlflow
import pandas as pd
import pyarrow as pa
import pytest
import requests
from mlflow import MlflowClient, MlflowException

from cl_runtime.commands.check import services
from cl_runtime.data.clean import clean_records
from cl_runtime.errors import CorruptError, DataError, UnavailableError
from cl_runtime.features.examples import pack_examples
from cl_runtime.features.live.live_features import LiveFeatures
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.policies.planning.plans import UpdatePlan
from cl_runtime.store.mlflow import mirror, mirror_process, tracking
from cl_runtime.store.mlflow.mirror import MlflowMirror
from cl_runtime.store.retention import gc
from tests.support.ledgers import commit_round, create_claimed_store, make_config, roll_back
from tests.support.servers import Server, find_free_port

PLAN = UpdatePlan(number=1, source="stream", spans=(), seed=0, trigger="")
RECORDS = [{"x": i / 7, "c": "abc"[i % 3], "y": i % 2} for i in range(40)]


@pytest.fixture(scope="module")
def blank_database(tmp_path_factory):
    """Creating MLflow's tables takes seconds, so it is done once."""
    store = create_claimed_store(tmp_path_factory.mktemp("blank"), name="other")
    MlflowMirror(store.config).sync()
    return tracking.get_database_path(store.config)


@pytest.fixture
def store(tmp_path, blank_database, monkeypatch):
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    store = create_claimed_store(tmp_path / "my store #1")
    shutil.copy(blank_database, tracking.get_database_path(store.config))
    yield store
    assert not os.listdir()
    mlflow.set_tracking_uri(None)


def make_client(config):
    return MlflowClient(*[tracking.get_tracking_uri(config)] * 2)


def read_mirrored(config):
    """Each version's verdict, the champion, and the rounds that have a loss."""
    api = make_client(config)
    (run,) = api.search_runs([api.get_experiment_by_name("m").experiment_id])
    versions = [version.tags for version in api.search_model_versions("name = 'm'")]
    return (
        sorted((int(tags["ledger_version"]), tags.get("verdict")) for tags in versions),
        int(api.get_model_version_by_alias("m", "champion").tags["ledger_version"]),
        sorted(metric.step for metric in api.get_metric_history(run.info.run_id, "loss")),
    )


def load_from_registry(config, uri="models:/m@champion"):
    mlflow.set_tracking_uri(tracking.get_tracking_uri(config))
    return mlflow.pyfunc.load_model(uri)


def commit_trained(store):
    learner, examples = (
        create_learner(store.config),
        pack_examples(clean_records(RECORDS, store.config), store.config),
    )
    learner.train(examples, PLAN)
    commit_round(store, promote=True, snapshot=learner.snapshot())
    return load_predictor(store.config, learner.snapshot())


def test_versions_verdicts_metrics_and_alias_follow_the_ledger(store):
    mlflow_mirror = MlflowMirror(store.config)
    for promote in (True, False, True):
        commit_round(store, promote)
        mlflow_mirror.sync()
    assert read_mirrored(store.config) == (
        [(1, "promoted"), (2, "superseded"), (3, "promoted")],
        3,
        [1, 2, 3],
    )
    tags = make_client(store.config).get_model_version("m", "3").tags
    assert tags["parent"] == "2" and '"effect":0.02' in tags["evidence"]
    roll_back(store, 1)
    assert mlflow_mirror.is_behind()
    MlflowMirror(store.config).sync()
    versions, champion, _ = read_mirrored(store.config)
    assert (versions[2], len(versions), champion) == ((3, "rolled_back"), 3, 1)


def test_challengers_are_rate_limited_but_every_champion_is_registered(store, monkeypatch):
    for name, value in {
        "_CHALLENGER_BURST": 2,
        "_CHALLENGER_INTERVAL": 1e6,
        "_BATCH_ENTRIES": 25,
    }.items():
        monkeypatch.setattr(mirror, name, value)
    for number in range(1, 41):
        commit_round(store, promote=number in (17, 33))
    MlflowMirror(store.config).sync()
    versions, champion, rounds = read_mirrored(store.config)
    assert {1, 17, 33} < dict(versions).keys() and len(versions) <= 5
    assert (champion, rounds) == (33, list(range(1, 41)))


def test_a_crash_after_any_write_leaves_no_duplicate(store, monkeypatch):
    commit_round(store)
    commit_round(store, promote=True)
    writes = [name for name in dir(MlflowClient) if name.startswith(("create_", "set_", "log_"))]
    crashed = set()

    def crash_once(name, write):
        def call(*args, **options):
            result = write(*args, **options)
            if name not in crashed:
                crashed.add(name)
                raise ConnectionError
            return result

        return call

    for name in writes:
        monkeypatch.setattr(MlflowClient, name, crash_once(name, getattr(MlflowClient, name)))
    for _ in writes:
        with suppress(ConnectionError):
            MlflowMirror(store.config).sync()
            break
    assert {"create_run", "create_model_version", "log_batch"} < crashed
    assert read_mirrored(store.config) == ([(1, "promoted"), (2, "promoted")], 2, [1, 2])


def test_deleted_mlflow_objects_are_recreated(store):
    commit_round(store)
    commit_round(store)
    mlflow_mirror, api = MlflowMirror(store.config), make_client(store.config)
    mlflow_mirror.sync()
    before = read_mirrored(store.config)
    for delete_object in (
        lambda: api.delete_registered_model("m"),
        lambda: api.delete_run(api.get_model_version("m", "1").run_id),
        tracking.get_database_path(store.config).unlink,
    ):
        delete_object()
        mlflow_mirror.sync()
        assert read_mirrored(store.config) == before


def test_a_new_ledger_of_the_same_name_takes_the_alias(store):
    commit_round(store)
    MlflowMirror(store.config).sync()
    shutil.rmtree(store.blobs.location)
    checkpoint = commit_round(create_claimed_store(store.config.store)).checkpoint
    MlflowMirror(store.config).sync()
    champion = make_client(store.config).get_model_version_by_alias("m", "champion")
    assert champion.tags["checkpoint"] == checkpoint


def test_the_champion_predicts_from_raw_rows_until_it_expires(store):
    commit_trained(store)
    predictor = commit_trained(store)
    MlflowMirror(store.config).sync()
    gc.collect_garbage(store, 0, grace=0)
    model = load_from_registry(store.config)
    for rows in (RECORDS, [{"x": None, "c": 5}, {"x": "1.5", "c": "a"}, {"x": 2}]):
        expected = predictor.compute_answers(
            pack_examples(clean_records(rows, store.config), store.config)
        )
        assert (
            model.predict(pd.DataFrame(rows)).tolist() == model.predict(rows).tolist() == expected
        )
    with pytest.raises(DataError, match="row 1: x"):
        model.predict(pd.DataFrame({"x": ["1", "tall"]}))
    with pytest.raises(CorruptError, match="version 1 have expired"):
        load_from_registry(store.config, "models:/m/1")
    artifacts = tracking.get_artifact_directory(store.config)
    assert not list(artifacts.rglob("*.pkl"))
    assert [path.stem for path in artifacts.rglob("*.zip")] == [
        store.ledger.read_version(2).checkpoint
    ]


def test_live_features_come_from_the_store(store, tmp_path):
    history = tmp_path / "history.csv"
    pd.DataFrame(RECORDS).to_csv(history, index=False)
    features = {"numeric": ["x"], "live": {"by": ["c"], "half_lives": [10]}}
    store = create_claimed_store(
        store.config.store, data={"history": str(history)}, features=features
    )
    config, live = store.config, LiveFeatures(store.config)
    learner, rows = create_learner(config), live.attach_values(clean_records(RECORDS, config))[0]
    learner.train(pack_examples(rows, config), PLAN)
    commit_round(store, snapshot=learner.snapshot())
    MlflowMirror(config).sync()
    model, records = load_from_registry(config), [{"x": 1, "c": "a"}, {"x": 1, "c": "b"}]
    with pytest.raises(UnavailableError, match="no live features"):
        model.predict(records)
    with closing(Ingestor(store, config)) as intake:
        intake.step(0)
    rows = clean_records(records, config)
    values = pa.array(live.compute_values(rows).tolist(), pa.list_(pa.float32(), live.width))
    examples = pack_examples(rows.append_column("live", values), config)
    expected = load_predictor(config, learner.snapshot()).compute_answers(examples)
    assert model.predict(pd.DataFrame(records)).tolist() == pytest.approx(expected)
    assert expected[0] != pytest.approx(expected[1])


def make_tracking_server(store, *artifact_options):
    port, database = find_free_port(), tracking.get_tracking_uri(store.config)
    options = ["--backend-store-uri", database, *artifact_options]
    address = ["--host", "127.0.0.1", "--port", port, "--workers", 1]
    return Server(
        [sys.executable, "-m", "mlflow", "server", *options, *address],
        port,
        {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""},
        health="/health",
    )


def test_sagemaker_arn_is_mirrored_with_signed_requests(store, s3_bucket, monkeypatch):
    pytest.importorskip("sagemaker_mlflow", reason="needs the sagemaker extra")
    server = make_tracking_server(store, "--default-artifact-root", s3_bucket)
    monkeypatch.setenv("SAGEMAKER_MLFLOW_CUSTOM_ENDPOINT", f"http://{server.address}")
    sent, send = [], requests.Session.send
    monkeypatch.setattr(
        requests.Session, "send", lambda s, r, **kwargs: sent.append(r) or send(s, r, **kwargs)
    )
    arn = "arn:aws:sagemaker:us-east-1:123456789012:mlflow-tracking-server/test"
    config = store.config.model_copy(update={"mlflow": arn})
    predictor = commit_trained(store)
    with server:
        assert list(services.check_mlflow(config)) == [("ok", f"{arn} answers")]
        MlflowMirror(config).sync()
        predictions = load_from_registry(config).predict(RECORDS)
        assert read_mirrored(config) == ([(1, "promoted")], 1, [1])
    assert predictions.tolist() == predictor.compute_answers(
        pack_examples(clean_records(RECORDS, config), config)
    )
    assert {request.headers["x-mlflow-sm-tracking-server-arn"] for request in sent} == {arn}
    assert all("/us-east-1/sagemaker-mlflow/" in r.headers["Authorization"] for r in sent)


def test_a_real_server_catches_up_after_an_outage(store, tmp_path):
    server = make_tracking_server(store, "--artifacts-destination", tmp_path / "artifacts")
    config = store.config.model_copy(update={"mlflow": f"http://ann:hunter2@{server.address}"})
    mlflow_mirror = MlflowMirror(config)
    commit_round(store)
    with pytest.raises(MlflowException, match="Connection refused") as failure:
        mlflow_mirror.sync()
    assert "hunter2" not in mirror_process.describe_error(failure.value)
    predictor = commit_trained(store)
    with server:
        mlflow_mirror.sync()
        MlflowMirror(config).sync()
        assert read_mirrored(config) == ([(1, "promoted"), (2, "promoted")], 2, [1, 2])
        predictions = load_from_registry(config).predict(pd.DataFrame(RECORDS))
    assert predictions.tolist() == predictor.compute_answers(
        pack_examples(clean_records(RECORDS, config), config)
    )


def test_a_killed_subprocess_is_restarted_and_syncs_before_exit(store, monkeypatch):
    started, popen = queue.Queue(), subprocess.Popen

    def start(*args, **options):
        started.put(process := popen(*args, **options))
        return process

    monkeypatch.setattr(subprocess, "Popen", start)
    with mirror_process.run_mirror([store.config], timeout=300):
        started.get().kill()
        second = started.get(timeout=60)
        commit_round(store)
    assert second.returncode == 0
    assert read_mirrored(store.config) == ([(1, "promoted")], 1, [1])


def test_the_process_ends_with_a_killed_parent(tmp_path):
    code = (
        "import os, sys; from cl_runtime.store.mlflow.mirror_process import *\n"
        "with run_mirror([ModelConfig.model_validate_json(sys.argv[1])]): os.kill(os.getpid(), 9)"
    )
    command = [sys.executable, "-c", code, make_config(tmp_path).model_dump_json()]
    # The mirror inherits the pipe, so this returns only once both have ended.
    assert subprocess.run(command, stderr=subprocess.PIPE, timeout=60).returncode == -9


def test_a_pruned_ledger_is_mirrored_from_its_remaining_entries(store, monkeypatch):
    monkeypatch.setattr("cl_runtime.store.ledger.ledger.SNAPSHOT_INTERVAL", 4)
    monkeypatch.setattr(gc, "MIN_PRUNE_AGE", 0)
    for _ in range(6):
        commit_round(store)
    gc.collect_garbage(store, 0, grace=0)
    MlflowMirror(store.config).sync()
    assert store.ledger.read_pruned_through() == 8
    assert read_mirrored(store.config)[1:] == (1, [4, 5, 6])


def test_a_disabled_mirror_creates_no_file(tmp_path):
    store = create_claimed_store(tmp_path, mlflow=False)
    with mirror_process.run_mirror([store.config]):
        MlflowMirror(store.config).sync()
    assert not list(tmp_path.rglob("*mlflow*"))


def test_an_s3_store_is_mirrored_locally_and_collected(s3_bucket, tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    store = create_claimed_store(f"{s3_bucket}/cl/")
    with mirror_process.run_mirror([], timeout=300) as set_configs:
        set_configs([make_config(tmp_path)])
        set_configs([store.config])
        for _ in range(3):
            commit_round(store)
    assert capfd.readouterr() == ("", "")
    assert (tmp_path / f"cl-runtime/s3+{s3_bucket[5:]}+cl/mlflow.db").exists()
    assert read_mirrored(store.config) == (
        [(1, "promoted"), (2, "superseded"), (3, None)],
        1,
        [1, 2, 3],
    )
    assert gc.collect_garbage(store, 0, grace=0).files
    assert store.checkpoints.load(store.ledger.state.checkpoint).meta == {"number": 3}
