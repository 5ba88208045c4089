"""`tune`."""

import sys
from contextlib import redirect_stdout
from typing import Any

from cl_runtime.cli.output import ConfigArgument, JsonOption, print_fields, print_json


def tune(config: ConfigArgument, json: JsonOption = False) -> None:
    """Search training settings on recent rows. The winner enters as a challenger.

    The config's `tune` section sets the budget. Example: cl-runtime tune flights.yaml
    """
    from cl_runtime.commands.tune import TRIAL_STEP_COUNT, tune

    with redirect_stdout(sys.stderr):  # Ray Tune prints.
        result = tune(config)
    if json:
        return print_json(result)
    trials = (
        f"{'-' if t.loss is None else f'{t.loss:.4g}':8} {t.steps}/{TRIAL_STEP_COUNT} steps  "
        + _format_settings(t.settings)
        + (f": {t.error}" if t.error else "")
        for t in result.trials
    )
    overlap_note = "" if result.unseen else ", of which the champion had trained on some"
    print_fields(
        [
            ("challenger", f"version {result.version}, from version {result.parent}"),
            ("settings", _format_settings(result.settings)),
            ("rows", f"{result.rows:,}{overlap_note}"),
            ("trials", "\n".join(trials)),
        ]
    )


def _format_settings(settings: dict[str, Any]) -> str:
    return ", ".join(f"{key}: {value}" for key, value in settings.items()) or "as they are"
