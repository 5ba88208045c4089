"""WebDataset shards: tar files in which consecutive members with the same stem form a record."""

import io
import tarfile
from collections.abc import Collection
from contextlib import suppress
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.formats.base import IncompleteFileError
from cl_runtime.data.formats.framing import RecordBoundaries
from cl_runtime.data.formats.jsonl import JsonDecoder, parse_record
from cl_runtime.data.parsing.columns import RowErrors

_KEY_FIELD = "__key__"
_TEXT_EXTENSIONS = ("cls", "txt", "text", "id", "index")


class WebDatasetFormat:
    """The `RecordFormat` of WebDataset tar files."""

    preamble_bytes = 0

    def __init__(self, head: bytes, url: str, config: ModelConfig) -> None:
        self._url, self._decoder = url, JsonDecoder(config)

    def find_boundaries(self, data: bytes, final: bool) -> RecordBoundaries:
        groups, end = _group_members(data)
        if final and (len(data) < end + tarfile.BLOCKSIZE or data[end:].strip(b"\0")):
            raise IncompleteFileError(f"{self._url} has no valid tar end-of-archive marker")
        groups = groups if final else groups[:-1]
        starts = np.array([group[0].offset for group in groups], np.int64)
        ends = np.array([_get_end_offset(group[-1]) for group in groups], np.int64)
        return RecordBoundaries(
            starts, ends, len(data) if final else int(ends[-1]) if groups else 0
        )

    def parse(self, data: bytes) -> pa.Table:
        return self._decoder.clean_objects(*_parse_samples(data))

    def list_columns(self, data: bytes) -> Collection[str]:
        return {name: None for sample in _parse_samples(data)[0] for name in sample}

    def is_complete(self, record: bytes) -> bool | None:
        return True


def _parse_samples(data: bytes) -> tuple[list[dict[str, Any]], RowErrors]:
    """Each extension is a field, as is each field of a JSON member. Images stay bytes."""
    records, errors = [], {}
    for row, group in enumerate(_group_members(data)[0]):
        record: dict[str, Any] = {_KEY_FIELD: _split_name(group[0])[0]}
        for member in group:
            extension = _split_name(member)[1]
            value: Any = data[member.offset_data : member.offset_data + member.size]
            try:
                if extension.rpartition(".")[2] == "json":
                    value = parse_record(value)
                elif extension.rpartition(".")[2] in _TEXT_EXTENSIONS:
                    value = value.decode()
            except ValueError as error:
                errors[row] = f"{member.name!r}: {error}"
            record = value | record if isinstance(value, dict) else record | {extension: value}
        records.append(record)
    return records, errors


def _group_members(data: bytes) -> tuple[list[list[tarfile.TarInfo]], int]:
    """The members grouped by record, and the last one's end offset. `data` may be truncated."""
    files, end = [], 0
    with suppress(tarfile.ReadError), tarfile.open(fileobj=io.BytesIO(data), mode="r:") as archive:
        for member in archive:
            end = _get_end_offset(member)
            if member.isfile() and not member.name.rpartition("/")[2].startswith("."):
                files.append(member)
    return [list(group) for _, group in groupby(files, lambda member: _split_name(member)[0])], end


def _split_name(member: tarfile.TarInfo) -> tuple[str, str]:
    directory, slash, name = member.name.rpartition("/")
    stem, _, extension = name.partition(".")
    return directory + slash + stem, extension.lower()


def _get_end_offset(member: tarfile.TarInfo) -> int:
    return member.offset_data + member.size + -member.size % tarfile.BLOCKSIZE
