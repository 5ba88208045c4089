"""A replica's application behind uvicorn on loopback, without Ray."""

import socket
import threading
from contextlib import ExitStack, contextmanager

import httpx
import pytest
import uvicorn

from cl_runtime.serving.http.access import CONTROL_TOKEN, PREDICT_TOKEN, AccessPolicy
from cl_runtime.serving.http.app import ServingApp
from tests.support.publishing import wait_for


class Client(httpx.Client):
    def __init__(self, url, app=None):
        super().__init__(base_url=url, timeout=60, trust_env=False, verify=False)
        self.app = app

    def predict(self, rows, name="toy", **fields):
        return self.post(f"/v1/models/{name}/predict", json={"rows": rows, **fields})

    def get_predictions(self, rows, name="toy", **fields):
        response = self.predict(rows, name, **fields)
        assert response.status_code == 200, response.text
        return response.json()["predictions"]

    def wait_until(self, name="toy", **expected):
        wait_for(lambda: expected.items() <= self.get(f"/v1/models/{name}").json().items())


@contextmanager
def run_replica(*configs):
    app = ServingApp(configs, AccessPolicy.from_environment())
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, access_log=False, lifespan="on"))
    listener = socket.create_server(("127.0.0.1", 0))
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        wait_for(lambda: server.started)
        with Client(url, app) as client:
            yield client
    finally:
        server.should_exit = True
        thread.join()


@pytest.fixture
def serve(monkeypatch):
    """Starts a replica of the given configs, and returns a client of it."""
    monkeypatch.delenv(PREDICT_TOKEN, raising=False)
    monkeypatch.delenv(CONTROL_TOKEN, raising=False)
    with ExitStack() as stack:
        yield lambda *configs: stack.enter_context(run_replica(*configs))
