import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest

from cl_runtime.commands import control
from cl_runtime.controller.webhook import WebhookNotifier, resolve_webhook_url
from cl_runtime.errors import ConfigError
from tests.support.inline import LoopDriver
from tests.support.streams import append_stream_file, make_table, write_project


@pytest.fixture
def receiver():
    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            server.events += [body] * server.available
            self.send_response(204 if server.available else 503)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        server.events, server.available = [], True
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


def test_each_event_is_delivered_once_despite_an_outage_and_a_restart(tmp_path, receiver):
    url = f"http://127.0.0.1:{receiver.server_port}/secret-path"
    config = write_project(tmp_path, history=4000, rollout={"webhook": url})
    driver, webhook = LoopDriver(config), WebhookNotifier(config, url)
    driver.run_until_idle()
    webhook.send_new_events()
    receiver.available = False
    append_stream_file(tmp_path, "0", make_table(2000, 1, angle=np.pi))
    driver.run_until_idle()
    control.promote(config, 2)
    control.rollback(config, reason="<!channel>", by="ops")
    webhook.send_new_events()
    receiver.available = True
    WebhookNotifier(config, url).send_new_events()

    events = receiver.events
    assert [event["event"] for event in events] == ["promoted", "held", "promoted", "rolled_back"]
    assert (events[-1]["by"], events[-1]["version"]) == ("ops", 1)
    assert "<!channel>" not in events[-1]["text"]
    stored = (path for path in (tmp_path / "cl-store").rglob("*") if path.is_file())
    assert not any(b"secret-path" in path.read_bytes() for path in stored)


def test_url_is_read_from_an_environment_variable(tmp_path, monkeypatch):
    config = write_project(tmp_path, history=0, rollout={"webhook": "$HOOK"})
    with pytest.raises(ConfigError, match="HOOK"):
        resolve_webhook_url(config)
    monkeypatch.setenv("HOOK", "http://127.0.0.1:9/x")
    assert resolve_webhook_url(config) == "http://127.0.0.1:9/x"
