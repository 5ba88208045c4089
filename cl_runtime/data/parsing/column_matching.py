"""Match the config's column names to those in the data."""

import difflib
import re
from collections.abc import Collection, Iterable
from functools import lru_cache


@lru_cache(maxsize=4096)
def normalize_name(name: str) -> str:
    """Normalize a column name's case and separators.

    >>> normalize_name(" Event Time")
    'event_time'
    """
    return re.sub(r"[\s_-]+", "_", name.strip().casefold())


def match_columns(expected: Collection[str], present: Iterable[str]) -> dict[str, list[int]]:
    """The indexes in `present` of each `expected` name: exact matches, or else normalized ones."""
    exact: dict[str, list[int]] = {}
    normalized: dict[str, list[int]] = {}
    for index, name in enumerate(present):
        if name in expected:
            exact.setdefault(name, []).append(index)
        else:
            normalized.setdefault(normalize_name(str(name)), []).append(index)
    return {name: exact.get(name) or normalized.get(normalize_name(name), []) for name in expected}


def describe_missing_columns(missing: Iterable[str], present: Collection[str]) -> str:
    """An error message that lists the `missing` columns, with similar names from `present`."""
    originals, parts = {normalize_name(name): name for name in present}, []
    for name in missing:
        similar = difflib.get_close_matches(normalize_name(name), originals, n=1)
        parts.append(
            f"{name!r} (did you mean {originals[similar[0]]!r}?)" if similar else repr(name)
        )
    listed = ", ".join(repr(name[:40]) for name in list(present)[:30]) or "nothing"
    return f"has no column {', '.join(parts)}; it has {listed}"
