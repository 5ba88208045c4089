"""Find the rows of a location's files that lie beyond a cursor."""

import logging
import math
import re
import time
from collections.abc import Callable, Collection, Iterable
from functools import partial
from typing import Any, NamedTuple

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.clean import get_cleaner
from cl_runtime.data.formats import registry
from cl_runtime.data.formats.base import FileReader, IncompleteFileError
from cl_runtime.data.parsing.column_matching import describe_missing_columns, match_columns
from cl_runtime.data.sources.files.catalog import FileCatalog, FileToken, make_gap_error
from cl_runtime.data.sources.files.filesystem import FileInfo, get_natural_sort_key
from cl_runtime.data.spans import Cursor, Position, Span
from cl_runtime.errors import DataError, UnavailableError

logger = logging.getLogger(__name__)

_TRUNCATED_FACTOR = 60
"""A truncated file is given this multiple of `data.settle` for its writer to finish."""
_START_POSITION = Position(offset=0)


class FileScanResult(NamedTuple):
    """The result of scanning one file, valid while its stamp and cursor position are unchanged."""

    stamp: str
    position: Position
    span: Span | None = None
    rescan_time: float = math.inf
    """When to scan again a file that may be partly written."""
    gap: tuple[str, Span] | None = None
    """The message and span of a gap, if the file was modified after it was read."""


