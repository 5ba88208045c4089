import threading
import time

import pytest

from cl_runtime.policies.promotion.records import (
    HEALTH_WINDOW,
    Challenger,
    PromotionState,
    VersionHealth,
)
from cl_runtime.serving.models import batch_predictor
from cl_runtime.store.replica_reports import (
    ReplicaReport,
    delete_old_reports,
    read_health,
    read_reports,
    write_report,
)
from tests.support.publishing import Publisher, make_config, make_rows, wait_for


def serve_with_canary(serve, tmp_path, traffic, latency=60):
    config = make_config(tmp_path, rollout={"sticky_key": "session"}, guards={"latency": latency})
    publisher = Publisher(config)
    publisher.promote()
    publisher.challenge(stage="canary", traffic=traffic)
    client = serve(config)
    client.wait_until(challengers=[{"version": 2, "stage": "canary", "traffic": traffic}])
    return publisher, client


def get_predictor(client, version):
    return client.app.models["toy"].poller.loaded_versions.by_number[version]._predictor


def raise_error(examples):
    raise RuntimeError("broken")


def test_canary_serves_traffic_fraction_with_sticky_keys(serve, tmp_path):
    publisher, client = serve_with_canary(serve, tmp_path, 0.1)
    rows = [row | {"session": i % 2000} for i, row in enumerate(make_rows(4000))]
    expected = {version: publisher.expected(version, rows) for version in (1, 2)}

    def get_canary_keys(client):
        answers = client.get_predictions(rows)
        expected_predictions = [expected[answer["version"]][i] for i, answer in enumerate(answers)]
        assert [answer["prediction"] for answer in answers] == pytest.approx(
            expected_predictions, abs=1e-6
        )
        versions = [answer["version"] for answer in answers]
        assert versions[:2000] == versions[2000:]
        return {key for key in range(2000) if versions[key] == 2}

    keys_at_10_percent = get_canary_keys(client)
    assert 150 < len(keys_at_10_percent) < 250
    challenger = Challenger(version=2, stage="canary", traffic=0.5)
    publisher.decide(PromotionState(champion=1, challengers=[challenger]))
    other_replica = serve(publisher.config)
    other_replica.wait_until(challengers=[{"version": 2, "stage": "canary", "traffic": 0.5}])
    keys_at_50_percent = get_canary_keys(other_replica)
    assert keys_at_10_percent < keys_at_50_percent and 900 < len(keys_at_50_percent) < 1100
    assert {a["version"] for a in other_replica.get_predictions([{}] * 200)} == {1, 2}


def test_canary_error_falls_back_and_is_reported(serve, tmp_path):
    publisher, client = serve_with_canary(serve, tmp_path, 1)
    get_predictor(client, 2).compute_answers = raise_error
    assert client.get_predictions([{}])[0]["version"] == 1
    assert client.predict([{}], version=2).status_code == 500
    wait_for(lambda: read_health(publisher.store).get(2, VersionHealth()).errors)
    assert read_health(publisher.store)[1].errors == 0


def test_canary_timeout_falls_back_and_is_reported(serve, tmp_path, monkeypatch):
    monkeypatch.setattr(batch_predictor, "_REQUESTED_VERSION_TIMEOUT", 0.05)
    publisher, client = serve_with_canary(serve, tmp_path, 1, latency=0.05)
    release = threading.Event()
    get_predictor(client, 2).compute_answers = lambda examples: release.wait()
    try:
        assert {client.get_predictions([{}])[0]["version"] for _ in range(5)} == {1}
        wait_for(
            lambda: (
                client.get_predictions([{}])
                and read_health(publisher.store).get(2, VersionHealth()).slow
            )
        )
        assert client.predict([{}], version=2).status_code == 503
    finally:
        release.set()


def test_shadow_challenger_is_called_but_not_served(client, toy):
    assert read_reports(toy.store) == []
    toy.challenge(stage="shadow")
    client.wait_until(challengers=[{"version": 2, "stage": "shadow", "traffic": 0}])
    assert client.get_predictions([{}])[0]["version"] == 1
    wait_for(lambda: 2 in read_health(toy.store))
    assert read_health(toy.store)[2].errors == 0


def test_previous_champion_serves_when_champion_fails(client, toy):
    toy.promote()
    client.wait_until(champion=2, previous=1)
    get_predictor(client, 2).compute_answers = raise_error
    assert client.get_predictions([{}])[0]["version"] == 1
    wait_for(lambda: read_health(toy.store).get(2, VersionHealth()).errors)


def test_health_merges_recent_reports(toy):
    now = time.time()
    for replica, age in ("a", 0), ("b", 1), ("idle", HEALTH_WINDOW + 1), ("lost", 3600):
        health = {1: VersionHealth(calls=3, slow=1)}
        write_report(
            toy.store, ReplicaReport(replica=replica, time=now - age, health=health, counts={})
        )
    assert read_health(toy.store, now) == {1: VersionHealth(calls=6, slow=2)}
    delete_old_reports(toy.store, now)
    assert [report.replica for report in read_reports(toy.store)] == ["a", "b", "idle"]
