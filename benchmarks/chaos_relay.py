"""A TCP relay in front of a loopback server, which can cut it off at a chosen request."""

import re
import socket
import threading
from collections.abc import Callable
from contextlib import suppress


class Relay:
    def __init__(self, port: int) -> None:
        self.down = False
        self._port, self._listener = port, socket.create_server(("127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._listener.getsockname()[1]}"
        self._traps: list[tuple[bytes, Callable[[], None], bool, threading.Event]] = []
        self._lock = threading.Lock()
        threading.Thread(target=self._accept, daemon=True).start()

    def intercept(self, pattern: bytes, action: Callable[[], None], deliver: bool) -> None:
        """Wait for a request that matches, run `action`, and hang up without a reply.

        With `deliver`, the server has carried the request out by then.
        """
        self._traps.append((pattern, action, deliver, sprung := threading.Event()))
        if not sprung.wait(180):
            raise TimeoutError(f"no request matched {pattern!r}")

    def _accept(self) -> None:
        while True:
            client = self._listener.accept()[0]
            threading.Thread(target=self._serve, args=(client,), daemon=True).start()

    def _serve(self, client: socket.socket) -> None:
        with suppress(OSError), client, socket.socket() as server:
            server.connect(("127.0.0.1", self._port))
            for end in (client, server):
                end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            mute = threading.Event()
            replies = threading.Thread(target=_copy, args=(server, client, mute), daemon=True)
            replies.start()
            try:
                while (data := client.recv(1 << 20)) and not self.down:
                    if trap := self._take_trap(data):
                        _, action, deliver, sprung = trap
                        if deliver:
                            mute.set()
                            server.sendall(data)
                            replies.join(10)
                        action()
                        return sprung.set()
                    server.sendall(data)
            finally:
                server.shutdown(socket.SHUT_RDWR)

    def _take_trap(self, data: bytes) -> tuple | None:
        with self._lock:
            return self._traps.pop() if self._traps and re.search(self._traps[0][0], data) else None


def _copy(server: socket.socket, client: socket.socket, mute: threading.Event) -> None:
    with suppress(OSError):
        while data := server.recv(1 << 20):
            if mute.is_set():
                return
            client.sendall(data)
        client.shutdown(socket.SHUT_RDWR)
