"""Select a file's reader by its extension."""

import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.formats.base import FileReader, IncompleteFileError
from cl_runtime.data.formats.block_reader import BlockReader
from cl_runtime.data.formats.csv import CsvFormat
from cl_runtime.data.formats.framing import RecordFormat
from cl_runtime.data.formats.jsonl import JsonLinesFormat
from cl_runtime.data.formats.parquet import ParquetReader
from cl_runtime.data.formats.webdataset import WebDatasetFormat
from cl_runtime.data.sources.files.disk_cache import DiskCache
from cl_runtime.data.sources.files.filesystem import FileInfo, Filesystem
from cl_runtime.errors import DataError, UnavailableError

SUPPORTED_FORMATS = (
    "Parquet, CSV, TSV, JSON Lines or WebDataset (.parquet, .csv, .tsv, .jsonl, .tar)"
)
_PARQUET_EXTENSIONS = ("parquet", "parq", "pq")
_RECORD_FORMATS: dict[str, Callable[[bytes, str, ModelConfig], RecordFormat]] = {
    **dict.fromkeys(("csv", "tsv", "tab", "psv", "txt"), CsvFormat),
    **dict.fromkeys(("jsonl", "ndjson", "json"), JsonLinesFormat),
    "tar": WebDatasetFormat,
}
_COMPRESSIONS = {"gz": "gzip", "gzip": "gzip", "zst": "zstd", "zstd": "zstd"}
_COMPRESSIONS |= {name: name for name in ("bz2", "lz4", "xz", "zip")}


def detect_format(name: str) -> tuple[str, str | None] | None:
    """The format extension and the compression of a file name, or None if it is unsupported.

    >>> detect_format("a.CSV.gz"), detect_format("notes.md")
    (('csv', 'gzip'), None)
    """
    suffixes = name.lower().replace(".tgz", ".tar.gz").split(".")[1:]
    compression = (
        _COMPRESSIONS[suffixes.pop()] if suffixes and suffixes[-1] in _COMPRESSIONS else None
    )
    is_supported = suffixes and (suffixes[-1] in (*_RECORD_FORMATS, *_PARQUET_EXTENSIONS))
    return (suffixes[-1], compression) if is_supported else None


def is_data_file(name: str) -> bool:
    """Whether a file that is found in a directory should be read."""
    return bool(detect_format(name)) and not re.search(r"(?i)(^|/)(readme|licen[cs]e)\.", name)


def open_reader(
    filesystem: Filesystem,
    file: FileInfo,
    config: ModelConfig,
    cache: DiskCache,
    previous: FileReader | None,
    cache_blocks: bool,
) -> FileReader:
    """`previous` is of the file's last version. Set `cache_blocks` if rows will be read."""
    if not (file_format := detect_format(file.name)):
        raise DataError(f"{file.url} is not {SUPPORTED_FORMATS}")
    extension, compression = file_format
    with translate_errors(file):
        if extension in _PARQUET_EXTENSIONS:
            return ParquetReader(filesystem, file, config)
        reader = BlockReader(
            filesystem, file, config, _RECORD_FORMATS[extension], compression, cache
        )
        return reader.scan(previous, cache_blocks)


@contextmanager
def translate_errors(file: FileInfo) -> Iterator[None]:
    """Translate the errors of reading `file` to `DataError` or `UnavailableError`."""
    try:
        yield
    except FileNotFoundError:
        raise
    except PermissionError:
        raise DataError(f"{file.url}: permission denied") from None
    except UnicodeError as error:
        raise IncompleteFileError(f"{file.url} does not match data.encoding: {error}") from None
    except (
        OSError,
        EOFError,
        pa.ArrowException,
        lzma.LZMAError,
        zipfile.BadZipFile,
        zlib.error,
    ) as error:
        if getattr(error, "errno", None):  # An I/O error, not invalid content.
            raise UnavailableError(f"{file.url}: {error}") from None
        raise IncompleteFileError(f"{file.url} is truncated or corrupt: {error}") from None
