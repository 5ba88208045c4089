import socket

import pytest
from ray import serve as ray_serve

from cl_runtime.config.sections.serving import ServingConfig
from cl_runtime.errors import ConfigError
from cl_runtime.policies.scheduling.placement import NODE_ID, ROLE
from cl_runtime.serving.deployment.dedicated_replica import build_dedicated_deployment
from cl_runtime.serving.deployment.deploy import deploy_models
from cl_runtime.serving.deployment.replica import build_application
from cl_runtime.serving.http.access import CONTROL_TOKEN, PREDICT_TOKEN
from tests.support.publishing import make_rows
from tests.support.replica import Client

TOKEN = "a-token-for-this-test"


@pytest.fixture
def fresh_serve(ray_cluster, monkeypatch):
    monkeypatch.delenv(PREDICT_TOKEN, raising=False)
    monkeypatch.delenv(CONTROL_TOKEN, raising=False)
    ray_serve.shutdown()
    yield
    ray_serve.shutdown()


def get_serve_details():
    return ray_serve.context._get_global_client().get_serve_details()


def list_replica_ids():
    deployment = get_serve_details()["applications"]["cl-runtime"]["deployments"]["Replica"]
    return [replica["replica_id"] for replica in deployment["replicas"]]


def test_redeploy_after_promotion_keeps_replicas(fresh_serve, toy, monkeypatch):
    monkeypatch.setenv(PREDICT_TOKEN, TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as occupied:
        port = occupied.getsockname()[1]
        with pytest.raises(ConfigError, match=f"cannot listen on 127.0.0.1:{port}"):
            deploy_models([toy.config], port=port)

    url, rows = deploy_models([toy.config], port=port), make_rows(3)
    with Client(url) as client:
        assert client.predict(rows).status_code == 401
        client.headers["authorization"] = f"Bearer {TOKEN}"
        assert [a["prediction"] for a in client.get_predictions(rows)] == toy.expected(1, rows)
        toy.promote()
        client.wait_until(champion=2)
        replica_ids = list_replica_ids()
        assert deploy_models([toy.config], port=port) == url
        assert list_replica_ids() == replica_ids
        assert client.get_predictions(rows)[0]["version"] == 2
    assert TOKEN not in str(get_serve_details())
    with pytest.raises(ConfigError, match="already listens"):
        deploy_models([toy.config], port=port + 1)


@pytest.mark.parametrize(
    ("shared_gpu_node", "expected_gpus", "expected_selector"),
    [(None, 0.5, {ROLE: "!train"}), ({NODE_ID: "a"}, 0, {NODE_ID: "a"})],
)
def test_gpu_replica_reserves_a_gpu_unless_it_shares_one(
    shared_gpu_node, expected_gpus, expected_selector
):
    actor_options = {"label_selector": {ROLE: "!train"}, "resources": {"head": 1}}
    deployment = build_dedicated_deployment(
        ServingConfig(gpus=0.5), "m", actor_options, shared_gpu_node
    )
    expected = {"label_selector": expected_selector, "num_cpus": 0, "num_gpus": expected_gpus}
    assert deployment.ray_actor_options == expected


def test_replica_counts_are_maximum_over_configs(toy):
    def make_serving_config(name, **serving):
        section = type(toy.config.serving)(**serving)
        return toy.config.model_copy(update={"name": name, "serving": section})

    fixed = build_application(
        [make_serving_config("a"), make_serving_config("b", replicas=3)]
    )._bound_deployment
    assert fixed.num_replicas == 3
    scaled = build_application(
        [make_serving_config("a", max_replicas=5), make_serving_config("b", replicas=2)]
    )._bound_deployment
    limits = scaled._deployment_config.autoscaling_config
    assert (limits.min_replicas, limits.max_replicas) == (2, 5)
    assert scaled.version == fixed.version
    with pytest.raises(ConfigError, match="two configs have the name a"):
        build_application([make_serving_config("a"), make_serving_config("a")])
