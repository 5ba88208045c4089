import pickle

import pytest

from cl_runtime.errors import ConfigError
from cl_runtime.serving.http.access import (
    CONTROL_TOKEN,
    PREDICT_TOKEN,
    AccessPolicy,
    check_exposure,
)
from cl_runtime.serving.http.routes import ROUTES

PREDICT, CONTROL = "the-predict-token-0123", "the-control-token-0123"
BODY = {"rows": [{}], "labels": []}


def get_post_status(client, route, token=None, **headers):
    headers |= {"authorization": f"Bearer {token}"} if token else {}
    return client.post(f"/v1/models/toy/{route}", json=BODY, headers=headers).status_code


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1", "localhost.example"])
def test_non_loopback_host_requires_predict_token(serve, monkeypatch, host):
    monkeypatch.setenv(CONTROL_TOKEN, CONTROL)
    with pytest.raises(ConfigError, match=PREDICT_TOKEN):
        check_exposure(host)
    for loopback_host in "127.0.0.1", "localhost", "::1":
        check_exposure(loopback_host)
    monkeypatch.setenv(PREDICT_TOKEN, PREDICT)
    check_exposure(host)


def test_tokens_are_validated_and_stored_as_digests(serve, monkeypatch):
    monkeypatch.setenv(PREDICT_TOKEN, "short")
    with pytest.raises(ConfigError, match="16 or more"):
        AccessPolicy.from_environment()
    monkeypatch.setenv(PREDICT_TOKEN, PREDICT)
    assert PREDICT.encode() not in pickle.dumps(AccessPolicy.from_environment())
    monkeypatch.setenv(CONTROL_TOKEN, PREDICT)
    with pytest.raises(ConfigError, match="must differ"):
        AccessPolicy.from_environment()


def test_routes_require_token_except_health_and_static_files(serve, toy, monkeypatch):
    monkeypatch.setenv(PREDICT_TOKEN, PREDICT)
    monkeypatch.setenv(CONTROL_TOKEN, CONTROL)
    client = serve(toy.config)
    paths = [(r.method, r.path.format(name="toy", version=1)) for r in ROUTES]
    public_paths = [
        p for m, p in [*paths, ("GET", "/nowhere")] if client.request(m, p).status_code != 401
    ]
    static = ["/", "/dashboard/page.js", "/dashboard/plotly.js"]
    assert public_paths == ["/v2/health/live", "/v2/health/ready", *static]
    assert [get_post_status(client, "predict", t) for t in ("wrong", PREDICT, CONTROL)] == [
        401,
        200,
        200,
    ]
    assert [get_post_status(client, "feedback", t) for t in ("wrong", PREDICT, CONTROL)] == [
        401,
        403,
        200,
    ]
    assert get_post_status(client, "predict", PREDICT, host="models.example") == 200


def test_authorization_with_only_one_token_set(serve, toy, monkeypatch):
    monkeypatch.setenv(PREDICT_TOKEN, PREDICT)
    client = serve(toy.config)
    assert [get_post_status(client, "feedback", token) for token in (None, PREDICT)] == [401, 403]
    monkeypatch.delenv(PREDICT_TOKEN)
    monkeypatch.setenv(CONTROL_TOKEN, CONTROL)
    client = serve(toy.config)
    assert get_post_status(client, "predict") == 200
    assert [get_post_status(client, "feedback", token) for token in (None, CONTROL)] == [401, 200]


@pytest.mark.parametrize("route", ["predict", "feedback"])
def test_cross_origin_and_rebound_hosts_get_403(client, route):
    own_origin = str(client.base_url).rstrip("/")
    for origin in "https://site.example", "null", "http://127.0.0.1:1":
        assert get_post_status(client, route, origin=origin) == 403
    for host in "site.example", "localhost.site.example", "127.0.0.1.site.example":
        assert get_post_status(client, route, host=host, origin=f"http://{host}") == 403
        assert client.get("/v1/models", headers={"host": host}).status_code == 403
    assert get_post_status(client, route, origin=own_origin) == 200
    assert (
        get_post_status(client, route, **{"content-type": "application/x-www-form-urlencoded"})
        == 200
    )
