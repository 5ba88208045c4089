"""The names under which values are stored. To list new ones: python -m tests.support.stored_names

tests/fixtures/stored-names.txt only grows. A name that is no longer written, and that the code
still reads or no longer needs, gets the prefix `retired `.
"""

import io
import json
import re
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin

import numpy as np
import pyarrow.parquet as pq
import safetensors.numpy
from pydantic import AliasChoices, BaseModel

import cl_runtime as cl
from cl_runtime.controller.webhook import WebhookNotifier, _DeliveryCursor
from cl_runtime.data.request_counts import RequestCounts
from cl_runtime.features.monitoring.label_anomaly_detector import DetectorState
from cl_runtime.storage_format import upgrade_array_name
from cl_runtime.store.blobs import arrow_codec
from cl_runtime.store.checkpoints import chunks
from cl_runtime.store.checkpoints.portable import ModelCard
from cl_runtime.store.checkpoints.snapshot import Snapshot
from cl_runtime.store.fleet_state import Freeze, write_last_call
from cl_runtime.store.heartbeat import Heartbeat
from cl_runtime.store.ingestion.ingestion_state import IngestionState
from cl_runtime.store.ingestion.row_log import BLOCK_ROWS
from cl_runtime.store.ingestion.sources import open_row_log
from cl_runtime.store.ledger.ledger import StoredEntry, StoredSnapshot
from cl_runtime.store.replica_reports import ReplicaReport
from cl_runtime.store.segment_index import SegmentIndex
from tests.support import fixture
from tests.support.intake import IngestionHarness
from tests.support.released import FIXTURES

NAMES_FILE = FIXTURES / "stored-names.txt"
RECORD_TYPES = {
    "entry": StoredEntry,
    "snapshot": StoredSnapshot,
    "intake": IngestionState,
    "census": SegmentIndex,
    "freeze": Freeze,
    "manifest": chunks.CheckpointManifest,
    "version.json": ModelCard,
    "pulse": Heartbeat,
    "replica": ReplicaReport,
    "requests": RequestCounts,
    "webhook": _DeliveryCursor,
    "screen": DetectorState,
}


def read_listed_names():
    """The listed names, and the retired ones."""
    lines = NAMES_FILE.read_text().splitlines()
    retired = {line.removeprefix("retired ") for line in lines if line.startswith("retired ")}
    return {line for line in lines if not line.startswith("retired ")}, retired


def list_keys(readable):
    """The path of each written key and literal value, a type's first only; or all that are read."""
    visited = set()

    def walk(annotation, path, ancestors):
        if get_origin(annotation) is Literal:
            yield from (f"key {path}={value}" for value in get_args(annotation))
        elif not (isinstance(annotation, type) and issubclass(annotation, BaseModel)):
            for argument in get_args(annotation):
                yield from walk(argument, path, ancestors)
        elif annotation not in (ancestors if readable else visited):
            visited.add(annotation)
            tag = annotation.model_fields.get("kind")
            if tag and get_args(tag.annotation) == (tag.default,):
                path = f"{path}[{tag.default}]"
            for name, field in annotation.model_fields.items():
                keys = [field.serialization_alias or name]
                if readable and isinstance(field.validation_alias, AliasChoices):
                    keys = field.validation_alias.choices
                for key in keys:
                    yield f"key {path}.{key}"
                    yield from walk(field.annotation, f"{path}.{key}", {*ancestors, annotation})

    return {key for name, root in RECORD_TYPES.items() for key in walk(root, name, set())}


def list_file_names(directory):
    """The patterns of a project's stored paths, and the names of the arrays and columns in them."""
    names = set()
    for path in directory.glob("cl-store/*/**/*"):
        model, _, key = path.relative_to(directory / "cl-store").as_posix().partition("/")
        if path.is_file() and not key.startswith("."):
            pattern = re.sub(r"(?<=^replicas/).+|\b[0-9a-f]{12,}\b|\d+", "#", key)
            names |= {f"model {model}", f"path {pattern}", *_list_contents(key, path.read_bytes())}
    for path in directory.glob("archive/**/*.parquet"):
        names |= {f"archive column {name}" for name in pq.read_schema(path).names}
    return names


def upgrade_name(name):
    """What a listed name is called after the format's array renames."""
    kind, _, array_name = name.partition(" ")
    return f"{kind} {upgrade_array_name(array_name)}" if kind in ("tensor", "live") else name


def write_stores(directory):
    """Write every scenario, and the files that none of them has. Returns the names in them."""
    configs = {name: fixture.write_store(name, directory / name) for name in fixture.SCENARIOS}
    config = configs["quarantine"]
    WebhookNotifier(config, "http://127.0.0.1/")  # It sends nothing until `step`.
    cl.accept(config)
    names = list_file_names(directory / "quarantine")
    with IngestionHarness(config) as rig:
        rig.ingestor.step(rig.now)
        write_last_call(rig.store, rig.now)
        open_row_log(rig.store, config, "stream").expire_blocks(BLOCK_ROWS, dry_run=False)
        for row_count in (2000, 2001):  # The second save is a patch.
            rig.store.checkpoints.save(Snapshot({"table": np.zeros((row_count, 4))}, {}))
    return names.union(*(list_file_names(directory / name) for name in configs))


def _list_contents(key, data):
    if key.startswith("checkpoints/"):
        for name, array in safetensors.numpy.load(data).items():
            encoding, _, tensor = name.partition(":")
            yield from (f"tensor-encoding {encoding}", f"tensor {tensor}")
            if tensor.startswith("watch/screen/"):
                yield from (f"screen {n}" for n in safetensors.numpy.load(array.tobytes()))
        if b'"__metadata__"' in data:
            meta = chunks.parse_manifest("", data).meta
            yield from (f"meta {name}" for name in meta)
            yield from (f"meta tuned.{name}" for name in meta.get("tuned", ()))
    elif key.startswith("intake/live/"):
        arrays = np.load(io.BytesIO(arrow_codec.verify_checksum(data, key)))
        yield from (f"live {name}" for name in arrays)
        yield from (f"live-feature {name}" for name in arrays.get("names", ()))
    elif key.startswith("intake/screen/"):
        yield from (
            f"screen {name}"
            for name in safetensors.numpy.load(arrow_codec.verify_checksum(data, key))
        )
    elif key.startswith(("inbox/", "intake/join/", "intake/pages/", "intake/segments/")):
        for name, table in arrow_codec.decode_tables(data, key).items():
            yield from (f"column {name}.{column}" for column in table.column_names)
    elif key.startswith("dead-letters/"):
        yield from (f"dead-letter {name}" for name in json.loads(data.splitlines()[0]))
    elif key.startswith("ledger/entries/"):
        entry = json.loads(data.partition(b"\n")[2])
        yield from (f"metric {name}" for name in entry.get("record", entry).get("metrics", ()))
        if b'"partition":"intake"' in data:
            yield "partition intake"


if __name__ == "__main__":
    listed, retired = read_listed_names()
    with tempfile.TemporaryDirectory() as temporary:
        listed |= list_keys(readable=False) | write_stores(Path(temporary))
    lines = [*sorted(listed - retired), *(f"retired {name}" for name in sorted(retired))]
    NAMES_FILE.write_text("".join(f"{line}\n" for line in lines))
