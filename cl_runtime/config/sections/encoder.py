"""The `model.encoder` section, and the defaults for text, image and binary features."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    Field,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from cl_runtime.config.base import ConfigSection, resolve_location

MLFLOW_URIS = ("models:/", "runs:/")
WeightsLocation = Annotated[
    str,
    AfterValidator(lambda v, info: v if v.startswith(MLFLOW_URIS) else resolve_location(v, info)),
]


class EncoderConfig(ConfigSection):
    """The pretrained text encoder, and how it is fine-tuned."""

    name: str = Field(default="sentence-transformers/all-MiniLM-L6-v2", min_length=1)
    """A Hugging Face model name, or a directory that `save_pretrained` wrote."""
    revision: str = "main"
    """Resolved to a commit at the first fit. Every later version uses that commit."""
    tune: Literal["lora", "full", "head"] = "lora"
    """Train an adapter, the whole encoder, or only the output layer."""
    rank: PositiveInt = 8
    """The rank of the LoRA adapter."""
    learning_rate: PositiveFloat | None = None
    """The encoder's learning rate. By default 0.001 for `lora`, and 0.00005 for `full`."""
    max_tokens: int = Field(default=128, ge=8)

    @field_validator("name")
    @classmethod
    def _resolve_local_name(cls, name: str, info: ValidationInfo) -> str:
        directory = (info.context or {}).get("directory", Path.cwd()) / Path(name).expanduser()
        return str(directory.resolve()) if directory.is_dir() else name


def apply_payload_defaults(content: dict[str, Any]) -> dict[str, Any]:
    """Add the defaults to an unvalidated config that has text, image or binary features."""
    features, model = (_to_dict(content.get("features")), _to_dict(content.get("model")))
    is_binary = features.get("images") or features.get("binary")
    if not (is_binary or features.get("text")):
        return content
    replay_rows = 512 if is_binary else 16_384
    training = {"batch_size": 32, "epochs": 3, "clip": 1, "replay_rows": replay_rows}
    defaults: dict[str, dict[str, Any]] = {
        "model": {} if model.get("custom") or is_binary else {"encoder": {}},
        "training": training | ({} if content.get("retention") == "none" else {"replay": 0.5}),
        "triggers": {"min_rows": 512},
        "guards": {"latency": 2},
    }
    # A section that is not a mapping is left for validation to report.
    mappings = (k for k in defaults if isinstance(content.get(k, {}), dict | BaseModel))
    return content | {key: defaults[key] | _to_dict(content.get(key)) for key in mappings}


def _to_dict(section: Any) -> dict[str, Any]:
    """The keys that are set explicitly in `section`."""
    if isinstance(section, BaseModel):
        return section.model_dump(exclude_unset=True)
    return section if isinstance(section, dict) else {}
