"""The `features` section."""

from typing import Self

from pydantic import Field, PositiveInt, model_validator

from cl_runtime.config.base import ConfigSection
from cl_runtime.config.sections.live import LiveConfig


class FeaturesConfig(ConfigSection):
    """The model's input columns, by type."""

    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    vectors: dict[str, PositiveInt] = Field({})
    """Columns that hold a list of numbers, each with its length."""
    id_lists: tuple[str, ...] = ()
    """Columns that hold a list of categories."""
    max_list_length: PositiveInt = 32
    """A longer list of ids is truncated to its last items."""
    text: tuple[str, ...] = ()
    max_text_length: PositiveInt = 4096
    """A longer text is truncated to this many characters."""
    images: tuple[str, ...] = ()
    """Columns that hold an image file: bytes, or base64 text."""
    binary: tuple[str, ...] = ()
    """Columns that hold any other bytes."""
    max_bytes: PositiveInt = 4 << 20
    """A row with a larger image or binary value is rejected."""
    live: LiveConfig | None = None

    @property
    def payload_columns(self) -> dict[str, tuple[str, ...]]:
        """The columns that a model preprocesses itself, by kind."""
        kinds = {"text": self.text, "images": self.images, "binary": self.binary}
        return {kind: names for kind, names in kinds.items() if names}

    @property
    def has_payloads(self) -> bool:
        return bool(self.text or self.images or self.binary)

    @property
    def max_payload_bytes(self) -> int:
        """The maximum size of a row's text, image and binary values."""
        text = 4 * self.max_text_length * len(self.text)
        return text + self.max_bytes * (len(self.images) + len(self.binary))

    @property
    def max_value_count(self) -> int:
        """The maximum count of numbers and ids in a row, excluding live features."""
        lists = len(self.id_lists) * self.max_list_length + sum(self.vectors.values())
        return len(self.numeric) + len(self.categorical) + lists

    def limit_round_rows(self, limit: int) -> int:
        """Cap a round with payloads at 2 GiB, and at 16,384 rows so that it commits often."""
        return (
            min(limit, 16_384, (2 << 30) // self.max_payload_bytes or 1)
            if self.has_payloads
            else limit
        )

    @property
    def columns(self) -> set[str]:
        live = (*self.live.by, *self.live.sums) if self.live else ()
        payloads = (*self.text, *self.images, *self.binary)
        return {*self.numeric, *self.categorical, *self.vectors, *self.id_lists, *live, *payloads}

    @model_validator(mode="after")
    def _validate(self) -> Self:
        if not self.columns:
            raise ValueError("at least one column must be listed")
        for names in (
            self.numeric,
            self.categorical,
            self.id_lists,
            *self.payload_columns.values(),
        ):
            if duplicates := sorted({name for name in names if names.count(name) > 1}):
                raise ValueError(f"{duplicates[0]!r} is listed twice")
        return self
