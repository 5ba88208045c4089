"""The `feedback` section."""

from typing import Annotated

from pydantic import Field

from cl_runtime.config.base import ConfigSection, Duration, Location

TopicUrl = Annotated[str, Field(pattern=r"^kafka://")]


class FeedbackConfig(ConfigSection):
    """How served rows are joined to their labels."""

    window: Duration = Field(default=7 * 86_400, gt=0)
    """How long a served row waits for its label."""
    early: Duration = 3600
    """How long a label waits for its served row."""
    key: tuple[str, ...] = ()
    """Join on these columns instead of the id. A label matches the latest earlier row."""
    default: int | float | str | None = None
    """The label of a row that has none when its window closes."""
    hold: bool = False
    """Train a row only once its window has closed. A default label implies it."""
    censored: str | None = None
    """A boolean column that marks rows whose outcome cannot be observed."""
    keep_negatives: float = Field(default=1, gt=0, le=1)
    """The sampling rate of a binary task's negatives. Their weights are divided by it."""
    log: Location | None = None
    """A Kafka topic that receives the served rows instead of the store.

    With `data.stream` they are logged only here, and it can also be a directory or s3:// prefix.
    """
    labels: TopicUrl | None = None
    """A Kafka topic of labels, read in addition to those sent to the feedback route."""

    @property
    def waits_for_window(self) -> bool:
        return self.hold or self.default is not None

    def validate_with_stream(self, stream: str | None) -> None:
        """Raise ValueError if this section conflicts with `stream`, the value of `data.stream`."""
        join_keys = {"key", "default", "hold", "keep_negatives", "labels"}
        if stream and (unused := self.model_dump(include=join_keys, exclude_defaults=True)):
            raise ValueError(
                f"feedback.{min(unused)} is for a model with no data.stream, which joins "
                "its served rows to their labels"
            )
        if self.log and self.log in (stream, self.labels):
            raise ValueError("feedback.log must differ from data.stream and feedback.labels")
        if self.log and not stream and not self.log.startswith("kafka://"):
            raise ValueError("feedback.log must be a kafka:// topic, or unset to use the store")
