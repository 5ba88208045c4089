"""The route table, and path matching."""

from cl_runtime.serving.dashboard import routes as dashboard
from cl_runtime.serving.http import api, inference, metrics, schemas
from cl_runtime.serving.http.messages import HttpRequest, HttpResponse, Route, build_json_response
from cl_runtime.serving.http.openapi import build_openapi_document, render_docs_page


def _build_inference_routes(model_path: str) -> list[Route]:
    schema = inference.InferenceRequest
    return [
        Route("POST", f"{model_path}/infer", "infer", inference.infer, request_schema=schema),
        Route("GET", model_path, "model_metadata", inference.get_model_metadata),
        Route("GET", f"{model_path}/ready", "model_ready", inference.get_model_readiness),
    ]


async def get_openapi_document(models: api.ModelsByName, request: HttpRequest) -> HttpResponse:
    """This API as an OpenAPI document."""
    return build_json_response(build_openapi_document(ROUTES))


async def get_docs_page(models: api.ModelsByName, request: HttpRequest) -> HttpResponse:
    """This API as a page, with a request to try for each model."""
    host = request.headers.get(b"host", b"localhost").decode("latin-1")
    html = render_docs_page(ROUTES, [model.config for model in models.values()], host)
    return HttpResponse(html.encode(), content_type=b"text/html; charset=utf-8")


_MODEL_PATH = "/v1/models/{name}"
ROUTES = [
    Route(
        "POST",
        f"{_MODEL_PATH}/predict",
        "predict",
        api.predict,
        "predict",
        schemas.Rows,
        schemas.Predictions,
    ),
    Route(
        "POST",
        f"{_MODEL_PATH}/feedback",
        "feedback",
        api.add_feedback,
        "control",
        schemas.Labels,
        schemas.Accepted,
    ),
    Route("GET", _MODEL_PATH, "describe", api.describe_model, response_schema=schemas.Model),
    Route("GET", "/v1/models", "list_models", api.list_models, response_schema=schemas.Models),
    *_build_inference_routes("/v2/models/{name}"),
    *_build_inference_routes("/v2/models/{name}/versions/{version}"),
    Route("GET", "/v2", "server_metadata", inference.get_server_metadata),
    Route("GET", "/v2/health/live", "live", inference.get_liveness, "open"),
    Route("GET", "/v2/health/ready", "ready", inference.get_readiness, "open"),
    Route("GET", "/metrics", "metrics", metrics.get_metrics),
    Route("GET", "/openapi.json", "openapi", get_openapi_document),
    Route("GET", "/docs", "docs", get_docs_page),
    *dashboard.ROUTES,
]


def match_route(path: str) -> tuple[Route | None, dict[str, str]]:
    """The route with this path, if any, and the path's parameters."""
    for route in ROUTES:
        if path_match := route.pattern.fullmatch(path.rstrip("/") or "/"):
            return route, path_match.groupdict()
    return None, {}
