import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tritonclient import http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from cl_runtime.serving.http.tensors import Tensor, decode_tensor, encode_tensor
from tests.support.publishing import Publisher, make_config

FEATURES = {"numeric": ["x"], "categorical": ["user"], "vectors": {"v": 2}, "id_lists": ["seen"]}
COLUMNS = {
    "x": np.array([0.5, -1, 2], np.float32),
    "user": np.array([["u1"], ["u2"], ["né"]], object),
    "v": np.array([[1, 2], [3, 4], [5, 6]], np.float64),
    "seen": np.array([[1, 2, 3]] * 3, np.int32),
    "id": np.array([7, 8, 9], np.int64),
}
ROWS = [
    {"x": x, "user": user, "v": v, "seen": seen}
    for x, (user,), v, seen, _ in zip(*(c.tolist() for c in COLUMNS.values()), strict=True)
]


def build_inputs(binary):
    return [
        triton.InferInput(name, list(a.shape), np_to_triton_dtype(a.dtype)).set_data_from_numpy(
            a, binary
        )
        for name, a in COLUMNS.items()
    ]


def create_triton_client(client):
    return triton.InferenceServerClient(client.base_url.netloc.decode())


@pytest.mark.parametrize("task", ["binary", "multiclass"])
def test_triton_client_with_json_and_binary_tensors(serve, tmp_path, task):
    publisher = Publisher(make_config(tmp_path, task=task, features=FEATURES))
    publisher.promote()
    publisher.promote()
    client = serve(publisher.config)
    client.wait_until(champion=2, previous=1)
    as_json = [triton.InferRequestedOutput(name, False) for name in ("prediction", "id", "version")]
    with create_triton_client(client) as server:
        for binary, outputs, version in (
            (True, None, ""),
            (False, as_json, ""),
            (True, as_json, "1"),
        ):
            result = server.infer("toy", build_inputs(binary), version, outputs, request_id="r")
            predictions, ids = result.as_numpy("prediction"), result.as_numpy("id")
            number = int(version or 2)
            prediction_type = str if task == "multiclass" else float
            assert predictions.astype(prediction_type).tolist() == publisher.expected(number, ROWS)
            assert ids.astype(str).tolist() == ["7", "8", "9"]
            assert result.as_numpy("version").tolist() == [number] * 3
            assert result.get_response()["model_version"] == str(number)
            assert result.get_response()["id"] == "r"


@settings(derandomize=True, deadline=None)
@given(st.lists(st.text("a\0\1\N{EURO SIGN}", max_size=6) | st.just("long" * 70), max_size=8))
def test_binary_strings_match_length_prefixed_encoding(texts):
    sent = b"".join(len(text.encode()).to_bytes(4, "little") + text.encode() for text in texts)
    tensor = Tensor(name="t", shape=[len(texts)], datatype="BYTES")
    assert decode_tensor(tensor, memoryview(sent), as_lists=False).to_pylist() == texts
    assert encode_tensor(texts, "BYTES") == sent


def test_health_and_metadata(client):
    with create_triton_client(client) as server:
        assert server.is_server_live() and server.is_server_ready()
        assert server.is_model_ready("toy") and server.is_model_ready("toy", "1")
        assert not server.is_model_ready("toy", "2") and not server.is_model_ready("other")
        assert server.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = server.get_model_metadata("toy")
        assert metadata["versions"] == ["1"]
        assert {t["name"]: t["datatype"] for t in metadata["inputs"]} == {
            "x": "FP64",
            "user": "BYTES",
        }
        with pytest.raises(InferenceServerException, match="there is no model other"):
            server.infer("other", build_inputs(True))


def test_invalid_tensor_error_names_the_input(client):
    x = {"name": "x", "shape": [2], "datatype": "FP32", "data": [1, 2]}
    user = {"name": "user", "shape": [1], "datatype": "BYTES"}

    def with_binary_size(tensor, size):
        return tensor | {"data": None, "parameters": {"binary_data_size": size}}

    cases = [
        ([], b"", "inputs"),
        ([x | {"shape": [-1]}], b"", "inputs.0.shape.0"),
        ([x | {"shape": [3]}], b"", "input x: shape [3] needs 3 values"),
        ([x | {"shape": [1, 2]}], b"", "input x: expected shape [1]"),
        ([x | {"shape": [0, 10**18], "data": []}, x], b"", "input x is given twice"),
        ([x | {"shape": [2, 1], "data": [[1, 2], []]}], b"", "input x: every row"),
        ([x | {"datatype": "FP8"}], b"", "input x: the datatypes are"),
        ([x | {"data": [1, "2"]}], b"", "input x: row 1: expected FP32"),
        ([x | {"datatype": "UINT8", "data": [1, -2]}], b"", "input x: "),
        ([x | {"datatype": "BYTES", "data": ["1", "many"]}], b"", "row 1: x: "),
        ([x | {"data": None}], b"", "input x: has neither"),
        ([x | {"name": "INPUT0"}], b"", "by its name: user, x"),
        ([x, user | {"data": ["a"]}], b"", "differ in row count"),
        ([x], b"more", "more binary data"),
        ([with_binary_size(x, 8)], b"1234", "the body ends"),
        ([with_binary_size(x, 7)], b"1234567", "input x: "),
        ([with_binary_size(user, 5)], b"\x09\0\0\0a", "does not match 1 strings"),
        ([with_binary_size(user, 5)], b"\x01\0\0\0\xff", "input user: "),
        ([with_binary_size(user | {"shape": [1, 10**15]}, 4)], b"\0\0\0\0", "input user: "),
    ]
    for tensors, binary, expected_message in cases:
        header = json.dumps({"inputs": tensors}).encode()
        length = {"inference-header-content-length": str(len(header))}
        response = client.post("/v2/models/toy/infer", content=header + binary, headers=length)
        assert (response.status_code, expected_message in response.text) == (400, True), (
            response.text
        )
    too_many = {"inputs": [x | {"shape": [10**6]}]}
    assert client.post("/v2/models/toy/infer", json=too_many).status_code == 413
    unknown = {"inputs": [x], "outputs": [{"name": "score"}]}
    assert "no output score" in client.post("/v2/models/toy/infer", json=unknown).text