class DirectoryScanner:
    """Lists a location's files, and scans those whose stamp or cursor position has changed."""

    def __init__(
        self,
        catalog: FileCatalog,
        config: ModelConfig,
        growing: bool,
        map_jobs: Callable[..., Iterable[Any]],
    ) -> None:
        self._catalog, self._config, self._growing = catalog, config, growing
        self._map_jobs = map_jobs
        self._required = [
            n for n in get_cleaner(config).required_columns if n != config.feedback.censored
        ]
        self._seen_columns: dict[str, None] = {}
        self._statuses: dict[str, FileScanResult] = {}
        self._pending: dict[str, FileScanResult] = {}
        self._files: dict[str, FileInfo] = {}
        self._cursor: Cursor = {}
        self._spans: list[Span] | None = None
        self._warning_keys: set[Any] = set()

    @property
    def incomplete_files(self) -> list[str]:
        return [name for name, status in self._pending.items() if status.rescan_time < math.inf]

    def list_pending_spans(self, cursor: Cursor) -> list[Span]:
        files, now = self._list_files(cursor), time.time()
        is_due = any(status.rescan_time <= now for status in self._pending.values())
        if self._spans is None or is_due or files is not self._files or cursor != self._cursor:
            self._spans = None
            self._update_statuses(files, cursor, now)
            self._files, self._cursor = files, dict(cursor)
            spans = [status.span for status in self._pending.values() if status.span]
            if not self._growing and not cursor:
                self._validate_history(spans)
            self._spans = sorted(spans, key=lambda span: get_natural_sort_key(span.partition))
        return list(self._spans)

    def _list_files(self, cursor: Cursor) -> dict[str, FileInfo]:
        try:
            return self._catalog.filesystem.list_files()
        except FileNotFoundError:
            if cursor:
                return {}
            raise DataError(f"{self._catalog.location} does not exist") from None
        except OSError as error:
            raise DataError(f"{error.filename}: {error.strerror}") from None

    def _update_statuses(self, files: dict[str, FileInfo], cursor: Cursor, now: float) -> None:
        statuses, stale_files = self._statuses, []
        for name, file in files.items():
            old, position = statuses.get(name), cursor.get(name, _START_POSITION)
            has_advanced = old and old.position is not position and old.position != position
            if not old or has_advanced or old.stamp != file.stamp or old.rescan_time <= now:
                stale_files.append(file)
        for file, status in zip(
            stale_files, self._map_jobs(partial(self._scan_file, cursor), stale_files), strict=True
        ):
            statuses[file.name] = self._pending[file.name] = status
            if not (status.span or status.gap or status.rescan_time < math.inf):
                del self._pending[file.name]
        for name in statuses.keys() - files.keys():
            if self._pending.pop(name, None) and name not in cursor:
                logger.warning("%s was removed from %s unread", name, self._catalog.location)
            del statuses[name]
        gaps = [status.gap for status in self._pending.values() if status.gap]
        for name in sorted(cursor.keys() - files.keys()):
            if cursor[name].offset < FileToken.parse(cursor[name].token).row_count:
                gaps.append(
                    self._catalog.describe_deletion(name, cursor[name].offset, cursor[name].token)
                )
        if gaps:
            raise make_gap_error(gaps)

    def _scan_file(self, cursor: Cursor, file: FileInfo) -> FileScanResult:
        position = cursor.get(file.name, _START_POSITION)
        status, token = FileScanResult(file.stamp, position), FileToken.parse(position.token)
        if not self._is_data_file(file):
            return status
        if token.stamp != file.stamp:
            try:
                reader = self._catalog.get_reader(file)
            except FileNotFoundError:
                return status._replace(rescan_time=0)
            except DataError as error:
                return status._replace(rescan_time=self._get_retry_time(file, error))
            if not token.matches_content(reader):
                # A file that is being overwritten by a copy is temporarily shorter.
                if token.row_count > reader.final_row_count and (
                    deadline := self._get_deadline(file)
                ):
                    return status._replace(rescan_time=deadline)
                return status._replace(
                    gap=self._catalog.describe_modification(reader, position.offset)
                )
            row_count, final_rows = (
                reader.chunk_bounds[-1],
                max(reader.final_row_count, token.row_count),
            )
            settle_factor = _TRUNCATED_FACTOR if reader.is_truncated else 1
            if row_count > final_rows and (deadline := self._get_deadline(file, settle_factor)):
                row_count, status = final_rows, status._replace(rescan_time=deadline)
            if row_count and not token.row_count:
                self._record_columns(reader)
            token = FileToken.from_reader(reader, row_count)
        if token.row_count <= position.offset or (
            position is _START_POSITION and _was_moved(file, token, cursor)
        ):
            return status
        span = Span(
            partition=file.name, start=position.offset, stop=token.row_count, token=str(token)
        )
        return status._replace(span=span)

    def _is_data_file(self, file: FileInfo) -> bool:
        if re.search(r"[\ud800-\udfff]", file.url):
            raise DataError(f"the name of {file.url!a} is not UTF-8: rename it")
        if file.url == self._catalog.location or registry.is_data_file(file.name):
            return True
        extension = file.name.rpartition(".")[2]
        self._warn_once(extension, f"Ignoring {file.url}: it is not {registry.SUPPORTED_FORMATS}")
        return False

    def _get_deadline(self, file: FileInfo, settle_factor: int = 1) -> float | None:
        """When a stream's file will have been unmodified for long enough; None if it has been."""
        deadline = file.modified_time + settle_factor * self._config.data.settle
        return deadline if self._growing and deadline > time.time() else None

    def _get_retry_time(self, file: FileInfo, error: DataError) -> float:
        """When to retry a file that may still be written to. Otherwise raise `error`."""
        if deadline := self._get_deadline(file):
            return deadline
        if isinstance(error, IncompleteFileError) and (
            deadline := self._get_deadline(file, _TRUNCATED_FACTOR)
        ):
            self._warn_once(file, f"{error}; waiting for its writer to finish")
            return deadline
        if self._growing:
            raise DataError(f"{error}. Repair or remove the file") from None
        raise error

    def _record_columns(self, reader: FileReader) -> None:
        with registry.translate_errors(reader.file):
            present = reader.list_columns(self._required)
        if not self._growing:
            self._seen_columns.update(dict.fromkeys(present))
        is_single_file = reader.file.url == self._catalog.location and not self._growing
        if (missing := self._find_missing_columns(present)) and not is_single_file:
            problem = f"{reader.file.url} {describe_missing_columns(missing, present)}"
            self._warn_once(missing, f"{problem}. Those values count as missing")

    def _validate_history(self, spans: list[Span]) -> None:
        location = self._catalog.location
        if not spans:
            raise DataError(f"{location} holds no rows of {registry.SUPPORTED_FORMATS}")
        if missing := self._find_missing_columns(self._seen_columns):
            raise DataError(f"{location} {describe_missing_columns(missing, self._seen_columns)}")
        is_directory = not re.search(r"[*?[]|\.parquet$", location)
        if is_directory and (shard := _find_missing_shard(self._files)):
            raise DataError(f"{location} lacks {shard}: its shards are incomplete")
        if self.incomplete_files:
            raise UnavailableError(f"{location} changed while it was being read")

    def _find_missing_columns(self, present: Iterable[str]) -> tuple[str, ...]:
        matches = match_columns(self._required, present)
        return tuple(name for name, indexes in matches.items() if not indexes)

    def _warn_once(self, key: Any, message: str) -> None:
        if key not in self._warning_keys and len(self._warning_keys) < 100:
            self._warning_keys.add(key)
            logger.warning("%s", message)


def _was_moved(file: FileInfo, token: FileToken, cursor: Cursor) -> bool:
    """Whether the same inode, unmodified, was read to its end under another name."""
    if file.inode is None or not token.stamp:
        return False
    token_prefix = str(token).rpartition("/")[0] + "/"
    return any(
        p.token.startswith(token_prefix) and p.offset == token.row_count for p in cursor.values()
    )


def _find_missing_shard(files: Collection[str]) -> str | None:
    """The file names from `write_shards` include the shard count."""
    matches = (re.fullmatch(r"(.*shard-)\d{5}(-of-(\d{5})\.parquet)", name) for name in files)
    for prefix, suffix, count in sorted({match.groups() for match in matches if match}):
        for number in range(int(count)):
            if (name := f"{prefix}{number:05}{suffix}") not in files:
                return name
    return None
