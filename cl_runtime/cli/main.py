"""The `cl-runtime` command. Each subcommand imports what it needs, so that `--help` is quick."""

import signal
import sys
from typing import Annotated

import typer

from cl_runtime.cli import backtest, control, cost, export, fleet, reports, run, shard, start, tune
from cl_runtime.cli.output import configure_logging, escape_text
from cl_runtime.errors import ClError

app = typer.Typer(
    help="Keep a PyTorch model fresh: learn from a stream, and promote only what proves better.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for command in (
    run.demo,
    start.init,
    start.check,
    run.run,
    backtest.backtest,
    tune.tune,
    reports.status,
    reports.lineage,
    control.promote,
    control.rollback,
    control.unpin,
    control.accept,
    control.skip,
    fleet.fleet,
    fleet.freeze,
    fleet.thaw,
    fleet.gc,
    shard.shard,
    export.export,
    start.schema,
):
    app.command()(command)
app.add_typer(cost.app, name="cost")


def _print_version(is_requested: bool) -> None:
    if is_requested:
        from importlib.metadata import version

        print(version("cl-runtime"))
        raise typer.Exit


@app.callback()
def _declare_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    configure_logging()
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        app(prog_name="cl-runtime")
    except ClError as error:
        print(f"error: {escape_text(str(error))}", file=sys.stderr)
        sys.exit(error.exit_code)
