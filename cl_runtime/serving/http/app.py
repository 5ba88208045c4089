"""The HTTP server of one replica: a plain ASGI application, which needs no Ray."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from starlette.types import Receive, Scope, Send

from cl_runtime.config.model import ModelConfig
from cl_runtime.serving.deployment.remote_predictor import RemoteCall
from cl_runtime.serving.http.access import AccessPolicy
from cl_runtime.serving.http.messages import (
    MAX_BODY_BYTES,
    MAX_BUFFERED_BYTES,
    MAX_REQUESTS,
    Headers,
    HttpError,
    HttpRequest,
    HttpResponse,
    Route,
    RoutePermission,
    build_json_response,
)
from cl_runtime.serving.http.routes import match_route
from cl_runtime.serving.models.model_cache import ModelCache, wait_until_models_started
from cl_runtime.serving.models.served_model import ServedModel

logger = logging.getLogger(__name__)

_BODY_TOO_LARGE_MESSAGE = f"a body can have at most {MAX_BODY_BYTES >> 20} MiB"


@dataclass
class _InFlightUsage:
    """The requests in progress, and the buffered bytes of their bodies."""

    request_count: int = 0
    buffered_bytes: int = 0


class ServingApp:
    """Authorizes, limits and dispatches HTTP requests to the handlers in `ROUTES`."""

    def __init__(
        self,
        configs: Sequence[ModelConfig],
        access: AccessPolicy,
        remote_calls: Mapping[str, RemoteCall] | None = None,
    ) -> None:
        """`remote_calls` maps the name of each model with a dedicated deployment to its RPC."""
        self.model_cache = ModelCache(configs, remote_calls or {})
        self._access = access
        # Limits are per permission, so feedback blocked on the store cannot starve predictions.
        self._usage_by_permission: dict[RoutePermission, _InFlightUsage] = defaultdict(
            _InFlightUsage
        )

    @property
    def models(self) -> dict[str, ServedModel]:
        return self.model_cache.models

    def wait_until_started(self) -> None:
        wait_until_models_started(self.models.values())

    def close(self) -> None:
        for model in self.models.values():
            model.close()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self._run_lifespan(receive, send)
        if scope["type"] != "http":
            return await send({"type": "websocket.close"})
        started_at = time.perf_counter()
        route, parameters = match_route(scope["path"].removeprefix(scope.get("root_path", "")))
        try:
            response = await self._dispatch_request(scope, receive, route, parameters)
        except HttpError as error:
            response = build_json_response({"error": str(error)}, error.status)
            response.headers = error.headers
        except Exception:
            logger.exception("%s failed", route and route.path)
            response = build_json_response(
                {"error": "internal server error: see the server's log"}, 500
            )
        if route and route.request_schema and (model := self.models.get(parameters["name"])):
            model.metrics.record_request(
                route.operation_id, response.status, time.perf_counter() - started_at
            )
        await response.send(send)

    async def _run_lifespan(self, receive: Receive, send: Send) -> None:
        for event, callback in ("startup", self.wait_until_started), ("shutdown", self.close):
            await receive()
            await asyncio.to_thread(callback)
            await send({"type": f"lifespan.{event}.complete"})

    async def _dispatch_request(
        self, scope: Scope, receive: Receive, route: Route | None, parameters: dict[str, str]
    ) -> HttpResponse:
        headers = dict(scope["headers"])
        self._access.authorize(headers, route.permission if route else "predict")
        if not route:
            raise HttpError(404, "there is no such route: see /docs")
        if scope["method"].replace("HEAD", "GET") != route.method:
            raise HttpError(405, f"use {route.method}", {b"allow": route.method.encode()})
        name, version = parameters.get("name"), parameters.get("version")
        if name is not None and name not in self.models:
            raise HttpError(404, f"there is no model {name}: see /v1/models")
        usage = self._usage_by_permission[route.permission]
        if usage.request_count >= MAX_REQUESTS:
            raise HttpError(503, "overloaded: too many requests are in progress")
        chunks: list[bytes] = []
        usage.request_count += 1
        try:
            if route.request_schema:
                await _read_body(headers, receive, chunks, usage)
            request = HttpRequest(headers, b"".join(chunks), int(version) if version else None)
            if name and not route.loads_model:
                return await route.handler(self.models[name], request)
            if (target := await self.model_cache.get_model(name) if name else self.models) is None:
                raise HttpError(404, f"the model {name} has just been removed")
            return await route.handler(target, request)
        finally:
            usage.request_count -= 1
            usage.buffered_bytes -= sum(map(len, chunks))


async def _read_body(
    headers: Headers, receive: Receive, chunks: list[bytes], usage: _InFlightUsage
) -> None:
    if headers.get(b"content-encoding", b"identity") != b"identity":
        raise HttpError(415, "send the body uncompressed")
    if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
        raise HttpError(413, _BODY_TOO_LARGE_MESSAGE)
    size, has_more_body = 0, True
    while has_more_body:
        message = await receive()
        if message["type"] != "http.request":
            raise HttpError(400, "the connection closed before the body ended")
        chunk, has_more_body = message.get("body", b""), message.get("more_body", False)
        chunks.append(chunk)
        size += len(chunk)
        usage.buffered_bytes += len(chunk)
        if size > MAX_BODY_BYTES:
            raise HttpError(413, _BODY_TOO_LARGE_MESSAGE)
        if usage.buffered_bytes > MAX_BUFFERED_BYTES:
            raise HttpError(503, "overloaded: too many large requests are in progress")
