"""The `data` and `label` sections: the sources of rows, and the prediction target."""

import codecs
import re
from typing import Literal, Self

from pydantic import Field, PositiveFloat, field_validator, model_validator

from cl_runtime.config.base import ConfigSection, Duration, Location
from cl_runtime.config.plugins import Plugin


class DataConfig(ConfigSection):
    """The sources of rows, their special columns, and how their values are parsed."""

    history: Location | None = None
    """A file, directory, glob or s3:// prefix, for the first fit and for `backtest`."""
    stream: Location | None = None
    """kafka://HOST:PORT/TOPIC, or a directory or s3:// prefix that receives new files."""
    id: str | None = None
    event_time: str | None = None
    label_time: str | None = None
    weight: str | None = None
    time_format: str | None = None
    """A strptime format such as "%d/%m/%Y %H:%M"; or "seconds" or "excel", for numbers."""
    decimal: Literal[".", ","] | None = None
    """The decimal separator of numbers in text. Required only where 1,234 is ambiguous."""
    missing: tuple[str, ...] = ()
    """Additional markers of a missing value, in any column, such as NA or -999."""
    encoding: str = "utf-8"
    """The character encoding of text files."""
    settle: Duration = 10
    """How long a stream's file must be unmodified before an unterminated last line is read."""
    poll_interval: Duration | None = None
    """The minimum interval between listings of an s3:// stream. By default, one second."""
    cache_gb: PositiveFloat = 10
    """The size limit of a reader's disk cache of downloaded and decompressed data."""
    schema_registry: str | None = Field(default=None, pattern=r"^https?://")
    """The registry's URL, for a topic of Avro records."""
    group: str | None = None
    """The Kafka consumer group that reports the model's lag. By default, cl-runtime.NAME."""
    sources: dict[str, Plugin] = Field({})
    """Custom source classes, by URL scheme."""

    @field_validator("history", "stream", "schema_registry")
    @classmethod
    def _reject_credentials(cls, location: str | None) -> str | None:
        if location and re.match(r"\w+://[^/]*@", location):
            raise ValueError("credentials belong in the environment, since the config is stored")
        return location

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, name: str) -> str:
        try:
            "".encode(name)
        except LookupError:
            raise ValueError(f"{name!r} is not an encoding such as cp1252 or utf-16") from None
        return codecs.lookup(name).name

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if not self.history and not self.stream:
            raise ValueError("history, stream or both must be set")
        if self.label_time and not self.event_time:
            raise ValueError("label_time needs event_time")
        return self


class LabelConfig(ConfigSection):
    """The prediction target and its task."""

    column: str
    task: str = "binary"
    positive: str | None = None
    """The positive class, for a binary label whose values are not 1/0 or yes/no."""
