"""The `model` and `training` sections."""

from typing import Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from cl_runtime.config.base import ConfigSection
from cl_runtime.config.plugins import Plugin
from cl_runtime.config.sections.encoder import EncoderConfig, WeightsLocation


class NetworkConfig(ConfigSection):
    """The model's architecture and initial weights."""

    hidden: tuple[PositiveInt, ...] = (64, 64)
    """The widths of the hidden layers. The first is gated, which doubles its weights."""
    embedding_width: PositiveInt = 8
    buckets: PositiveInt = 1 << 20
    """The number of hash buckets for categories, which limits the number of embeddings."""
    encoder: EncoderConfig | None = None
    """The pretrained encoder that reads `features.text`."""
    custom: Plugin | None = None
    """A subclass of `Model` that replaces the built-in models."""
    start_from: WeightsLocation | None = None
    """A safetensors file, an exported version, an MLflow `models:/` URI, or hf://NAME."""


class TrainingConfig(ConfigSection):
    """The hyperparameters of training."""

    batch_size: PositiveInt | None = None
    """The maximum rows in a step. By default 512, and up to 2,048 in a backlog's largest rounds."""
    learning_rate: PositiveFloat = 0.005
    weight_decay: float = Field(default=0.5, ge=0, le=100)
    """AdamW weight decay of the built-in network's output layer. Hidden layers use 1/50 of it."""
    epochs: PositiveInt | None = None
    """Passes over history. By default, chosen by validation on its last fifth; one if large."""
    replay: float | None = Field(default=None, ge=0, le=100)
    """Replayed rows per new row.

    By default 4 in a new model, decreasing to 0.5, and at most 8,192 rows a round.
    """
    replay_rows: NonNegativeInt = 32_768
    distill: float = Field(default=0, ge=0, le=100)
    """The weight of a distillation loss, with the champion as the teacher."""
    accumulate: PositiveInt = 1
    """Gradient accumulation: the micro-batches per step on each worker, to save memory."""
    clip: PositiveFloat | None = None
    """The maximum norm of a step's dense gradients."""
    precision: Literal["auto", "float32", "bfloat16"] = "auto"
    """`auto` uses bfloat16 mixed precision for text, images and bytes, if the GPU supports it."""
    compile: bool = False
    """Train through `torch.compile`."""
    seed: NonNegativeInt = 0

    @property
    def step_rows(self) -> int:
        """The maximum rows in a step of a first fit, or of a round without a backlog."""
        return self.batch_size or 512
