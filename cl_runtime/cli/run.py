"""`run` and `demo`."""

from pathlib import Path
from typing import Annotated

import typer

from cl_runtime.cli.output import JsonOption, print_json


def run(
    configs: Annotated[
        list[Path],
        typer.Argument(metavar="CONFIG...", help="One file a model, or directories of them."),
    ],
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="8000; none with --until-idle.")
    ] = None,
    host: Annotated[str, typer.Option(help="Beyond loopback, tokens are needed.")] = "127.0.0.1",
    until_idle: Annotated[
        bool, typer.Option("--until-idle", help="Train all that has arrived, then exit.")
    ] = False,
) -> None:
    """Learn, serve and promote, on a local Ray or the cluster this was submitted to.

    Example: cl-runtime run flights.yaml --port 8000
    """
    from cl_runtime.controller.run import run

    try:
        run(*configs, host=host, port=port, until_idle=until_idle)
    except KeyboardInterrupt:
        if until_idle:
            raise


def demo(
    port: Annotated[
        int | None, typer.Option(min=1, max=65535, help="8000, or any free one.")
    ] = None,
    keep: Annotated[
        Path | None, typer.Option(help="A new directory to keep the config and store in.")
    ] = None,
    json: JsonOption = False,
) -> None:
    """Fit on five months of New York flights, then serve the next six weeks' while learning."""
    from cl_runtime.demo.replay import run_demo

    result = run_demo(port=port, output_directory=keep)
    if json:
        return print_json(result)
    print(
        f"{result.rows:,} flights served, {result.versions:,} versions trained, "
        f"{result.promotions} promoted, in {result.seconds:.0f} s\n"
    )
    print(f"{'':8}{'AUC':>7}{'log loss':>10}")
    for name, quality in (("served", result.served), ("frozen", result.frozen)):
        print(f"{name:8}{quality['auc']:7.3f}{quality['log_loss']:10.3f}")
