"""The `budget` and `segment` sections."""

import hashlib
import re
from typing import Literal

from pydantic import Field, NonNegativeFloat, PositiveInt

from cl_runtime.config.base import ConfigSection, Duration

Tier = Literal["critical", "standard", "batch"]


class BudgetConfig(ConfigSection):
    """A model's scheduling priority and compute quota."""

    tier: Tier = "standard"
    owner: str = "nobody"
    gpu_hours: NonNegativeFloat | None = None
    """The quota for each calendar month, in UTC. A CPU worker counts as one GPU."""
    pause_uncalled: Duration | None = Field(default=60 * 86_400, ge=2 * 3600)
    """Training pauses once a served model has received no request for this duration."""


class SegmentConfig(ConfigSection):
    """Trains a separate model for each value of a column."""

    by: str
    """The column to segment by. A model that is trained on all rows is the fallback."""
    min_rows: PositiveInt = 1000
    """The minimum number of labelled rows for a value to get its own model."""
    max_models: PositiveInt = 200
    part: tuple[str, str] | None = None
    """Set by the runtime in a segment's config: the fallback model's name, and the value."""


def make_segment_name(fallback_name: str, value: str) -> str:
    """A model name that is unique to `value`, even on a case-insensitive filesystem.

    >>> make_segment_name("shop", "de"), make_segment_name("shop", "../Côte")
    ('shop--de', 'shop--C-te_85d45f48')
    """
    if len(fallback_name) <= 50 and re.fullmatch(r"[a-z0-9-]{1,32}", value):
        return f"{fallback_name}--{value}"
    digest = hashlib.sha256(f"{fallback_name}\n{value}".encode()).hexdigest()[:8]
    return f"{fallback_name[:50]}--{re.sub(r'[^A-Za-z0-9]+', '-', value).strip('-')[:32]}_{digest}"
