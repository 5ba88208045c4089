"""Handlers of the `/v2` routes: the Open Inference Protocol, with binary tensors."""

from typing import Any

import orjson
import pyarrow as pa
from pydantic import BaseModel, Field, ValidationError

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.parsing import column_matching
from cl_runtime.serving.http.api import PACKAGE_VERSION, ModelsByName
from cl_runtime.serving.http.messages import (
    HttpError,
    HttpRequest,
    HttpResponse,
    build_json_response,
    parse_json_object,
)
from cl_runtime.serving.http.tensors import Parameters, Tensor, decode_tensor, encode_tensor
from cl_runtime.serving.models.request_batcher import PredictionResult
from cl_runtime.serving.models.served_model import ServedModel
from cl_runtime.tasks import get_task

_JSON_LENGTH_HEADER = b"inference-header-content-length"


class Output(BaseModel):
    """An output tensor that the client requests."""

    name: str
    parameters: Parameters = Parameters()


class InferenceRequest(BaseModel):
    """The JSON part of an inference request."""

    id: str | None = None
    parameters: Parameters = Parameters()
    inputs: list[Tensor] = Field(min_length=1, max_length=10_000)
    outputs: list[Output] = Field([], max_length=3)


async def get_liveness(models: ModelsByName, request: HttpRequest) -> HttpResponse:
    """Liveness."""
    return build_json_response({"live": True})


async def get_readiness(models: ModelsByName, request: HttpRequest) -> HttpResponse:
    """Readiness: 200 once any model can answer, so that a new model cannot stop the others."""
    is_ready = any(model.poller.ready for model in models.values())
    return build_json_response({"ready": is_ready}, 200 if is_ready else 503)


async def get_server_metadata(models: ModelsByName, request: HttpRequest) -> HttpResponse:
    """The server's name, release and protocol extensions."""
    return build_json_response(
        {"name": "cl-runtime", "version": PACKAGE_VERSION, "extensions": ["binary_tensor_data"]}
    )


async def get_model_readiness(model: ServedModel, request: HttpRequest) -> HttpResponse:
    """Whether a model can answer."""
    _check_version(model, request)
    is_ready = model.poller.ready
    return build_json_response(
        {"name": model.config.name, "ready": is_ready}, 200 if is_ready else 503
    )


async def get_model_metadata(model: ServedModel, request: HttpRequest) -> HttpResponse:
    """A model's loaded versions, inputs and outputs."""
    _check_version(model, request)
    features = model.config.features
    inputs = {name: ("BYTES", [-1]) for name in sorted(features.columns)}
    numeric_columns = (*features.numeric, *(features.live.sums if features.live else ()))
    inputs |= {name: ("FP64", [-1]) for name in numeric_columns}
    inputs |= {name: ("FP32", [-1, width]) for name, width in features.vectors.items()}
    inputs |= {name: ("BYTES", [-1, -1]) for name in features.id_lists}
    outputs = {name: (datatype, [-1]) for name, datatype in _get_outputs(model.config).items()}
    content: dict[str, Any] = {"name": model.config.name, "platform": "cl-runtime"}
    content["versions"] = list(map(str, model.poller.loaded_versions.by_number))
    for key, tensors in ("inputs", inputs), ("outputs", outputs):
        content[key] = [{"name": n, "datatype": t, "shape": s} for n, (t, s) in tensors.items()]
    return build_json_response(content)


async def infer(model: ServedModel, request: HttpRequest) -> HttpResponse:
    """Predict from one tensor for each column."""
    inference, rows = parse_inference_request(request, model.config)
    return build_inference_response(
        inference, await model.predict(rows, request.version), model.config
    )


