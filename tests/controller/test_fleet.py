import time
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml

from cl_runtime.commands import cost
from cl_runtime.commands import fleet as fleet_commands
from cl_runtime.commands.status import status
from cl_runtime.config.fleet import FleetConfig
from cl_runtime.config.load import load_config
from cl_runtime.config.watcher import ConfigWatcher
from cl_runtime.controller.fleet.regions import list_region_warnings
from cl_runtime.controller.fleet.supervisor import FleetSupervisor
from cl_runtime.data import s3
from cl_runtime.errors import ConfigError
from cl_runtime.store.fleet_state import read_last_call, write_last_call
from cl_runtime.store.model_store import ModelStore
from cl_runtime.store.segment_index import expand_segments
from tests.support import replica
from tests.support.inline import InlinePool, LoopDriver
from tests.support.streams import append_stream_file, make_table, write_project
from tests.support.waiting import wait_until

ROW = {"a": 2, "b": 0, "shop": 1}


@contextmanager
def run_fleet(*sources, until_idle=False):
    fleet = FleetSupervisor(ConfigWatcher(sources), until_idle, served=False)
    try:
        fleet.start(InlinePool())
        yield fleet
    finally:
        fleet.close()


def run_until_idle(*sources):
    """Return the errors that stopped models."""
    with run_fleet(*sources, until_idle=True) as fleet:
        wait_until(lambda: not fleet.is_learning())
        return [str(runner.error) for runner in fleet.runners.values() if runner.error]


def copy_config(directory, name, **changes):
    content = yaml.safe_load((directory / "model.yaml").read_text()) | {"name": name} | changes
    (directory / f"{name}.yaml").write_text(yaml.safe_dump(content))
    return directory / f"{name}.yaml"


def make_market_rows(count, seed, *names):
    """Labels are inverted in the market `de`."""
    rows, market = make_table(count, seed), np.resize(names, count)
    label = pa.array(rows["y"].to_numpy() ^ (market == "de"))
    return rows.set_column(3, "y", label).append_column("market", pa.array(market))


def test_adding_changing_and_removing_configs_does_not_restart_other_models(tmp_path):
    write_project(tmp_path, history=300)
    (tmp_path / "bad.yaml").write_text("name: [")
    copy_config(tmp_path, "lost", data={"history": "nowhere.csv"})
    with run_fleet(tmp_path) as fleet:
        first = fleet.runners["m"]
        added = copy_config(tmp_path, "n")
        wait_until(lambda: status(added).champion)
        copy_config(tmp_path, "n", budget={"owner": "ads"})
        wait_until(lambda: ModelStore(load_config(added)).ledger.state.config.budget.owner == "ads")
        (tmp_path / "model.yaml").write_text("nam: m")
        added.unlink()
        wait_until(lambda: list(fleet.runners) == ["m"] and len(fleet.config_watcher.errors) == 2)
        append_stream_file(tmp_path, "1", make_table(100))
        wait_until(lambda: first.store.ledger.state.rows["stream"].trained == 100)
        assert fleet.runners["m"] is first and list(fleet.errors) == ["lost"]


def test_freeze_suspends_training_and_status_shows_user_and_reason(tmp_path):
    config = write_project(tmp_path, history=300)
    critical = copy_config(tmp_path, "c", budget={"tier": "critical"})
    fleet_commands.freeze(tmp_path, reason="bad labels", by="ann")
    with run_fleet(tmp_path):
        wait_until(lambda: status(critical).champion)
        wait_until(lambda: status(config).admission.waiting == "frozen by ann: bad labels")
        assert not status(config).rounds and fleet_commands.overview(tmp_path).freezes
        with replica.run_replica(config) as client:
            assert "cl_queue_depth" in client.get("/metrics").text
        assert fleet_commands.thaw(config) and not fleet_commands.thaw(config)
        wait_until(lambda: status(config).champion)


def test_exhausted_budget_persists_across_restarts_and_is_priced(tmp_path):
    config = write_project(tmp_path, history=300, budget={"owner": "ads"})
    fleet_settings = {
        "gpu_hours": {"ads": 1e-9},
        "prices": {"cpu": {"on_demand": 3600, "spot": 900}},
    }
    (tmp_path / "_fleet.yaml").write_text(yaml.safe_dump(fleet_settings))
    assert not run_until_idle(tmp_path)
    append_stream_file(tmp_path, "1", make_table(100))
    assert "over budget: the owner ads" in run_until_idle(tmp_path / "model.yaml")[0]
    metrics = status(config).metrics
    assert status(config).rounds == 1 and "loader_wait_seconds" in metrics
    breakdown = cost.build_cost_report(tmp_path).owners["ads"]
    assert (
        breakdown.trained_cost == pytest.approx(metrics["train_seconds"]) and breakdown.storage_gb
    )
    assert cost.build_cost_report(tmp_path, of_month="2020-01").total.trained_hours == 0
    assert cost.compare_markets(tmp_path / "model.yaml").cheaper == "spot"


def test_model_without_traffic_is_paused_until_a_request_arrives(tmp_path):
    config = write_project(tmp_path, history=300)
    run_until_idle(config)
    append_stream_file(tmp_path, "1", make_table(100))
    write_last_call(store := ModelStore(config), time.time() - 61 * 86_400)
    assert "nobody has called it for 61 days" in run_until_idle(config)[0]
    with replica.run_replica(config) as client:
        client.get_predictions([ROW], "m")
        wait_until(lambda: read_last_call(store) > time.time() - 3600)
    assert not run_until_idle(config) and status(config).rows.trained == 100
    assert cost.plan_capacity(tmp_path).workload.rows_per_day == 2400


