"""`cost report`, `cost compare` and `cost plan`."""

from pathlib import Path
from typing import Annotated

import typer

from cl_runtime.cli.fleet import ConfigsArgument
from cl_runtime.cli.output import JsonOption, print_json, print_table

app = typer.Typer(
    help="What models cost. Prices come from _fleet.yaml, beside their files.",
    no_args_is_help=True,
    rich_markup_mode=None,
)

_COLUMNS = {
    "trained h": "trained_hours",
    "rejected h": "rejected_hours",
    "lost h": "lost_hours",
    "idle h": "idle_hours",
    "GB": "storage_gb",
    "S3 requests": "s3_requests",
    "cost": "total",
    "promotions": "promotions",
    "per promotion": "per_promotion",
    "per point": "per_point",
}


@app.command()
def report(
    configs: ConfigsArgument,
    month: Annotated[str | None, typer.Option(help="By default, the present one.")] = None,
    json: JsonOption = False,
) -> None:
    """Show a month's cost by model, owner and tier.

    Example: cl-runtime cost report configs/ --month 2027-01
    """
    from cl_runtime.commands.cost import build_cost_report

    result = build_cost_report(*configs, of_month=month)
    if json:
        return print_json(result)
    lines = result.models | {f"owner {name}": line for name, line in result.owners.items()}
    lines |= {f"tier {name}": line for name, line in result.tiers.items()}
    rows = [*lines.items(), ("total", result.total)]
    print_table(
        (result.month, *_COLUMNS),
        [(name, *(getattr(line, key) for key in _COLUMNS.values())) for name, line in rows],
    )
    if hours := result.total.unpriced_hours:
        print(f"\n{hours:.3g} hours have no price: set prices.gpu and prices.cpu in _fleet.yaml")
    if result.total.s3_requests and not result.total.request_cost:
        print(
            "\nS3 requests have no price: set prices.s3_per_1000_reads and "
            "prices.s3_per_1000_writes in _fleet.yaml"
        )


@app.command()
def compare(
    file: Annotated[Path, typer.Argument(help="A case, or a model's config for its history.")],
    json: JsonOption = False,
) -> None:
    """Compare the full cost of spot and on-demand machines.

    Example: cl-runtime cost compare case.yaml --json
    """
    from cl_runtime.commands.cost import compare_markets

    result = compare_markets(file)
    if json:
        return print_json(result)
    print_table(
        ("", "on-demand", "spot"),
        [
            (item, f"{cost:,.2f}", f"{getattr(result.spot, item):,.2f}")
            for item, cost in result.on_demand
        ],
    )
    rate = result.interruptions_per_hour
    print(f"\n{result.cheaper} is cheaper at {rate:.3g} interruptions an hour")
    if (threshold := result.break_even_per_hour) is not None:
        print("break-even:", f"{threshold:.3g} an hour" if threshold else "none, even without any")
        if threshold != result.break_even_without_wait:
            print(f"with no wait for capacity: {result.break_even_without_wait:.3g} an hour")


@app.command()
def plan(
    files: Annotated[
        list[Path],
        typer.Argument(metavar="FILE...", help="A workload, or configs and directories."),
    ],
    json: JsonOption = False,
) -> None:
    """Show the workers, reads and monthly cost that a fleet needs as it grows.

    Example: cl-runtime cost plan configs/
    """
    from cl_runtime.commands.cost import plan_capacity

    result = plan_capacity(*files)
    if json:
        return print_json(result)
    print_table(
        ("models", "device", "workers", "read MB/s", "parallel reads", "a month"),
        [tuple(value for _, value in size) for size in result.sizes],
    )
    conclusions = {
        True: "CPUs would do, for less.",
        False: "GPUs cost less than CPUs would.",
        None: "To tell whether CPUs would do, both devices need a speed and a price.",
    }
    print("\n" + conclusions[result.cpus_would_do])
