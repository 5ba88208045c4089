"""Detect the task from a sample of labels, for `init`."""

from collections import Counter

from cl_runtime.config.sections.data import LabelConfig
from cl_runtime.data.parsing.values import ValueParser
from cl_runtime.errors import DataError


def detect_label_config(
    column: str,
    counts: Counter[str],
    is_numeric: bool,
    task: str | None,
    positive: str | None,
    location: str,
) -> tuple[LabelConfig, bool]:
    """Complete `task` and `positive` from the `counts` of the values sampled at `location`.

    Also returns whether the parser takes any text for a label, so that the spellings of a missing
    value must be listed in `data.missing`.
    """
    context = f"in the sample of {location}"
    casefolded_counts = Counter(map(str.casefold, counts.elements()))
    if len(casefolded_counts) < 2:
        raise DataError(f"{column!r} has {len(casefolded_counts) or 'no'} value {context}")
    if (
        positive is not None
        and (ValueParser().parse_category(positive) or "").casefold() not in casefolded_counts
    ):
        raise DataError(f"{column!r} is never {positive!r} {context}")
    is_boolean = sum(n for value, n in counts.items() if _is_yes_no(value)) >= 0.99 * counts.total()
    if not task and (is_boolean or len(casefolded_counts) == 2 or positive is not None):
        task = "binary"
    elif not task:
        is_small_integer_set = len(casefolded_counts) <= 20 and all(
            value.lstrip("-").isdigit() for value in casefolded_counts
        )
        task = "regression" if is_numeric and not is_small_integer_set else "multiclass"
    if task == "multiclass" and len(casefolded_counts) > max(counts.total() / 2, 20):
        raise DataError(
            f"{column!r} has {len(casefolded_counts):,} values {context}: too many to learn"
        )
    accepts_any_text = task == "binary" and not is_boolean
    if accepts_any_text and positive is None:
        positive = min(counts, key=lambda value: casefolded_counts[value.casefold()])
    return LabelConfig(column=column, task=task, positive=positive), accepts_any_text


def _is_yes_no(value: str) -> bool:
    try:
        return ValueParser().parse_boolean(value) is not None
    except ValueError:
        return False