@pytest.mark.parametrize("live", [{}, {"live": {"by": ["shop"], "half_lives": [50]}}])
def test_segments_train_their_rows_once_and_are_served_on_one_route(tmp_path, live):
    sections = {"segment": {"by": "market", "min_rows": 300}, "guards": {"labels": False}}
    config = write_project(tmp_path, features={"numeric": ["a", "b"], **live}, **sections)
    pq.write_table(make_market_rows(1200, 0, "us", "de", "us"), tmp_path / "history.parquet")
    append_stream_file(tmp_path, "1", make_market_rows(600, 1, "us", "de", "Côte/d"))
    assert not run_until_idle(config)
    append_stream_file(tmp_path, "2", make_market_rows(400, 2, "de", "Côte/d"))
    assert not run_until_idle(config)
    statuses = [status(f"{tmp_path}/model.yaml{part}") for part in ("", "#us", "#de")]
    assert [(s.history.read, s.rows.read) for s in statuses] == [
        (1200, 1000),
        (800, 200),
        (400, 400),
    ]
    assert status(config.make_segment_config("Côte/d")).rows.read == 400

    with replica.run_replica(*expand_segments(config)) as client:
        rows = [ROW | {"market": market} for market in ("de", "new", "us", None, "de")]
        answers = client.get_predictions(rows, "m")
        assert [a["model"] for a in answers] == ["m--de", "m", "m--us", "m", "m--de"]
        assert answers[0]["prediction"] < 0.5 < answers[2]["prediction"]
        assert "row 5" in client.predict([*rows, {"a": "x", "market": "de"}], "m").text


def test_segments_train_on_feedback_after_their_fallback_config_changes(tmp_path):
    sections = {"segment": {"by": "market", "min_rows": 300}, "triggers": {"min_rows": 1}}
    config = write_project(tmp_path, data={"history": "history.parquet", "id": "id"}, **sections)
    pq.write_table(
        make_market_rows(400, 0, "us").append_column("id", [range(400)]), config.data.history
    )
    with run_fleet(tmp_path) as fleet:
        wait_until(
            lambda: status(config).champion and status(config.make_segment_config("us")).champion
        )
        content = (tmp_path / "model.yaml").read_text()
        (tmp_path / "model.yaml").write_text(content + "feedback: {window: 1d}\n")
        wait_until(lambda: (runner := fleet.runners.get("m")) and runner.config != config)
        with replica.run_replica(*expand_segments(config)) as client:
            assert (
                client.get_predictions([ROW | {"id": "x", "market": "us"}], "m")[0]["model"]
                == "m--us"
            )
            client.post("/v1/models/m/feedback", json={"labels": [{"id": "x", "label": 1}]})
        wait_until(lambda: status(config.make_segment_config("us")).rows.trained == 1)


def test_updates_continue_while_a_retrain_is_deferred(tmp_path):
    driver = LoopDriver(
        write_project(tmp_path, history=300, retrain={"window": 300, "schedule": "1s"})
    )
    driver.loop.planner.may_retrain = lambda cause: False
    driver.run_until_idle()
    for name in "12":
        append_stream_file(tmp_path, name, make_table(100))
        assert driver.run_until_idle(flush=False).latest_version.training_kind == "main"
    assert driver.state.rows["stream"].trained == 200
    driver.loop.planner.may_retrain = lambda cause: cause == "schedule"
    assert driver.run_until_idle(flush=False).latest_version.training_kind == "retrain"


def test_replica_loads_and_evicts_models_and_applies_config_changes(tmp_path):
    write_project(tmp_path, history=300, serving={"max_models": 1})
    other = load_config(copy_config(tmp_path, "n"))
    run_until_idle(tmp_path)
    with replica.run_replica(config := load_config(tmp_path / "model.yaml")) as client:
        before, first = client.get_predictions([ROW | {"id": 1}], "m"), client.app.models["m"]
        assert client.predict([ROW], "n").status_code == 404
        client.app.model_cache.update([config, other])
        assert client.app.models["m"] is first and not client.app.models["n"].is_loaded
        assert client.get_predictions([ROW], "n") and not first.is_loaded
        assert client.get_predictions([ROW | {"id": 1}], "m") == before
        client.app.model_cache.update([other])
        assert client.predict([ROW], "m").status_code == 404


def test_directory_without_valid_configs_is_rejected(tmp_path):
    with pytest.raises(ConfigError, match="holds no"):
        ConfigWatcher([tmp_path])
    (tmp_path / "_fleet.yaml").write_text("price: {}")
    with pytest.raises(ConfigError, match="did you mean prices"):
        ConfigWatcher([tmp_path])


def test_data_in_another_region_is_priced(tmp_path, s3_bucket):
    s3.create_boto_client().put_object(
        Bucket=s3.split_url(s3_bucket)[0], Key="old/a.csv", Body=b"x" * 1000
    )
    config = write_project(tmp_path, data={"history": f"{s3_bucket}/old/*.csv"})
    fleet = {"data_regions": {s3_bucket: "us-west-2"}, "prices": {"egress_per_gb": 2e6}}
    (warning,) = list_region_warnings(config, FleetConfig(region="eu-west-1", **fleet))
    assert "in us-west-2" in warning and "each pass costs 2.00" in warning
    assert not list_region_warnings(config, FleetConfig(region="us-west-2", **fleet))
    assert not list_region_warnings(config, FleetConfig(**fleet))
