"""`fleet`, `freeze`, `thaw` and `gc`."""

from pathlib import Path
from typing import Annotated

import typer

from cl_runtime.cli.control import ReasonOption
from cl_runtime.cli.output import JsonOption, escape_text, format_timestamp, print_json, print_table
from cl_runtime.errors import ConfigError

ConfigsArgument = Annotated[
    list[Path], typer.Argument(metavar="CONFIG...", help="Models' files, or directories of them.")
]


def fleet(configs: ConfigsArgument, json: JsonOption = False) -> None:
    """Show the queue, and what each model does or waits for.

    Example: cl-runtime fleet configs/
    """
    from cl_runtime.commands.fleet import overview

    result = overview(*configs)
    if json:
        return print_json(result)
    for active_freeze in result.freezes:
        print(escape_text(f"{active_freeze} ({format_timestamp(active_freeze.time)})"))
    print(f"{result.queue_depth} rounds wait; p95 start delay {result.p95_start_delay:.1f} s\n")
    print_table(
        ("model", "tier", "owner", "champion", "GPU-hours", "doing"),
        [
            (m.model, m.tier, m.owner, m.champion, m.gpu_hours, "; ".join([m.doing, *m.flags]))
            for m in result.models
        ],
    )


def freeze(configs: ConfigsArgument, reason: ReasonOption = "") -> None:
    """Hold all but critical training, for every model in these models' stores.

    Example: cl-runtime freeze configs/ --reason "upstream labels are wrong"
    """
    from cl_runtime.commands.fleet import freeze

    for store in freeze(*configs, reason=reason):
        print(escape_text(f"frozen: {store}"))


def thaw(configs: ConfigsArgument, reason: ReasonOption = "") -> None:
    """End a freeze.

    Example: cl-runtime thaw configs/
    """
    from cl_runtime.commands.fleet import thaw

    thawed = [f"thawed: {store}" for store in thaw(*configs, reason=reason)]
    print(escape_text("\n".join(thawed)) or "nothing was frozen")


def gc(
    configs: ConfigsArgument,
    older_than: Annotated[str | None, typer.Option(help="Such as 30d. By default, 90d.")] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only say what would go.")] = False,
    json: JsonOption = False,
) -> None:
    """Expire old checkpoints, logs and rows that nothing needs. `run` does it by itself.

    Example: cl-runtime gc flights.yaml --older-than 30d --dry-run
    """
    from cl_runtime.commands.fleet import collect_garbage
    from cl_runtime.config.base import parse_duration

    try:
        min_age_seconds = None if older_than is None else parse_duration(older_than)
    except ValueError as error:
        raise ConfigError(f"--older-than: {error}") from None
    results = collect_garbage(*configs, older_than=min_age_seconds, dry_run=dry_run)
    if json:
        return print_json(results)
    for name, result in results.items():
        verb = "would remove" if dry_run else "removed"
        sizes = (
            f"{result.bytes / 1e6:,.1f} MB; {result.kept_bytes / 1e6:,.1f} MB of checkpoints stay"
        )
        print(f"{name}: {verb} {result.files:,} files, {sizes}")
