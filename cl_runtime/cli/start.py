"""`init`, `check` and `schema`."""

import sys
from pathlib import Path
from shlex import quote
from typing import Annotated

import typer

from cl_runtime.cli.output import ConfigArgument, JsonOption, escape_text, print_fields, print_json


def init(
    data: Annotated[str, typer.Argument(help="A file, directory, glob, s3:// prefix or topic.")],
    label: Annotated[str, typer.Option(metavar="COLUMN", help="What to predict.")],
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="By default NAME.yaml. With -, only print it.", show_default=False
        ),
    ] = Path(),
    force: Annotated[bool, typer.Option("--force", help="Replace an existing file.")] = False,
    task: Annotated[
        str | None, typer.Option(help="A label.task. By default, what the labels show.")
    ] = None,
    positive: Annotated[str | None, typer.Option(help="The label that means yes.")] = None,
    time_format: Annotated[str | None, typer.Option(help="Such as %d/%m/%Y.")] = None,
    decimal: Annotated[str | None, typer.Option(help="A point or a comma.")] = None,
    encoding: Annotated[str | None, typer.Option(help="If it is not UTF-8.")] = None,
    schema_registry: Annotated[str | None, typer.Option(help="For a topic of Avro.")] = None,
    json: JsonOption = False,
) -> None:
    """Write a config from a sample of your data.

    Example: cl-runtime init orders.csv --label returned
    """
    from cl_runtime.commands.init.draft import init

    draft = init(
        data,
        label,
        None if str(out) == "-" else out,
        force=force,
        task=task,
        positive=positive,
        time_format=time_format,
        decimal=decimal,
        encoding=encoding,
        schema_registry=schema_registry,
    )
    if json:
        return print_json(draft)
    print(draft.text, end="")
    if draft.path:
        name = escape_text(quote(str(draft.path)))
        print(f"\nWrote {name}. Next: cl-runtime check {name}", file=sys.stderr)


def check(
    config: ConfigArgument,
    cluster: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Also check a Ray launcher file or a KubeRay manifest."),
    ] = None,
    json: JsonOption = False,
) -> None:
    """Try a config's sources, store, MLflow and model. Exits with 1 if it finds an error.

    Example: cl-runtime check orders.yaml
    """
    from cl_runtime.commands.check.report import check

    report = check(config, cluster)
    if json:
        print_json(report)
    else:
        print_fields((f"{f.level:9}{f.subject}", f.message) for f in report.findings)
    raise typer.Exit(0 if report.ok else 1)


def schema() -> None:
    """Print the config's JSON Schema, for editors.

    Example: cl-runtime schema > config.schema.json
    """
    from cl_runtime.config.schema import schema

    print_json(schema())
