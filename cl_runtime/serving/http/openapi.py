"""The OpenAPI document, and a self-contained HTML page rendered from it."""

import json
import re
import shlex
from functools import cache
from html import escape
from inspect import Parameter, Signature
from typing import Any

from fastapi import Response, Security
from fastapi.openapi.utils import get_openapi
from fastapi.responses import JSONResponse
from fastapi.routing import APIRoute
from fastapi.security import HTTPBearer

from cl_runtime.config.model import ModelConfig
from cl_runtime.serving.http.access import CONTROL_TOKEN, PREDICT_TOKEN
from cl_runtime.serving.http.api import PACKAGE_VERSION
from cl_runtime.serving.http.messages import Route
from cl_runtime.serving.http.schemas import Error

_SECURITY = {
    scheme: [Security(HTTPBearer(scheme_name=scheme, description=f"The server's {variable}"))]
    for scheme, variable in (("predict", PREDICT_TOKEN), ("control", CONTROL_TOKEN))
}
_ERROR_RESPONSE = {"description": "Refused or failed. Retry a 503.", "model": Error}
_STYLE = """
:root { color-scheme: light dark }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
table { border-collapse: collapse; width: 100% }
td, th { border-bottom: 1px solid #8884; padding: .35rem .8rem .35rem 0; text-align: left;
  vertical-align: top }
td:first-child { white-space: nowrap }
pre { background: #8882; padding: .8rem; white-space: pre-wrap; overflow-wrap: anywhere }
"""


def build_openapi_document(routes: list[Route]) -> dict[str, Any]:
    return _build_cached_document(tuple(routes))


@cache
def _build_cached_document(routes: tuple[Route, ...]) -> dict[str, Any]:
    return get_openapi(
        title="cl-runtime",
        version=PACKAGE_VERSION,
        routes=[_describe_route(route) for route in routes],
        separate_input_output_schemas=False,
    )


def _describe_route(route: Route) -> APIRoute:
    """The FastAPI equivalent of `route`, for the document only: FastAPI serves no request."""
    types: dict[str, Any] = dict.fromkeys(re.findall(r"{(\w+)}", route.path), str)
    types |= {"body": route.request_schema} if route.request_schema else {}
    endpoint: Any = lambda: None  # noqa: E731
    endpoint.__signature__ = Signature(
        [Parameter(name, Parameter.KEYWORD_ONLY, annotation=type_) for name, type_ in types.items()]
    )
    return APIRoute(
        route.path,
        endpoint,
        methods=[route.method],
        operation_id=route.operation_id + ("_by_version" if "version" in types else ""),
        summary=route.handler.__doc__,
        dependencies=_SECURITY.get(route.permission),
        response_model=route.response_schema,
        response_class=JSONResponse if route.response_schema else Response,
        responses={"default": _ERROR_RESPONSE},
    )


def render_docs_page(routes: list[Route], configs: list[ModelConfig], host: str) -> str:
    rows = [
        (
            f"<code>{r.method} {escape(r.path)}</code>",
            escape(r.handler.__doc__ or ""),
            " → ".join(
                _render_link(body.__name__)
                for body in (r.request_schema, r.response_schema)
                if body
            ),
            r.permission.replace("open", "none"),
        )
        for r in routes
    ]
    parts = ['<h1>cl-runtime HTTP API</h1><p>Also as <a href="openapi.json">OpenAPI</a>.</p>']
    parts += ["<h2>Routes</h2>", _render_table(("Route", "Does", "Bodies", "Token"), rows)]
    parts += ["<h2>Try it</h2>", *(f"<pre>{escape(_render_curl(c, host))}</pre>" for c in configs)]
    parts.append("<h2>Bodies</h2>")
    for name, schema in build_openapi_document(routes)["components"]["schemas"].items():
        fields = [
            (f"<code>{key}</code>", _render_type(field), escape(field.get("description", "")))
            for key, field in schema["properties"].items()
        ]
        parts += [f'<h3 id="{name}">{name}</h3>', _render_table(("Key", "Type", "Meaning"), fields)]
    head = '<meta name="viewport" content="width=device-width"><link rel="icon" href="data:,">'
    title = f"<title>cl-runtime HTTP API</title><style>{_STYLE}</style>"
    return f'<!doctype html><html lang="en">{head}{title}{"".join(parts)}</html>'


def _render_curl(config: ModelConfig, host: str) -> str:
    features = config.features
    row: dict[str, Any] = dict.fromkeys(features.categorical, "a")
    row |= dict.fromkeys(features.numeric, 1) | {name: ["a", "b"] for name in features.id_lists}
    row |= {name: [0] * width for name, width in features.vectors.items()}
    row |= dict.fromkeys(features.text, "some text")
    url = f"http://{host}/v1/models/{config.name}/predict"
    return shlex.join(["curl", url, "-d", json.dumps({"rows": [row]}, ensure_ascii=False)])


def _render_type(schema: dict[str, Any]) -> str:
    if "$ref" in schema:
        return _render_link(schema["$ref"].rpartition("/")[2])
    if "anyOf" in schema:
        return " or ".join(map(_render_type, schema["anyOf"]))
    return (
        f"list of {_render_type(schema['items'])}"
        if "items" in schema
        else schema.get("type", "any")
    )


def _render_link(name: str) -> str:
    return f'<a href="#{name}">{name}</a>'


def _render_table(head: tuple[str, ...], rows: list[Any]) -> str:
    body = "".join(f"<tr><td>{'<td>'.join(row)}" for row in rows)
    return f"<table><tr><th>{'<th>'.join(head)}{body}</table>"
