"""The interface of every source."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Protocol

from cl_runtime.data.spans import Cursor, Span
from cl_runtime.errors import DataError

if TYPE_CHECKING:
    import pyarrow as pa


class Source(Protocol):
    """A partitioned log. Raises `UnavailableError` if a retry may succeed, else `DataError`."""

    poll_interval: float
    """The recommended seconds between calls of `waiting`."""

    def waiting(self, cursor: Cursor) -> list[Span]:
        """The records beyond `cursor`, as one span per partition. Must be cheap without any."""

    def take(self, waiting: Sequence[Span], limit: int) -> list[Span]:
        """The part of `waiting` to train next, of at most `limit` offsets."""

    def read(self, spans: Sequence[Span]) -> "pa.Table":
        """The spans' records as cleaned rows (see `data.rows`), the same on every call."""

    def close(self) -> None: ...

    def committed(self, cursor: Cursor) -> None:
        """Called once `cursor` is durable. Never raises, and never blocks on a server."""


def has_incomplete_files(source: Source) -> bool:
    """Whether the last `waiting` omitted rows of a file that may still be being written."""
    return bool(getattr(source, "incomplete_files", None))


def get_start_positions(source: Source, cursor: Cursor) -> Cursor:
    """Where the last `waiting` started each partition that `cursor` lacks.

    A source whose records expire reports these. Storing them in the cursor before any record is
    trained makes a later expiry a `DataGapError`.
    """
    positions: Cursor = getattr(source, "start_positions", {})
    return {name: position for name, position in positions.items() if name not in cursor}


class DataGapError(DataError):
    """Records were deleted or modified. Advancing the cursor past `spans` accepts the loss."""

    def __init__(self, message: str, spans: Sequence[Span]) -> None:
        super().__init__(message, tuple(spans))
        self.spans = tuple(spans)

    def __str__(self) -> str:
        return f"{self.args[0]}. To accept this and continue, run `cl-runtime skip CONFIG`"


class LogTruncationError(DataGapError):
    """The ends of partitions were replaced. Each span is empty, at or before the first change."""

    def rewind_spans(self, cursor: Cursor) -> list[Span]:
        """The spans, none beyond `cursor`: intact records between the two are still untrained."""
        rewound = []
        for span in self.spans:
            position = cursor.get(span.partition)
            offset = min(span.stop, position.offset) if position else span.stop
            rewound.append(span.model_copy(update={"start": offset, "stop": offset}))
        return rewound
