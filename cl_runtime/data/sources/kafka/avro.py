"""Records in a schema registry's wire format: a zero byte, the schema id, then Avro or JSON."""

import base64
import io
import json
import os
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from http.client import HTTPException
from time import sleep
from typing import Any
from urllib.parse import quote

from cachetools import LRUCache

from cl_runtime.data.formats.jsonl import parse_record, parse_records
from cl_runtime.data.parsing.columns import RowErrors
from cl_runtime.errors import ConfigError, DataError, UnavailableError
from cl_runtime.extras import make_missing_extra_error

_HEADER_BYTES = 5
REPLICATION_DELAY = 1.0
"""Seconds that a registry node is given to learn a schema that another node has registered."""


class SchemaRegistry:
    """Decodes records. A schema is cached once found; a missing one is requested for each batch."""

    def __init__(self, url: str) -> None:
        try:
            import fastavro
        except ImportError:
            raise make_missing_extra_error("data.schema_registry", "avro") from None
        self._fastavro, self._url = fastavro, url.rstrip("/")
        self._decoders: dict[int, Callable[[bytes], Any]] = {}
        self._awaited_ids: LRUCache[int, None] = LRUCache(4096)
        """Missing schemas for which `REPLICATION_DELAY` has already been waited."""

    def decode_records(self, records: Sequence[bytes]) -> tuple[list[Any], RowErrors]:
        """The decoded records, and the errors of invalid ones by index."""
        schema_ids = {i for i in map(_get_schema_id, records) if i is not None}
        if new_ids := self._load_decoders(schema_ids) - self._awaited_ids.keys():
            sleep(REPLICATION_DELAY)
            self._awaited_ids.update(dict.fromkeys(self._load_decoders(new_ids)))
        return parse_records(records, self._decode_record)

    def _decode_record(self, record: bytes) -> Any:
        if (schema_id := _get_schema_id(record)) is None:
            return parse_record(record)
        if schema_id not in self._decoders:
            raise ValueError(f"names schema {schema_id}, which the registry does not have")
        return self._decoders[schema_id](record[_HEADER_BYTES:])

    def _load_decoders(self, schema_ids: set[int]) -> set[int]:
        """Returns the ids that the registry does not have."""
        for schema_id in schema_ids - self._decoders.keys():
            if entry := self._request_json(f"schemas/ids/{schema_id}"):
                self._decoders[schema_id] = self._build_decoder(schema_id, entry)
        return schema_ids - self._decoders.keys()

    def _build_decoder(self, schema_id: int, entry: dict[str, Any]) -> Callable[[bytes], Any]:
        schema_type, name = entry.get("schemaType", "AVRO"), f"{self._url}: schema {schema_id}"
        if schema_type == "JSON":
            return parse_record
        if schema_type != "AVRO":
            raise DataError(f"{name} is {schema_type}; only Avro and JSON are read")
        try:
            schema = self._parse_schema(entry, {})
        except (self._fastavro.schema.SchemaParseException, ValueError, KeyError) as error:
            raise DataError(f"{name} is not a valid Avro schema: {error!r}") from None

        def decode_payload(payload: bytes) -> Any:
            stream = io.BytesIO(payload)
            try:
                value = self._fastavro.schemaless_reader(stream, schema, None)
            except (EOFError, LookupError, ValueError, ArithmeticError, MemoryError):
                value = None
            if value is None or stream.tell() != len(payload):
                raise ValueError(f"does not match schema {schema_id}")
            return value

        return decode_payload

    def _parse_schema(self, entry: dict[str, Any], named_schemas: dict[str, Any]) -> Any:
        for reference in entry.get("references") or ():
            if reference["name"] not in named_schemas:
                subject, version = quote(reference["subject"], safe=""), reference["version"]
                # `deleted`: a soft-deleted version still defines the types of old records.
                path = f"subjects/{subject}/versions/{version}?deleted=true"
                if not (referenced_entry := self._request_json(path)):
                    raise DataError(f"{self._url} lacks the schema {reference['name']}")
                self._parse_schema(referenced_entry, named_schemas)
        schema = json.loads(entry["schema"], object_hook=_remove_default)
        return self._fastavro.parse_schema(schema, named_schemas)

    def _request_json(self, path: str) -> Any:
        """None if the registry reports that it has no such resource."""
        request = urllib.request.Request(f"{self._url}/{path}")
        if username := os.environ.get("CL_REGISTRY_USERNAME"):
            credentials = f"{username}:{os.environ.get('CL_REGISTRY_PASSWORD', '')}".encode()
            request.add_unredirected_header(
                "Authorization", f"Basic {base64.b64encode(credentials).decode()}"
            )
        try:
            with urllib.request.urlopen(request, timeout=10) as response:
                return json.load(response)
        except urllib.error.HTTPError as error:
            if error.code == 404 and b"4040" in error.read():  # Its error codes 40401 to 40403.
                return None
            if error.code in (401, 403, 404):
                hint = "check data.schema_registry, CL_REGISTRY_USERNAME and CL_REGISTRY_PASSWORD"
                raise ConfigError(f"{self._url}: {error}; {hint}") from None
            raise UnavailableError(f"{self._url}: {error}") from None
        except (OSError, HTTPException, ValueError) as error:
            raise UnavailableError(f"{self._url}: {error}") from None


def _get_schema_id(record: bytes) -> int | None:
    """None if the record is not in the wire format."""
    if len(record) < _HEADER_BYTES or record[0]:
        return None
    return int.from_bytes(record[1:_HEADER_BYTES], "big")


def _remove_default(schema_node: dict[str, Any]) -> dict[str, Any]:
    """Registries accept invalid defaults, and decoding with the writer's schema never uses one."""
    schema_node.pop("default", None)
    return schema_node
