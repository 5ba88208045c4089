"""The `features.live` section."""

import math
from itertools import pairwise
from typing import Self

from pydantic import Field, PositiveInt, model_validator

from cl_runtime.config.base import ConfigSection, parse_duration


class LiveConfig(ConfigSection):
    """Exponentially decayed aggregates of recent rows and labels, used as features."""

    by: tuple[str, ...] = ()
    """Key columns. Each key has its own aggregates, in addition to the global ones."""
    half_lives: tuple[float | str, ...] = Field(min_length=1, max_length=16)
    """Durations, or plain numbers that count rows."""
    sums: tuple[str, ...] = ()
    """Numeric columns to sum per key. They need no label."""
    max_keys: PositiveInt = 250_000
    """The limit on keys, over all of `by`. The least recently used are evicted."""
    max_classes: int = Field(default=12, ge=1, le=256)
    """For a multiclass label: the frequencies of the first `max_classes` classes are tracked."""

    @property
    def half_life_values(self) -> list[float]:
        """Each half-life, in seconds or in rows."""
        return [parse_duration(h) if isinstance(h, str) else h for h in self.half_lives]

    @property
    def duration_mask(self) -> list[bool]:
        """Whether each half-life is a duration."""
        return [isinstance(h, str) for h in self.half_lives]

    def interpolate_half_lives(self) -> Self:
        """A copy with up to 16 half-lives, added until no ratio between adjacent ones exceeds 5."""
        added: list[float | str] = []
        for is_duration in (True, False):
            lengths = [
                n
                for n, t in zip(self.half_life_values, self.duration_mask, strict=True)
                if t == is_duration
            ]
            for short, long in pairwise(sorted(lengths)):
                step_count = math.ceil(math.log(long / short, 5))
                between = (short * (long / short) ** (i / step_count) for i in range(1, step_count))
                added += (f"{n:.3f}s" if is_duration else round(n, 3) for n in between)
        return self.model_copy(update={"half_lives": (*self.half_lives, *added)[:16]})

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if min(self.half_life_values) < 0.001:
            raise ValueError("half_lives must be positive: at least 1ms or 0.001 rows")
        for values in (self.by, self.sums, self.half_lives):
            if duplicates := [value for value in values if values.count(value) > 1]:
                raise ValueError(f"{duplicates[0]!r} is listed twice")
        return self
