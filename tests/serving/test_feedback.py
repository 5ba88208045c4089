import json
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from threading import Event

import pyarrow as pa

from cl_runtime.data.clean import clean_records
from cl_runtime.features.live.live_features import LiveFeatures
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.serving.http import app
from cl_runtime.store.blobs import arrow_codec
from cl_runtime.store.ingestion import inbox
from tests.support.publishing import Publisher, make_config, make_rows, wait_for

FEEDBACK_PATH = "/v1/models/toy/feedback"


def read_inbox_rows(store, name):
    blobs = [arrow_codec.load_tables(store.blobs, key) for key in store.blobs.list(inbox.PREFIX)]
    return pa.concat_tables(blob[name] for blob in blobs if name in blob).to_pylist()


def test_served_rows_and_labels_are_durable_when_feedback_returns(client, toy):
    before = time.time()
    answers = client.get_predictions([{"id": "a", "x": 1, "y": 1}, {"x": 2}])
    client.get_predictions([{"id": "not for training"}], version=1)
    labels = [{"id": answer["id"], "label": 1} for answer in answers]
    assert client.post(FEEDBACK_PATH, json={"labels": labels}).json() == {"accepted": 2}
    rows = read_inbox_rows(toy.store, inbox.ROWS)
    assert [(r["id"], r["number:x"], r["version"]) for r in rows] == [
        ("a", 1, 1),
        (answers[1]["id"], 2, 1),
    ]
    assert all(before <= r["event_time"] <= time.time() and r.get("label") is None for r in rows)
    assert len(read_inbox_rows(toy.store, inbox.LABELS)) == 2


def test_invalid_label_is_named_in_400_and_no_label_is_stored(client, toy):
    response = client.post(
        FEEDBACK_PATH, json={"labels": [{"id": 1, "label": 1}, {"id": 2, "label": 7}]}
    )
    assert response.status_code == 400
    assert response.json()["error"].startswith("labels[1].label")
    assert toy.store.blobs.list(inbox.PREFIX) == []


def test_feedback_for_stream_model_gets_409(serve, tmp_path):
    publisher = Publisher(make_config(tmp_path, data={"stream": str(tmp_path / "stream")}))
    publisher.promote()
    client = serve(publisher.config)
    client.get_predictions([{}])
    response = client.post(FEEDBACK_PATH, json={"labels": [{"id": 1, "label": 1}]})
    assert response.status_code == 409
    assert "data.stream" in response.json()["error"]


def test_blocked_feedback_does_not_starve_predictions(client, monkeypatch):
    blobs, entered, release = client.app.models["toy"].store.blobs, Event(), Event()
    put, body = blobs.put, {"labels": [{"id": 1, "label": 1}]}

    def slow_put(key, data):
        entered.set()
        release.wait()
        put(key, data)

    monkeypatch.setattr(blobs, "put", slow_put)
    monkeypatch.setattr(app, "MAX_REQUESTS", 1)
    with ThreadPoolExecutor() as pool:
        pending = pool.submit(client.post, FEEDBACK_PATH, json=body)
        try:
            assert entered.wait(60)
            assert client.post(FEEDBACK_PATH, json=body).status_code == 503
            assert client.predict([{}]).status_code == 200
            assert not pending.done()
        finally:
            release.set()
    assert pending.result().json() == {"accepted": 1}


def test_feedback_changes_predictions_through_live_features(serve, tmp_path):
    live = {"by": ["user"], "half_lives": [100]}
    config = make_config(tmp_path, features={"numeric": ["x"], "live": live})
    history = [row | {"y": int(row["x"] > 0)} for row in make_rows(200)]
    Path(config.data.history).write_text("".join(json.dumps(row) + "\n" for row in history))
    publisher = Publisher(
        config, LiveFeatures(config).attach_values(clean_records(history, config))[0]
    )
    publisher.store.ledger.claim(config)
    publisher.promote()
    client = serve(config)
    assert client.predict([{}]).status_code == 503

    def predict():
        return client.get_predictions([{"user": "u1"}], version=1)[0]["prediction"]

    with closing(Ingestor(publisher.store, config)) as intake:
        intake.step(time.time())
        client.wait_until(ready=True)
        before = predict()
        labels = [
            {"id": a["id"], "label": 1} for a in client.get_predictions([{"user": "u1"}] * 20)
        ]
        client.post(FEEDBACK_PATH, json={"labels": labels})
        assert (
            len(read_inbox_rows(publisher.store, inbox.ROWS)[0]["live"])
            == LiveFeatures(config).width
        )
        wait_for(lambda: not intake.step(time.time()) and predict() != before)
