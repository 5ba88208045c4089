import asyncio
import json

import httpx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from cl_runtime.learning.inference.predictor import TorchPredictor
from cl_runtime.serving.http import app as app_module
from cl_runtime.serving.http.access import AccessPolicy
from cl_runtime.serving.http.app import ServingApp
from cl_runtime.serving.http.messages import MAX_BODY_BYTES, MAX_ROWS
from cl_runtime.serving.models import request_batcher
from tests.support.publishing import Publisher, make_config, make_rows

PREDICT_PATH = "/v1/models/toy/predict"


def post_concurrently(config, bodies):
    """Send requests that reach the application in the same event loop iteration."""

    async def send_all():
        transport = httpx.ASGITransport(app)
        async with httpx.AsyncClient(transport=transport, base_url="http://localhost") as client:
            return await asyncio.gather(*(client.post(PREDICT_PATH, json=body) for body in bodies))

    app = ServingApp([config], AccessPolicy())
    app.wait_until_started()
    try:
        return asyncio.run(send_all()), app.models["toy"].metrics.build_report()
    finally:
        app.close()


@pytest.mark.parametrize("task", ["binary", "multiclass", "regression"])
def test_predictions_come_from_champion(serve, tmp_path, task):
    publisher, rows = Publisher(make_config(tmp_path, task=task)), [*make_rows(70), {}]
    publisher.promote()
    answers = serve(publisher.config).get_predictions(rows)
    assert [a["prediction"] for a in answers] == publisher.expected(1, rows)
    assert {a["version"] for a in answers} == {1}


def test_ids_are_preserved_or_generated(serve, client, toy):
    ids = [a["id"] for a in client.get_predictions([{"id": "a"}, {"id": 7}, {}, {"id": None}])]
    assert ids[:2] == ["a", 7]
    ids += [serve(toy.config).get_predictions([{}])[0]["id"], client.get_predictions([{}])[0]["id"]]
    assert len(set(ids)) == 6


def test_label_column_is_ignored(client):
    unlabelled, labelled = client.get_predictions([{"x": 1}, {"x": 1, "y": {"not": "a label"}}])
    assert unlabelled["prediction"] == pytest.approx(labelled["prediction"])
    assert client.get_predictions([]) == []


def test_503_until_there_is_a_champion(serve, tmp_path):
    publisher = Publisher(make_config(tmp_path))
    client = serve(publisher.config)
    response = client.predict([{}])
    assert (response.status_code, response.headers["retry-after"]) == (503, "1")
    assert client.get("/v2/health/ready").status_code == 503
    assert client.get("/v2/health/live").status_code == 200
    publisher.promote()
    client.wait_until(champion=1)
    assert client.get("/v2/health/ready").status_code == 200


def test_request_can_select_loaded_version(client, toy):
    rows = make_rows(3)
    toy.challenge()
    client.wait_until(challengers=[{"version": 2, "stage": "evidence", "traffic": 0}])
    for version in 1, 2:
        answers = client.get_predictions(rows, version=version)
        assert [a["prediction"] for a in answers] == toy.expected(version, rows)
        assert {a["version"] for a in answers} == {version}
    assert client.predict(rows, version=3).status_code == 404


def test_one_replica_serves_multiple_models(serve, toy, tmp_path):
    client = serve(toy.config, make_config(tmp_path, "new"))
    models = client.get("/v1/models").json()["models"]
    assert [(m["name"], m["champion"]) for m in models] == [("toy", 1), ("new", None)]
    assert [model["name"] for model in client.get("/v1/models").json()["models"]] == ["toy", "new"]
    assert [client.predict([{}], n).status_code for n in ("toy", "new", "no")] == [200, 503, 404]
    assert client.get("/v2/health/ready").status_code == 200


