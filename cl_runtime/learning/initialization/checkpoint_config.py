"""The config sections and tuned settings that a checkpoint's metadata records."""

from collections.abc import Mapping
from typing import Any

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError

SECTIONS = ("features", "model")


def dump_sections(config: ModelConfig) -> dict[str, Any]:
    """The `features` and `model` sections, for a checkpoint's metadata."""
    return {name: getattr(config, name).model_dump(mode="json") for name in SECTIONS}


def get_checkpoint_config(config: ModelConfig, meta: Mapping[str, Any]) -> ModelConfig:
    """The config that a checkpoint was trained with: `config` itself, if it is unchanged."""
    stored = {n: type(getattr(config, n)).model_validate(meta[n]) for n in SECTIONS if n in meta}
    if all(getattr(config, name) == section for name, section in stored.items()):
        return config
    if stored["features"] not in (config.features, *config.former_features):
        raise ConfigError(f"this version of {config.name} has features that are not being read")
    return config.model_copy(update=stored)


def apply_tuned_settings(
    config: ModelConfig, meta: Mapping[str, Any]
) -> tuple[ModelConfig, dict[str, Any]]:
    """The config with a checkpoint's tuned settings, and the metadata for later checkpoints.

    The settings apply until the user changes the `training` section.
    """
    tuning = meta.get("tuned")
    if not tuning or tuning["over"] != config.training.model_dump(mode="json"):
        return config, {}
    training = config.training.model_validate(tuning["over"] | tuning["settings"])
    return config.model_copy(update={"training": training}), {"tuned": tuning}
