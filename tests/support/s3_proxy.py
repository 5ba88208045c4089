"""An HTTP proxy on loopback in front of an S3 server, which logs requests and injects errors."""

import http.client
import threading
import time
from contextlib import closing, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple

import pytest


class LoggedRequest(NamedTuple):
    time: float
    method: str
    path: str
    """With the query."""
    headers: dict


class S3Proxy(ThreadingHTTPServer):
    """`get_fault(request)` may return a (status, error code) to respond with instead."""

    block_on_close = False

    def __init__(self, upstream_address):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream_address, self.address = upstream_address, f"127.0.0.1:{self.server_port}"
        self.requests, self.get_fault = [], lambda request: None
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    protocol_version, disable_nagle_algorithm = "HTTP/1.1", True

    def handle(self):
        with suppress(ConnectionError):  # The client process has ended.
            super().handle()

    def forward_request(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        request = LoggedRequest(time.time(), self.command, self.path, dict(self.headers))
        self.server.requests.append(request)
        if fault := self.server.get_fault(request):
            status, code = fault
            body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode()
            headers = {"Content-Length": len(body)}
        else:
            with closing(http.client.HTTPConnection(self.server.upstream_address)) as upstream:
                upstream.request(self.command, self.path, body, request.headers)
                response = upstream.getresponse()
                status, headers, body = response.status, dict(response.headers), response.read()
            if headers.pop("Transfer-Encoding", None):
                headers["Content-Length"] = len(body)
        self.send_response_only(status)
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = forward_request


@pytest.fixture
def s3_proxy(s3_service, s3_bucket, monkeypatch):
    """New clients send their requests through it, and botocore retries without delay."""
    monkeypatch.setattr("botocore.retries.standard.ExponentialBackoff.delay_amount", lambda *_: 0)
    with S3Proxy(s3_service.address) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", f"http://{proxy.address}")
        yield proxy
