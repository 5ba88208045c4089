"""`status` and `lineage`."""

from typing import TYPE_CHECKING, Annotated

import typer

from cl_runtime.cli.output import (
    ConfigArgument,
    JsonOption,
    format_timestamp,
    print_fields,
    print_json,
)

if TYPE_CHECKING:
    from pydantic import BaseModel

    from cl_runtime.policies.promotion.records import Decision

_MAX_PRINTED_SPANS = 10


def status(config: ConfigArgument, json: JsonOption = False) -> None:
    """Show the champion, the challengers and the lag.

    Example: cl-runtime status flights.yaml --json
    """
    from cl_runtime.commands.status import status

    report = status(config)
    if json:
        return print_json(report)
    champion = f"version {report.champion}" if report.champion else "none yet"
    champion += ", pinned" if report.pinned else ""
    champion += f", on probation against version {report.previous}" if report.previous else ""
    challengers = (
        f"version {c.version}: {c.stage}, {c.rows:,} rows of evidence, waiting for {c.waiting_for}"
        for c in report.challengers
    )
    ingestion = report.intake
    gpu_use, skipped_steps = map(report.metrics.get, ("device_use", "skipped_steps"))
    drift = sorted(report.drift.items(), key=lambda item: item[1][1] - item[1][0])[:3]
    print_fields(
        [
            ("model", report.model),
            ("doing", None if report.activity == report.paused else report.activity),
            ("waiting", report.admission.waiting),
            ("flags", "\n".join(report.admission.flags)),
            ("paused", report.paused),
            (
                "labels held",
                report.hold and f"{report.hold}. If that is real: cl-runtime accept {config}",
            ),
            ("champion", champion),
            ("challengers", "\n".join(challengers) or "none"),
            ("history", _format_counts(report.history)),
            ("stream", _format_counts(report.rows) or "0 read"),
            ("served rows", ingestion and _format_counts(ingestion.served)),
            ("labels", ingestion and _format_counts(ingestion.labels)),
            ("lag", None if report.lag is None else f"{report.lag:,} rows"),
            (
                "drift",
                ", ".join(f"{name} {d:.2f} (limit {limit:.2f})" for name, (d, limit) in drift),
            ),
            ("GPU", None if gpu_use is None else f"{gpu_use:.0%} busy in the last round"),
            ("skipped steps", skipped_steps and f"{skipped_steps:.0f} in the last commit"),
            (
                "last commit",
                report.committed_at
                and f"round {report.rounds}, {format_timestamp(report.committed_at)}",
            ),
        ]
    )


def lineage(
    config: ConfigArgument,
    version: Annotated[int | None, typer.Argument(help="By default, the champion.")] = None,
    json: JsonOption = False,
) -> None:
    """Show a version's parent, spans, trigger and evidence.

    Example: cl-runtime lineage flights.yaml 7
    """
    from cl_runtime.commands.control import lineage

    report = lineage(config, version)
    if json:
        return print_json(report)
    origin = {"stream": report.origin} if report.origin else {}
    spans = [
        f"{source} {span.partition} [{span.start:,}, {span.stop:,})"
        for source, source_spans in (report.spans | origin).items()
        for span in source_spans
    ]
    if len(spans) > _MAX_PRINTED_SPANS:
        spans[_MAX_PRINTED_SPANS:] = [f"and {len(spans) - _MAX_PRINTED_SPANS:,} more (see --json)"]
    print_fields(
        [
            ("version", f"{report.version} of {report.model} ({report.role})"),
            ("committed", format_timestamp(report.committed_at)),
            ("parent", report.parent or "none"),
            ("ancestors", ", ".join(f"{a}-{b}" if a < b else f"{a}" for a, b in report.ancestry)),
            ("trigger", "\n".join(report.triggers)),
            ("spans", "\n".join(spans)),
            (
                "rows",
                "\n".join(f"{name}: {_format_counts(rows)}" for name, rows in report.rows.items()),
            ),
            ("last label", format_timestamp(report.trained_until)),
            ("verdicts", "\n".join(map(format_decision, report.decisions)) or "none yet"),
        ]
    )


def format_decision(decision: "Decision") -> str:
    text = f"{decision.headline} by {decision.by}"
    text += f": {decision.reason}" if decision.reason else ""
    if decision.effect is not None:
        bounds = (f"{b:.4g}" if b is not None else "?" for b in (decision.lower, decision.upper))
        text += (
            f"\n  loss lower than version {decision.champion}'s by {decision.effect:.4g} "
            f"({' to '.join(bounds)}) on {decision.rows:,} rows"
        )
    return text


def _format_counts(counts: "BaseModel") -> str:
    return ", ".join(f"{count:,} {name.replace('_', ' ')}" for name, count in counts if count)
