"""Bearer token authorization of routes, and checks of the listen address."""

import hashlib
import hmac
import ipaddress
import os
import re
import socket
from dataclasses import dataclass
from typing import Self

from cl_runtime.errors import ConfigError
from cl_runtime.serving.http.messages import Headers, HttpError, RoutePermission

PREDICT_TOKEN = "CL_PREDICT_TOKEN"
CONTROL_TOKEN = "CL_CONTROL_TOKEN"

_LOOPBACK_HOST_PATTERN = re.compile(rb"(localhost|127(\.\d{1,3}){3}|\[::1\])(:\d+)?", re.IGNORECASE)


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


def check_exposure(host: str) -> None:
    """Raise ConfigError if `host` is not loopback and no predict token is set."""
    AccessPolicy.from_environment().check_exposure(host)


def check_port(host: str, port: int) -> None:
    """Raise ConfigError if a socket cannot be bound to `host` and `port`."""
    create_listener(host, port).close()


def create_listener(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        reason = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise ConfigError(
            f"cannot listen on {host}:{port} ({reason}): choose another --port or --host"
        ) from None


@dataclass(frozen=True)
class AccessPolicy:
    """SHA-256 digests of the tokens. The tokens never leave the process that read them."""

    predict_digest: bytes | None = None
    control_digest: bytes | None = None

    @classmethod
    def from_environment(cls) -> Self:
        access = cls(_read_token_digest(PREDICT_TOKEN), _read_token_digest(CONTROL_TOKEN))
        if access.predict_digest and access.predict_digest == access.control_digest:
            raise ConfigError(f"{CONTROL_TOKEN} must differ from {PREDICT_TOKEN}")
        return access

    def check_exposure(self, host: str | None) -> None:
        if not self.predict_digest and not is_loopback(host):
            raise ConfigError(
                f"listening on {host} needs a bearer token: set {PREDICT_TOKEN}, and "
                f"{CONTROL_TOKEN} for feedback (`openssl rand -hex 24` makes one)"
            )

    def authorize(self, headers: Headers, permission: RoutePermission) -> None:
        """Raise HttpError unless `headers` grant `permission`."""
        if permission == "open":
            return
        if not self.predict_digest and not (permission == "control" and self.control_digest):
            return _check_same_origin(headers)
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        digest = _hash_token(token.strip() if scheme.lower() == b"bearer" else b"")
        if hmac.compare_digest(digest, self.control_digest or b""):
            return
        if not hmac.compare_digest(digest, self.predict_digest or b""):
            message = "send a valid token as `Authorization: Bearer TOKEN`"
            raise HttpError(401, message, {b"www-authenticate": b"Bearer"})
        if permission == "control":
            raise HttpError(
                403, f"this route needs the token that the server has in {CONTROL_TOKEN}"
            )


def _check_same_origin(headers: Headers) -> None:
    """Block cross-site requests (by Origin) and DNS rebinding (by Host)."""
    host = headers.get(b"host", b"")
    if not _LOOPBACK_HOST_PATTERN.fullmatch(host):
        raise HttpError(403, f"without {PREDICT_TOKEN}, the Host must be localhost or 127.0.0.1")
    if headers.get(b"origin") not in (None, b"http://" + host):
        raise HttpError(403, "cross-origin requests are refused: Origin must match Host")


def _read_token_digest(variable: str) -> bytes | None:
    if not (token := os.environ.get(variable, "").strip()):
        return None
    if not re.fullmatch(r"[!-~]{16,}", token):
        raise ConfigError(f"{variable} must be 16 or more ASCII characters, without spaces")
    return _hash_token(token.encode())


def _hash_token(token: bytes) -> bytes:
    return hashlib.sha256(token).digest()
