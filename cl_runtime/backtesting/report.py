"""A backtest's summary as tables, and as one self-contained HTML page."""

import base64
import io
from typing import TYPE_CHECKING, Any

import numpy as np

from cl_runtime.backtesting.run import BacktestSummary, Metrics

if TYPE_CHECKING:
    from matplotlib.figure import Figure

TITLES = {"auc": "AUC", "log_loss": "Log loss", "accuracy": "Accuracy", "mae": "MAE"}
_COLOURS = ("#1f5fbf", "#8fb4e8", "#d9822b", "#777777")

_PAGE = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width">
<title>Backtest of {{ name }}</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; color: #222; max-width: 60rem; margin: 2rem auto;
       padding: 0 1rem }
h2 { margin: 2rem 0 .5rem; font-size: 1.15rem } img { width: 100% } p { margin: .3rem 0 }
table { border-collapse: collapse; width: 100%; font-variant-numeric: tabular-nums }
th, td { padding: .35rem .6rem; border-bottom: 1px solid #ddd; text-align: right }
th:first-child, td:first-child { text-align: left }
</style>
<h1>Backtest of {{ name }}</h1>
{% for line in notes %}<p>{{ line }}</p>{% endfor %}
{% for title, (head, lines) in tables.items() %}
<h2>{{ title }}</h2>
<table><tr>{% for cell in head %}<th>{{ cell }}</th>{% endfor %}</tr>
{% for line in lines %}<tr>{% for cell in line %}<td>{{ cell }}</td>{% endfor %}</tr>{% endfor %}
</table>
{% endfor %}
{% for title, image in plots.items() %}
<h2>{{ title }}</h2><img alt="{{ title }}" src="data:image/svg+xml;base64,{{ image }}">
{% endfor %}
</html>
"""


def format_notes(summary: BacktestSummary) -> list[str]:
    rows = summary.rows
    lines = [
        f"After a warm-up of {rows['warmup']:,} rows, {rows['predicted']:,} were predicted,"
        f" and {rows['scored']:,} of those had a label.",
        f"Rounds: {summary.rounds:,}. Changes of champion: {len(summary.promotions):,},"
        f" each after a delay of {summary.promotion_delay}.",
        f"The first fit trained {summary.first_fit_rows_trained:,} rows, counting every pass."
        " Training figures below come on top of it.",
    ]
    if rows["rejected"]:
        lines.append(f"Rejected rows: {rows['rejected']:,}. The first: {summary.first_rejection}")
    if rows["held"] or summary.holds:
        reason = f" The first reason: {summary.holds[0]}" if summary.holds else ""
        lines.append(f"Held labels: {rows['held']:,}.{reason}")
    if summary.paused:
        lines.append(f"Learning paused, and the champion answered the rest: {summary.paused}.")
    return lines


def build_tables(summary: BacktestSummary) -> dict[str, tuple[list[str], list[list[str]]]]:
    """For each table's title: its column headings and its rows."""
    titles = [TITLES.get(name, name) for name in summary.metrics]

    def format_cells(metrics: Metrics) -> list[str]:
        return [f"{metrics[n]:#.4g}" if n in metrics else "" for n in summary.metrics]

    approaches = [
        [a.name, *format_cells(a.metrics), f"{a.rows_trained:,}", f"{a.cpu_seconds:,.1f}"]
        for a in summary.approaches
    ]
    result = {"Quality and compute": (["Approach", *titles, "Rows trained", "CPU s"], approaches)}
    if summary.freshness:
        ages = [[age, *format_cells(metrics)] for age, metrics in summary.freshness.items()]
        result["The price of freshness"] = (["Age of the weights (no gate)", *titles], ages)
    return result


def render_html(summary: BacktestSummary) -> str:
    from jinja2 import Template

    plots = {
        f"{TITLES.get(name, name)} over time": _plot_over_time(summary, name)
        for name in summary.metrics
    }
    if len(summary.freshness) > 1 and summary.metrics:
        plots["By the age of the weights"] = _plot_by_age(summary)
    return Template(_PAGE, autoescape=True).render(
        name=summary.name,
        notes=format_notes(summary),
        tables=build_tables(summary),
        plots={title: _encode_svg(figure) for title, figure in plots.items()},
    )


def _plot_over_time(summary: BacktestSummary, metric: str) -> "Figure":
    from matplotlib.dates import ConciseDateFormatter

    def to_axis_values(times: list[float]) -> Any:
        return (np.array(times) * 1000).astype("datetime64[ms]") if summary.timed else times

    figure, (axes,) = _create_figure(1)
    for i, (approach, colour) in enumerate(zip(summary.approaches, _COLOURS, strict=False)):
        values = [metrics.get(metric, np.nan) for metrics in approach.over_time]
        axes.plot(
            to_axis_values(summary.periods),
            values,
            ".-",
            c=colour,
            label=approach.name,
            zorder=9 - i,
        )
    marker_heights, changes = [0.02] * len(summary.promotions), to_axis_values(summary.promotions)
    axes.plot(
        changes, marker_heights, "k|", transform=axes.get_xaxis_transform(), label="new champion"
    )
    if summary.timed:
        axes.xaxis.set_major_formatter(ConciseDateFormatter(axes.xaxis.get_major_locator()))
    axes.set(
        xlabel="Event time (UTC)" if summary.timed else "Row", ylabel=TITLES.get(metric, metric)
    )
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize=9)
    return figure


def _plot_by_age(summary: BacktestSummary) -> "Figure":
    figure, panels = _create_figure(len(summary.metrics))
    for axes, metric in zip(panels, summary.metrics, strict=True):
        values = [metrics.get(metric, np.nan) for metrics in summary.freshness.values()]
        axes.plot(list(summary.freshness), values, "o-", c=_COLOURS[0])
        axes.set(ylabel=TITLES.get(metric, metric))
    return figure


def _create_figure(panel_count: int) -> tuple["Figure", Any]:
    from matplotlib.figure import Figure

    figure = Figure((10, 3), layout="constrained")
    panels = figure.subplots(1, panel_count, squeeze=False)[0]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", color="#e6e6e6")
    return figure, panels


def _encode_svg(figure: "Figure") -> str:
    buffer = io.BytesIO()
    figure.savefig(buffer, format="svg")
    return base64.b64encode(buffer.getvalue()).decode()
