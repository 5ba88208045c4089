"""Spans and cursors: exact references to a source's records."""

from collections.abc import Iterable
from typing import Literal

from pydantic import ConfigDict

from cl_runtime.storage_format import Record

SourceName = Literal["history", "stream"]


class Span(Record):
    """The offsets [`start`, `stop`) of one partition: Kafka offsets, or row indexes of a file."""

    model_config = ConfigDict(frozen=True)

    partition: str
    start: int
    stop: int
    token: str = ""
    """An opaque value with which the source verifies that the records are unchanged."""

    @property
    def size(self) -> int:
        """An upper bound on its records: Kafka offsets can be empty."""
        return self.stop - self.start


class Position(Record):
    """The next offset to read in one partition, and the token of the last span read."""

    model_config = ConfigDict(frozen=True)

    offset: int
    token: str = ""


Cursor = dict[str, Position]
"""The read position of each partition."""


def advance_cursor(cursor: Cursor, spans: Iterable[Span]) -> None:
    """Move `cursor` past `spans`, in place."""
    for span in spans:
        cursor[span.partition] = Position(offset=span.stop, token=span.token)


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """Merge consecutive spans into one span per partition."""
    merged: dict[str, Span] = {}
    for span in spans:
        start = merged.get(span.partition, span).start
        merged[span.partition] = span.model_copy(update={"start": start})
    return list(merged.values())


def subtract_spans(spans: Iterable[Span], taken: Iterable[Span]) -> list[Span]:
    """The remainder of `spans` after removing the prefixes `taken`."""
    stops = {span.partition: span.stop for span in taken}
    remaining = (s.model_copy(update={"start": stops.get(s.partition, s.start)}) for s in spans)
    return [span for span in remaining if span.size > 0]
