"""The `backtest` command."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from cl_runtime.errors import ConfigError

if TYPE_CHECKING:
    from cl_runtime.backtesting.run import BacktestSummary


def backtest(
    config: Annotated[Path, typer.Argument(help="The model's YAML file.")],
    warmup: Annotated[float, typer.Option(help="The share of rows for the first fit.")] = 0.2,
    predictions: Annotated[
        Path | None, typer.Option(metavar="OUT.parquet", help="Write row, prediction and version.")
    ] = None,
    compare: Annotated[
        bool, typer.Option("--compare", help="Also run frozen, retrained and older models.")
    ] = False,
    report: Annotated[
        Path | None, typer.Option(metavar="OUT.html", help="Write a page with plots.")
    ] = None,
    promotion_delay: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="By default 10s, or 2 rows without times.")
    ] = None,
    retrain_every: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="For --compare. By default 1d.")
    ] = None,
    retrain_window: Annotated[
        str | None, typer.Option(metavar="LENGTH", help="For --compare. By default 90 periods.")
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Replay history in event time, and report what would have been served."""
    from cl_runtime.config.load import load_config

    model_config = load_config(config)
    has_event_time = bool(model_config.data.event_time)
    delay, retrain_interval, window = (
        _parse_length(text, has_event_time)
        for text in (promotion_delay, retrain_every, retrain_window)
    )
    if (retrain_every or retrain_window) and not compare:
        raise ConfigError("--retrain-every and --retrain-window need --compare")
    for path in filter(None, (predictions, report)):
        _check_output_path(path, [config, Path(model_config.data.history or config)])

    from pyarrow import parquet
    from rich.console import Console
    from rich.progress import Progress

    from cl_runtime.backtesting import report as backtest_report
    from cl_runtime.backtesting import run as backtest_run

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        progress_task_id = progress.add_task("", total=1)

        def update_progress(task: str, fraction: float) -> None:
            if progress.disable and task != progress.tasks[0].description:
                console.print(task)
            progress.update(progress_task_id, description=task, completed=fraction)

        result = backtest_run.backtest(
            model_config,
            warmup,
            compare,
            promotion_delay=delay,
            retrain_every=retrain_interval,
            retrain_window=window,
            report=update_progress,
        )
    if predictions:
        with predictions.open("wb") as file:
            parquet.write_table(result.predictions, file)
    if report:
        report.write_text(backtest_report.render_html(result.summary), encoding="utf-8")
    if as_json:
        typer.echo(result.summary.model_dump_json(indent=2))
    else:
        _print_summary(result.summary)


def _parse_length(text: str | None, has_event_time: bool) -> float | None:
    from cl_runtime.config.base import parse_duration

    try:
        return None if text is None else parse_duration(text) if has_event_time else int(text)
    except ValueError as error:
        message = f"{text!r} is not a number of rows, and the config has no event_time"
        raise ConfigError(str(error) if has_event_time else message) from None


def _check_output_path(path: Path, input_paths: list[Path]) -> None:
    """Raise ConfigError if `path` is not writable or is inside one of `input_paths`."""
    if path.is_dir() or not path.parent.is_dir() or not os.access(path.parent, os.W_OK):
        raise ConfigError(f"{path}: not a file path in an existing, writable directory")
    if any(path.resolve().is_relative_to(source.resolve()) for source in input_paths):
        raise ConfigError(f"{path} is, or is inside, an input of the backtest")


def _print_summary(summary: "BacktestSummary") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    from cl_runtime.backtesting.report import build_tables, format_notes

    console = Console(markup=False, highlight=False)
    console.print(*format_notes(summary), sep="\n", soft_wrap=True)
    for header, rows in build_tables(summary).values():
        table = Table(
            header[0], *(Column(title, justify="right") for title in header[1:]), box=None
        )
        for row in rows:
            table.add_row(*row)
        console.print("", table)
