"""The `export` command."""

from pathlib import Path
from typing import Annotated

import typer

from cl_runtime.cli.output import ConfigArgument, JsonOption, print_fields, print_json


def export(
    config: ConfigArgument,
    out: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty directory.")],
    version: Annotated[int | None, typer.Argument(help="By default, the champion.")] = None,
    json: JsonOption = False,
) -> None:
    """Write a version with its preprocessing, for use without Ray.

    Example: cl-runtime export flights.yaml 12 --out flights-12
    """
    from cl_runtime.commands.export import export

    result = export(config, out, version)
    if json:
        return print_json(result)
    verification = f"{result.checked_rows} rows, largest difference {result.largest_difference:.1g}"
    print_fields(
        [
            ("version", result.version),
            ("directory", result.folder),
            ("checked", verification),
            ("live features", "frozen as they are now" if result.live_features else None),
            (
                "use",
                "from cl_runtime.serving.exported import Exported; Exported(DIR).predict(rows)",
            ),
        ]
    )
