"""OpenAPI schemas of the `/v1` bodies, named after these classes. They validate no request."""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from cl_runtime.serving.http.messages import MAX_ROWS
from cl_runtime.tasks import list_task_names


class _BodySchema(BaseModel):
    """Base class that turns attribute docstrings into schema descriptions."""

    model_config = ConfigDict(use_attribute_docstrings=True)


class Rows(_BodySchema):
    """A prediction request."""

    rows: list[dict[str, Any]] = Field(max_length=MAX_ROWS)
    """Raw rows, by column name. An absent or null value is missing; other keys are ignored."""
    version: int | None = None
    """Ask this loaded version instead. Its answers are not logged for training."""


class Prediction(_BodySchema):
    """The prediction for one row."""

    id: str | int
    """The row's own id, or a new one. Feedback names it."""
    prediction: float | str
    """The positive class's probability, the class, or the value."""
    version: int
    """The version that made the prediction."""
    model: str | None = None
    """For a model with segments: the one that answered."""


class Predictions(_BodySchema):
    """One prediction per row, in request order."""

    predictions: list[Prediction]


class Label(_BodySchema):
    """The label of one served row."""

    model_config = ConfigDict(extra="allow")

    id: str | int | None = None
    """The id of a served row. With `feedback.key`, give those columns instead."""
    label: bool | float | str


class Labels(_BodySchema):
    """A feedback request."""

    labels: list[Label] = Field(max_length=MAX_ROWS)


class Accepted(_BodySchema):
    """The number of labels stored."""

    accepted: int


class Challenger(_BodySchema):
    """A loaded challenger and its rollout stage."""

    version: int
    stage: str
    traffic: float
    """The share of rows that it answers."""


class Model(_BodySchema):
    """A model and its loaded versions."""

    name: str
    task: str = Field(json_schema_extra={"enum": [*list_task_names()]})
    ready: bool
    champion: int | None
    previous: int | None
    """The old champion, while the new one is on probation."""
    challengers: list[Challenger]


class Models(_BodySchema):
    """All models of the server."""

    models: list[Model]


class Error(_BodySchema):
    """The body of every error response."""

    error: str
