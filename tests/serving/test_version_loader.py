import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cl_runtime.errors import UnavailableError
from cl_runtime.policies.promotion.records import PromotionState
from cl_runtime.store.checkpoints import chunks
from cl_runtime.store.replica_reports import read_health
from tests.support.publishing import make_rows, wait_for

ROWS = make_rows(2)


def test_requests_succeed_during_swaps_and_report_their_version(client, toy):
    done, responses = threading.Event(), []

    def send_requests():
        while not done.is_set():
            responses.append(client.get_predictions(ROWS))

    with ThreadPoolExecutor(3) as pool:
        futures = [pool.submit(send_requests) for _ in range(3)]
        try:
            for _ in range(10):
                version = toy.promote()
                wait_for(lambda v=version: responses and responses[-1][0]["version"] == v)
            toy.decide(PromotionState(champion=3))
            wait_for(lambda: responses[-1][0]["version"] == 3)
        finally:
            done.set()
    assert [future.exception() for future in futures] == [None] * 3
    expected = {version: toy.expected(version, ROWS) for version in toy.snapshots}
    for answers in responses:
        expected_predictions = expected[answers[0]["version"]]
        assert [a["prediction"] for a in answers] == pytest.approx(expected_predictions, abs=1e-6)
    assert list(client.app.models["toy"].poller.loaded_versions.by_number) == [3]


def test_corrupt_checkpoint_is_never_served(serve, client, toy):
    version = toy.train()
    key = chunks.get_key(version.checkpoint)
    original_bytes = toy.store.blobs.get(key)
    toy.store.blobs.put(key, original_bytes[:-1] + bytes([original_bytes[-1] ^ 1]))
    toy.promote(version)
    wait_for(lambda: 2 in read_health(toy.store))
    assert read_health(toy.store)[2].errors > 0
    assert client.get_predictions(ROWS)[0]["version"] == 1
    serve(toy.config).wait_until(champion=1)
    toy.store.blobs.put(key, original_bytes)
    client.wait_until(champion=2, previous=1)


def test_non_finite_weights_are_never_served(client, toy):
    version, snapshot = toy.train(), toy.snapshots[2]
    tensors = {
        k: v * float("nan") if v.dtype.kind == "f" else v for k, v in snapshot.tensors.items()
    }
    checkpoint = toy.store.checkpoints.save(type(snapshot)(tensors, snapshot.meta))
    toy.promote(version.model_copy(update={"checkpoint": checkpoint}))
    wait_for(lambda: 2 in read_health(toy.store))
    assert client.get_predictions(ROWS)[0]["version"] == 1


def test_champion_serves_while_store_is_unavailable(client, toy):
    blobs, store_called = client.app.models["toy"].store.blobs, threading.Event()

    def raise_unavailable(*args, **kwargs):
        store_called.set()
        raise UnavailableError("the store is down")

    with pytest.MonkeyPatch.context() as patch:
        for method in "get", "put", "create", "list":
            patch.setattr(blobs, method, raise_unavailable)
        assert store_called.wait(60)
        toy.promote()
        assert client.get_predictions(ROWS)[0]["version"] == 1
        assert (
            client.post(
                "/v1/models/toy/feedback", json={"labels": [{"id": 1, "label": 1}]}
            ).status_code
            == 503
        )
        assert 'cl_store_up{model="toy"} 0.0' in client.get("/metrics").text
    client.wait_until(champion=2)
