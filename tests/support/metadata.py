"""A loopback mock of EC2's instance metadata service."""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer


class _Handler(BaseHTTPRequestHandler):
    """IMDSv2. It gives the server's `replies` in turn, and then 404: no interruption notice."""

    def do_PUT(self):
        is_token_path = self.path == "/latest/api/token"
        ttl = self.headers["X-aws-ec2-metadata-token-ttl-seconds"]
        self._send_reply(*((200, "a-token") if is_token_path and ttl else (400, "")))

    def do_GET(self):
        is_notice_path = self.path == "/latest/meta-data/spot/instance-action"
        if not is_notice_path or self.headers["X-aws-ec2-metadata-token"] != "a-token":
            return self._send_reply(401, "")
        self._send_reply(*(self.server.replies.pop(0) if self.server.replies else (404, "")))

    def log_message(self, *_):
        pass

    def _send_reply(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body.encode())


@contextmanager
def serve_metadata():
    """Yields a server with its `address`, and `replies`, a list of (status, body) to fill."""
    with HTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.address, server.replies = f"127.0.0.1:{server.server_port}", []
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
