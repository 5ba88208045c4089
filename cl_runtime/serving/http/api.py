"""Handlers of the `/v1` routes. Their docstrings are the OpenAPI summaries."""

from importlib.metadata import version as package_version
from typing import Any

from cl_runtime.serving.http.messages import (
    HttpError,
    HttpRequest,
    HttpResponse,
    build_json_response,
    get_object_list,
    parse_json_object,
)
from cl_runtime.serving.models.segment_router import SegmentRouter
from cl_runtime.serving.models.served_model import ServedModel

ModelsByName = dict[str, ServedModel]
PACKAGE_VERSION = package_version("cl-runtime")


async def predict(model: ServedModel, request: HttpRequest) -> HttpResponse:
    """Predict from raw rows."""
    content = parse_json_object(request.body)
    rows, version = get_object_list(content, "rows"), content.get("version")
    if version is not None and type(version) is not int:
        raise HttpError(400, f"version: expected an integer, got {type(version).__name__}")
    if isinstance(model, SegmentRouter):
        result, names = await model.route_rows(rows, version)
        keys = "id", "prediction", "version", "model"
        items = [dict(zip(keys, row, strict=True)) for row in zip(*result, names, strict=True)]
        return build_json_response({"predictions": items})
    predicted_rows = zip(*await model.predict(rows, version), strict=True)
    return build_json_response(
        {"predictions": [{"id": i, "prediction": p, "version": v} for i, p, v in predicted_rows]}
    )


async def add_feedback(model: ServedModel, request: HttpRequest) -> HttpResponse:
    """Give the labels of served rows. The reply comes once they are durable."""
    labels = get_object_list(parse_json_object(request.body), "labels")
    return build_json_response({"accepted": await model.add_labels(labels)})


async def describe_model(model: ServedModel, request: HttpRequest) -> HttpResponse:
    """The versions of a model that the answering replica has loaded."""
    return build_json_response(_build_model_description(model))


async def list_models(models: ModelsByName, request: HttpRequest) -> HttpResponse:
    """Every model, with its loaded versions."""
    return build_json_response(
        {"models": [_build_model_description(model) for model in models.values()]}
    )


def _build_model_description(model: ServedModel) -> dict[str, Any]:
    loaded = model.poller.loaded_versions
    return {
        "name": model.config.name,
        "task": model.config.label.task,
        "ready": model.poller.ready,
        "champion": loaded.champion and loaded.champion.number,
        "previous": loaded.previous and loaded.previous.number,
        "challengers": [
            {"version": c.version, "stage": c.stage, "traffic": c.traffic}
            for c in loaded.challengers
        ],
    }
