"""Dashboard routes. Static files need no token; data does, and is read off the event loop."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from threading import Lock
from typing import Any

import orjson
from pydantic_core import to_jsonable_python

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ClError
from cl_runtime.serving.dashboard.model_view import ModelView
from cl_runtime.serving.http.api import ModelsByName
from cl_runtime.serving.http.messages import HttpError, HttpRequest, HttpResponse, Route
from cl_runtime.serving.models.served_model import ServedModel

_FLEET_REFRESH_SECONDS = 0.2
"""Time budget of one request for refreshing summaries, least recently read first."""
_MAX_CACHED_HISTORIES = 8
"""The number of most recently opened models whose `ModelHistory` stays in memory."""
_JAVASCRIPT = b"text/javascript; charset=utf-8"
_CONTENT_SECURITY_POLICY = (
    b"default-src 'self'; style-src 'self' 'unsafe-inline'; img-src 'self' data:; "
    b"form-action 'none'; frame-ancestors 'none'"
)
_executor = ThreadPoolExecutor(2, "dashboard")
_views: dict[tuple[str, str], ModelView] = {}
_views_lock = Lock()


async def get_page(models: ModelsByName, request: HttpRequest) -> HttpResponse:
    """The dashboard. It asks for the token, if the server has one."""
    response = await _serve_file(
        Path(__file__).with_name("index.html"), b"text/html; charset=utf-8"
    )
    response.headers[b"content-security-policy"] = _CONTENT_SECURITY_POLICY
    return response


async def get_page_script(models: ModelsByName, request: HttpRequest) -> HttpResponse:
    """The dashboard's script."""
    return await _serve_file(Path(__file__).with_name("page.js"), _JAVASCRIPT)


async def get_plotly_script(models: ModelsByName, request: HttpRequest) -> HttpResponse:
    """Plotly, from its Python package."""
    package = find_spec("plotly")
    assert package and package.origin
    response = await _serve_file(
        Path(package.origin).parent / "package_data/plotly.min.js", _JAVASCRIPT
    )
    response.headers[b"cache-control"] = b"max-age=86400"
    return response


async def get_fleet(models: ModelsByName, request: HttpRequest) -> HttpResponse:
    """Every model at a glance, for the dashboard."""
    return await _serve_json(_read_fleet, [model.config for model in models.values()])


async def get_model(model: ServedModel, request: HttpRequest) -> HttpResponse:
    """One model's quality, evidence, lineage and decisions, for the dashboard."""
    return await _serve_json(_read_model, model.config)


ROUTES = [
    Route("GET", "/", "dashboard", get_page, "open"),
    Route("GET", "/dashboard/page.js", "dashboard_script", get_page_script, "open"),
    Route("GET", "/dashboard/plotly.js", "dashboard_charts", get_plotly_script, "open"),
    Route("GET", "/dashboard/models", "dashboard_fleet", get_fleet),
    Route("GET", "/dashboard/models/{name}", "dashboard_model", get_model, loads_model=False),
]
_read_cached_file = cache(Path.read_bytes)


async def _serve_file(path: Path, content_type: bytes) -> HttpResponse:
    return HttpResponse(await asyncio.to_thread(_read_cached_file, path), content_type=content_type)


async def _serve_json(read_content: Callable[[Any], Any], argument: Any) -> HttpResponse:
    future = _executor.submit(
        lambda: orjson.dumps(read_content(argument), default=to_jsonable_python)
    )
    try:
        body = await asyncio.wait_for(asyncio.wrap_future(future), 30)
    except (ClError, TimeoutError) as error:
        raise HttpError(503, str(error) or "the store did not respond within 30 s") from None
    return HttpResponse(body, headers={b"cache-control": b"no-store"})


def _get_view(config: ModelConfig) -> ModelView:
    with _views_lock:
        view = _views.get(key := (config.store, config.name))
        if not view or view.config != config:
            view = _views[key] = ModelView(config)
        return view


def _read_fleet(configs: list[ModelConfig]) -> dict[str, Any]:
    views, deadline = list(map(_get_view, configs)), time.monotonic() + _FLEET_REFRESH_SECONDS
    with _views_lock:
        for removed_key in _views.keys() - {(config.store, config.name) for config in configs}:
            del _views[removed_key]
    for view in sorted(views, key=lambda view: view.read_at):
        view.refresh_summary()
        if time.monotonic() > deadline:
            break
    return {"now": time.time(), "models": [view.summary for view in views]}


def _read_model(config: ModelConfig) -> dict[str, Any]:
    details = _get_view(config).read_details()
    with _views_lock:
        for view in sorted(_views.values(), key=lambda v: -v.opened_at)[_MAX_CACHED_HISTORIES:]:
            view.history = None
    return details
