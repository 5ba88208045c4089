"""`promote`, `rollback`, `unpin`, `skip` and `accept`."""

from typing import TYPE_CHECKING, Annotated

import typer

from cl_runtime.cli.output import ConfigArgument, JsonOption, escape_text, print_json
from cl_runtime.cli.reports import format_decision

if TYPE_CHECKING:
    from cl_runtime.policies.promotion.records import Decision

ReasonOption = Annotated[str, typer.Option(help="Why. It is recorded with your user name.")]
PinOption = Annotated[bool, typer.Option("--pin", help="Keep this version until `unpin`.")]


def promote(
    config: ConfigArgument,
    version: Annotated[
        int | None, typer.Argument(help="By default, the one in rollout, or else the newest.")
    ] = None,
    reason: ReasonOption = "",
    pin: PinOption = False,
    json: JsonOption = False,
) -> None:
    """Make a version champion now, or approve the one that is waiting.

    Example: cl-runtime promote flights.yaml 12 --reason "checked offline"
    """
    from cl_runtime.commands.control import promote

    _print_decisions(promote(config, version, reason=reason, pin=pin), json)


def rollback(
    config: ConfigArgument,
    version: Annotated[int | None, typer.Argument(help="By default, the last champion.")] = None,
    reason: ReasonOption = "",
    pin: PinOption = False,
    json: JsonOption = False,
) -> None:
    """Return to an earlier champion.

    Example: cl-runtime rollback flights.yaml --pin --reason "bad labels upstream"
    """
    from cl_runtime.commands.control import rollback

    _print_decisions(rollback(config, version, reason=reason, pin=pin), json)


def unpin(config: ConfigArgument, reason: ReasonOption = "", json: JsonOption = False) -> None:
    """Let the gate replace a pinned champion again."""
    from cl_runtime.commands.control import unpin

    _print_decisions(unpin(config, reason=reason), json)


def skip(config: ConfigArgument) -> None:
    """Accept that the records which stopped a model are gone, and go on after them."""
    from cl_runtime.commands.control import skip

    for span in skip(config):
        print(escape_text(f"{span.partition}: going on from {span.stop:,}"))


def accept(config: ConfigArgument) -> None:
    """Go on after held labels, a flood of bad records or repeated crashes."""
    from cl_runtime.commands.control import accept

    print(escape_text(f"accepted: {accept(config)}"))


def _print_decisions(decisions: "list[Decision]", json: bool) -> None:
    if json:
        print_json(decisions)
    else:
        print(escape_text("\n".join(map(format_decision, decisions))) or "nothing changed")
