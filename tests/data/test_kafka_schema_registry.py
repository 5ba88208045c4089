"""Avro records, with a mock of the schema registry's REST API."""

import io
import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import fastavro
import pytest

from cl_runtime.data.sources.kafka import avro
from cl_runtime.errors import DataError, UnavailableError

FIELDS = [{"name": "id", "type": "long"}, {"name": "x", "type": ["null", "double"]}]
SCHEMA = {"type": "record", "name": "Row", "fields": FIELDS}
ROW = {"id": 2**60 + 1, "x": 1.5}


class RegistryHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.request_count += 1
        entry = self.server.entries.get(self.path.partition("?")[0])
        self.send_response(self.server.error_status or (200 if entry else 404))
        self.end_headers()
        self.wfile.write(json.dumps(entry or {"error_code": 40403}).encode())


@pytest.fixture
def registry(monkeypatch):
    monkeypatch.setattr(avro, "REPLICATION_DELAY", 0)
    with HTTPServer(("127.0.0.1", 0), RegistryHandler) as server:
        server.entries, server.request_count, server.error_status = {}, 0, None
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def register_schema(registry, schema, **fields):
    registry.entries["/schemas/ids/7"] = {"schema": json.dumps(schema), **fields}


def encode_record(row):
    payload = io.BytesIO()
    fastavro.schemaless_writer(payload, SCHEMA, row)
    return b"\0\0\0\0\7" + payload.getvalue()


def test_avro_and_json_records_are_read_from_a_topic(create_topic, registry):
    register_schema(registry, SCHEMA)
    topic = create_topic(schema_registry=registry.url)
    topic.send_values([encode_record(ROW), encode_record(ROW)[:-3], b"\0\0\0\0\6x", 5])
    table = topic.read_next_rows()
    assert table["id"].to_pylist() == [str(ROW["id"]), None, None, "5"]
    assert table["error"].is_valid().to_pylist() == [False, True, True, False]
    registry.error_status = 503
    topic.send_values([b"\0\0\0\0\5x"])
    with pytest.raises(UnavailableError, match="503"):
        topic.read_next_rows()


def test_a_missing_schema_is_requested_again_for_each_batch(registry):
    client, records = avro.SchemaRegistry(registry.url), [encode_record(ROW)] * 100
    assert "names schema 7" in client.decode_records(records)[1][99]
    assert registry.request_count == 2
    register_schema(registry, SCHEMA)
    for _ in range(2):
        assert client.decode_records(records) == ([ROW] * 100, {})
    assert registry.request_count == 3


def test_a_schema_that_is_still_replicating_rejects_no_record(registry, monkeypatch):
    client = avro.SchemaRegistry(registry.url)
    monkeypatch.setattr(avro, "sleep", lambda _: register_schema(registry, SCHEMA))
    assert client.decode_records([encode_record(ROW)]) == ([ROW], {})


@pytest.mark.parametrize("is_referenced", [False, True])
def test_invalid_defaults_are_ignored(registry, is_referenced):
    schema = SCHEMA | {"fields": [FIELDS[0] | {"default": None}, FIELDS[1] | {"default": "null"}]}
    register_schema(registry, schema)
    expected = ROW
    if is_referenced:
        registry.entries["/subjects/row/versions/1"] = {"schema": json.dumps(schema)}
        envelope = {"type": "record", "name": "Outer", "fields": [{"name": "row", "type": "Row"}]}
        reference = {"name": "Row", "subject": "row", "version": 1}
        register_schema(registry, envelope, references=[reference])
        expected = {"row": ROW}
    decoded = avro.SchemaRegistry(registry.url).decode_records([encode_record(ROW)])
    assert decoded == ([expected], {})


def test_an_unparsable_schema_stops_reading_instead_of_rejecting_records(registry):
    register_schema(registry, SCHEMA | {"fields": [{"name": "id", "type": "Undefined"}]})
    with pytest.raises(DataError, match="schema 7 is not a valid Avro schema"):
        avro.SchemaRegistry(registry.url).decode_records([encode_record(ROW)])
