"""Results go to standard output, progress and errors to standard error."""

import logging
import sys
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any

import typer

ConfigArgument = Annotated[Path, typer.Argument(metavar="CONFIG", help="The model's YAML file.")]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def print_json(value: Any) -> None:
    from pydantic_core import to_json

    print(to_json(value, indent=2, inf_nan_mode="null").decode())


def print_fields(fields: Iterable[tuple[str, object]]) -> None:
    """Names and values in two columns. Values that are None or empty are left out."""
    visible_fields = [(name, str(value)) for name, value in fields if value not in (None, "")]
    width = max(len(name) for name, _ in visible_fields) + 2
    for name, value in visible_fields:
        print(name.ljust(width) + escape_text(value).replace("\n", "\n" + " " * width))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    def format_cell(value: object) -> str:
        if isinstance(value, float):
            return f"{value:,.2f}" if value >= 1 or not value else f"{value:.2g}"
        return "-" if value is None else escape_text(str(value)).partition("\n")[0]

    cells = [list(map(format_cell, row)) for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print("  ".join(map(str.ljust, row, widths)).rstrip())


def escape_text(text: str) -> str:
    """Escape non-printable characters other than newlines, such as terminal control codes."""
    return "".join(c if c.isprintable() or c == "\n" else repr(c)[1:-1] for c in text)


def format_timestamp(seconds: float | None) -> str | None:
    if seconds is None:
        return None
    return datetime.fromtimestamp(seconds, UTC).strftime("%Y-%m-%d %H:%M:%S UTC")


class _StderrHandler(logging.Handler):
    """Prints escaped log records to the current `sys.stderr`."""

    def emit(self, record: logging.LogRecord) -> None:
        print(escape_text(self.format(record)), file=sys.stderr, flush=True)


def configure_logging() -> None:
    handler = _StderrHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    logger = logging.getLogger("cl_runtime")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.INFO)