def test_concurrent_requests_share_batch_and_only_invalid_one_fails(toy):
    rows = make_rows(20)
    bodies = [{"rows": [row]} for row in rows]
    bodies.insert(10, {"rows": [{"x": 1}, {"x": "many"}]})
    responses, report = post_concurrently(toy.config, bodies)
    invalid_response = responses.pop(10)
    assert invalid_response.status_code == 400
    assert invalid_response.json()["error"].startswith("row 1: x: ")
    assert [r.json()["predictions"][0]["prediction"] for r in responses] == toy.expected(1, rows)
    assert report.health[1].calls == 1


def test_non_finite_prediction_fails_only_its_request(toy, monkeypatch):
    predict = TorchPredictor.predict

    def predict_nan_for_13(self, examples):
        is_broken = (examples.inputs["numbers"] == 13).any()
        return predict(self, examples) * (float("nan") if is_broken else 1)

    monkeypatch.setattr(TorchPredictor, "predict", predict_nan_for_13)
    responses, _ = post_concurrently(toy.config, [{"rows": [{"x": x}]} for x in (12, 13, 14)])
    assert [r.status_code for r in responses] == [200, 500, 200]


@pytest.mark.parametrize(
    ("module", "limit", "value"),
    [
        (request_batcher, "MAX_QUEUED_ROWS", 5),
        (app_module, "MAX_REQUESTS", 5),
        (app_module, "MAX_BUFFERED_BYTES", 70),
    ],
)
def test_overload_gets_503(toy, monkeypatch, module, limit, value):
    monkeypatch.setattr(module, limit, value)
    responses, _ = post_concurrently(toy.config, [{"rows": [{}]}] * 8)
    assert [r.status_code for r in responses] == [200] * 5 + [503] * 3
    assert responses[-1].headers["retry-after"] == "1"


def test_invalid_requests_get_status_and_message(client):
    cases = [
        (b"", 400, "not valid JSON"),
        (b"\xff", 400, "not valid JSON"),
        (b"[]", 400, "object"),
        (b'{"row": []}', 400, '"rows"'),
        (b'{"rows": [{}, 3]}', 400, "rows[1]"),
        (b'{"rows": [{}], "version": "1"}', 400, "version"),
        (b'{"rows": [{"user": ' + b"[" * 1000 + b"]" * 1000 + b"}]}", 400, "row 0: user"),
        (b'{"rows": [{"other": ' + b"[" * 1030 + b"]" * 1030 + b"}]}", 400, "depth"),
        (json.dumps({"rows": [{}] * (MAX_ROWS + 1)}), 413, "10,000"),
        (b" " * (MAX_BODY_BYTES + 1), 413, "16 MiB"),
        (iter([b" " * MAX_BODY_BYTES, b" "]), 413, "16 MiB"),
    ]
    for body, status, expected_message in cases:
        response = client.post(PREDICT_PATH, content=body)
        assert (response.status_code, expected_message in response.json()["error"]) == (
            status,
            True,
        ), expected_message
    assert client.get(PREDICT_PATH).status_code == 405
    assert client.get("/nowhere").status_code == 404
    assert client.post(PREDICT_PATH, headers={"content-encoding": "gzip"}).status_code == 415
    assert len(client.get_predictions([{}] * MAX_ROWS)) == MAX_ROWS


SCALARS = st.none() | st.booleans() | st.integers() | st.text() | st.floats(-1e308, 1e308)
VALUES = st.recursive(SCALARS, lambda v: st.lists(v) | st.dictionaries(st.text(), v), max_leaves=4)


@settings(derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(
    rows=st.lists(
        st.dictionaries(st.sampled_from(["x", "user", "id", "ID", "y"]), VALUES), max_size=3
    )
)
def test_arbitrary_rows_get_predictions_or_row_error(client, rows):
    response = client.predict(rows)
    if response.status_code == 400:
        assert response.json()["error"].startswith("row ")
    else:
        assert [0 <= a["prediction"] <= 1 for a in response.json()["predictions"]] == [True] * len(
            rows
        )
