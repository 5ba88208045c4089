"""The base class and value types that every config section shares."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo

_SECONDS_PER_UNIT = {"ms": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86_400, "w": 604_800}


class ConfigSection(BaseModel):
    """An immutable config section that rejects unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )


def parse_duration(text: str) -> float:
    """Parse a duration into seconds.

    >>> parse_duration("1.5h")
    5400.0
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?(ms|[smhdw])", text.strip())
    if not match:
        raise ValueError(f"{text!r} is not a duration such as 30s, 10m, 6h or 7d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]


def resolve_location(value: str, info: ValidationInfo) -> str:
    """Resolve a path against the config file's directory. A URL is returned unchanged."""
    if "://" in value:
        return value
    directory = (info.context or {}).get("directory", Path.cwd())
    return str((directory / Path(value).expanduser()).resolve())


Duration = Annotated[
    float, BeforeValidator(lambda v: parse_duration(v) if isinstance(v, str) else v), Field(ge=0)
]
"""Seconds, written as a number or with a unit."""

Location = Annotated[str, Field(min_length=1), AfterValidator(resolve_location)]
"""A URL, or a path that is resolved against the config file's directory."""
