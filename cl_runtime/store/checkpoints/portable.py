"""A version as a self-contained directory: its config, and the weights for prediction."""

import logging
from pathlib import Path

import safetensors.numpy
from pydantic import JsonValue

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import CorruptError
from cl_runtime.storage_format import Record, upgrade_array_name
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from cl_runtime.store.ledger.entries import Version
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)


class ModelCard(Record):
    """The content of version.json."""

    config: ModelConfig
    version: Version
    meta: dict[str, JsonValue]


def write_portable(store: ModelStore, version: Version, directory: Path) -> ModelConfig | None:
    """Returns the config that the version predicts with, or None if it has no weights.

    A version whose checkpoint has expired or is damaged is written without weights.
    """
    directory.mkdir()
    config = store.ledger.state.config  # Unlike `store.config`, it has no credentials.
    assert config
    card = ModelCard(config=config, version=version, meta={})
    try:
        snapshot = store.checkpoints.load(version.checkpoint, MODEL_PREFIX)
    except CorruptError as error:
        logger.info("version %d has no weights: %s", version.number, error)
    else:
        card.meta = snapshot.meta
        _get_weights_path(directory, version).write_bytes(safetensors.numpy.save(snapshot.tensors))
    (directory / "version.json").write_text(card.model_dump_json(indent=2, by_alias=True), "utf-8")
    if not _get_weights_path(directory, version).exists():
        return None
    model = config.model.model_validate(card.meta.get("model", config.model))
    return config.model_copy(update={"model": model})


def read_portable(directory: Path) -> tuple[ModelConfig, Snapshot]:
    card = ModelCard.model_validate_json((directory / "version.json").read_bytes())
    if not (weights := _get_weights_path(directory, card.version)).exists():
        raise CorruptError(
            f"the weights of version {card.version.number} have expired or were lost"
        )
    stored = safetensors.numpy.load_file(weights)
    tensors = {upgrade_array_name(name, card.meta): array for name, array in stored.items()}
    return card.config, Snapshot(tensors, card.meta)


def _get_weights_path(directory: Path, version: Version) -> Path:
    """Named after the checkpoint, so that garbage collection can tell when it has expired."""
    return directory / f"{version.checkpoint}.safetensors"
