"""HTTP requests, responses and routes on bare ASGI: a framework costs more than a prediction."""

import re
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Literal

import orjson
from pydantic import BaseModel
from starlette.types import Send

MAX_BODY_BYTES = 16 << 20
MAX_ROWS = 10_000
MAX_REQUESTS, MAX_BUFFERED_BYTES = 1024, 64 << 20
"""Beyond this many requests in progress, or bytes in their bodies, a replica returns 503."""
Headers = dict[bytes, bytes]
RoutePermission = Literal["open", "predict", "control"]


class HttpError(Exception):
    """Ends a request with `status` and the body `{"error": message}`."""

    def __init__(self, status: int, message: str, headers: Headers | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {b"retry-after": b"1"} if status == 503 else headers or {}


@dataclass(slots=True)
class HttpRequest:
    """A request whose body has been read completely."""

    headers: Headers
    body: bytes
    version: int | None = None
    """The `version` path parameter."""


@dataclass(slots=True)
class HttpResponse:
    """A response with a complete body."""

    body: bytes
    status: int = 200
    content_type: bytes = b"application/json"
    headers: Headers = field(default_factory=dict)

    async def send(self, send: Send) -> None:
        headers = [
            (b"content-type", self.content_type),
            (b"content-length", b"%d" % len(self.body)),
        ]
        headers += self.headers.items()
        await send({"type": "http.response.start", "status": self.status, "headers": headers})
        await send({"type": "http.response.body", "body": self.body})


@dataclass(frozen=True)
class Route:
    """An endpoint: its handler, required permission and OpenAPI description."""

    method: str
    path: str
    operation_id: str
    """The OpenAPI operation id, and the `route` label of metrics."""
    handler: Callable[[Any, HttpRequest], Awaitable[HttpResponse]]
    """Takes the model that the path names, or all models. Its docstring is the route's summary."""
    permission: RoutePermission = "predict"
    request_schema: type[BaseModel] | None = None
    response_schema: type[BaseModel] | None = None
    loads_model: bool = True
    """Whether the model is loaded before `handler` is called."""

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        path = re.escape(self.path).replace(r"\{name\}", "(?P<name>[^/]+)")
        return re.compile(path.replace(r"\{version\}", "(?P<version>[0-9]{1,18})"))


def build_json_response(content: Any, status: int = 200) -> HttpResponse:
    return HttpResponse(orjson.dumps(content), status)


def parse_json_object(body: bytes) -> dict[str, Any]:
    try:
        content = orjson.loads(body)
    except orjson.JSONDecodeError as error:
        raise HttpError(400, f"the body is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise HttpError(400, "the body must be a JSON object")
    return content


def get_object_list(content: dict[str, Any], key: str) -> list[dict[str, Any]]:
    """Return `content[key]`. Raise HttpError unless it is a list of at most MAX_ROWS objects."""
    items = content.get(key)
    if not isinstance(items, list):
        raise HttpError(400, f'expected {{"{key}": [{{...}}, ...]}}')
    if len(items) > MAX_ROWS:
        raise HttpError(413, f"a request can have at most {MAX_ROWS:,} {key}")
    if set(map(type, items)) - {dict}:
        index = next(i for i, item in enumerate(items) if not isinstance(item, dict))
        raise HttpError(400, f"{key}[{index}]: expected an object")
    return items