def parse_inference_request(
    request: HttpRequest, config: ModelConfig
) -> tuple[InferenceRequest, pa.Table]:
    length = request.headers.get(_JSON_LENGTH_HEADER, b"%d" % len(request.body))
    if not length.isdigit() or len(length) > 9 or int(length) > len(request.body):
        raise HttpError(400, "Inference-Header-Content-Length is not an offset in the body")
    try:
        inference = InferenceRequest.model_validate(parse_json_object(request.body[: int(length)]))
    except ValidationError as error:
        first = error.errors()[0]
        raise HttpError(400, f"{'.'.join(map(str, first['loc']))}: {first['msg']}") from None
    if unknown := {output.name for output in inference.outputs} - _get_outputs(config).keys():
        raise HttpError(400, f"no output {min(unknown)}: there are prediction, id and version")
    binary_data = memoryview(request.body)[int(length) :]
    return inference, _build_table(inference.inputs, binary_data, config)


def _check_version(model: ServedModel, request: HttpRequest) -> None:
    if (
        request.version is not None
        and request.version not in model.poller.loaded_versions.by_number
    ):
        raise HttpError(404, f"version {request.version} of {model.config.name} is not loaded")


def _get_outputs(config: ModelConfig) -> dict[str, str]:
    prediction = "BYTES" if pa.types.is_string(get_task(config).answer_type) else "FP64"
    return {"prediction": prediction, "id": "BYTES", "version": "INT64"}


def _build_table(inputs: list[Tensor], binary_data: memoryview, config: ModelConfig) -> pa.Table:
    list_columns = set(
        map(column_matching.normalize_name, (*config.features.vectors, *config.features.id_lists))
    )
    binary_columns = set(
        map(column_matching.normalize_name, (*config.features.images, *config.features.binary))
    )
    columns = {}
    for tensor in inputs:
        if tensor.name in columns:
            raise HttpError(400, f"input {tensor.name} is given twice")
        if tensor.shape[0] != inputs[0].shape[0]:
            raise HttpError(400, f"inputs {inputs[0].name} and {tensor.name} differ in row count")
        tensor_bytes = None
        if (size := tensor.parameters.binary_data_size) is not None:
            if size > len(binary_data):
                raise HttpError(400, f"input {tensor.name}: the body ends before its data does")
            tensor_bytes, binary_data = binary_data[:size], binary_data[size:]
        name = column_matching.normalize_name(tensor.name)
        columns[tensor.name] = decode_tensor(
            tensor, tensor_bytes, as_lists=name in list_columns, as_bytes=name in binary_columns
        )
    if binary_data:
        raise HttpError(400, "the body has more binary data than its inputs declare")
    if not set(map(column_matching.normalize_name, columns)) & set(
        map(column_matching.normalize_name, config.features.columns)
    ):
        expected_names = ", ".join(sorted(config.features.columns))
        raise HttpError(400, f"send one input for each column, by its name: {expected_names}")
    return pa.table(columns)


def build_inference_response(
    inference: InferenceRequest, result: PredictionResult, config: ModelConfig
) -> HttpResponse:
    datatypes, tensors, binary_chunks = _get_outputs(config), [], []
    values = {"prediction": result.predictions, "id": result.ids, "version": result.versions}
    for output in inference.outputs or [Output(name=name) for name in datatypes]:
        name, as_binary = output.name, output.parameters.binary_data
        tensor: dict[str, Any] = {
            "name": name,
            "datatype": datatypes[name],
            "shape": [len(result.ids)],
        }
        if inference.parameters.binary_data_output if as_binary is None else as_binary:
            binary_chunks.append(encode_tensor(values[name], datatypes[name]))
            tensors.append(tensor | {"parameters": {"binary_data_size": len(binary_chunks[-1])}})
        else:
            tensors.append(tensor | {"data": values[name]})
    content: dict[str, Any] = {"model_name": config.name, "outputs": tensors}
    if len(versions := set(result.versions)) == 1:
        content["model_version"] = str(*versions)
    if inference.id is not None:
        content["id"] = inference.id
    header = orjson.dumps(content)
    if not binary_chunks:
        return HttpResponse(header)
    headers = {_JSON_LENGTH_HEADER: b"%d" % len(header)}
    return HttpResponse(
        b"".join([header, *binary_chunks]), 200, b"application/octet-stream", headers
    )
