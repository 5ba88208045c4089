"""`model.start_from`: a new model's initial weights, from a file, Hugging Face or MLflow."""

import logging
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch import Tensor

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.encoder import MLFLOW_URIS
from cl_runtime.errors import ClError, ConfigError
from cl_runtime.learning.model import Model, match_layout
from cl_runtime.store.checkpoints.portable import read_portable
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX
from cl_runtime.store.mlflow.tracking import get_tracking_uri, use_tracking_uri

logger = logging.getLogger(__name__)
os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")


@dataclass(frozen=True)
class InitialWeights:
    """The tensors that were read from `model.start_from`."""

    tensors: dict[str, Tensor]
    classes: tuple[str, ...] = ()
    is_version: bool = False
    """Whether they are a cl-runtime version, whose tables may have any number of rows."""

    def apply(self, model: Model) -> None:
        """Copy each tensor with a matching name and shape. A name may lack its first part."""
        targets, copied, first_axis = model.saved(), [], int(self.is_version)
        for name, tensor in targets.items():
            source = self.tensors.get(name, self.tensors.get(name.partition(".")[2]))
            if source is not None and source.shape[first_axis:] == tensor.shape[first_axis:]:
                tensor.data = match_layout(source.to(tensor, copy=True), tensor)
                copied.append(name)
        location = model.config.model.start_from
        if not copied or (self.is_version and len(copied) < len(targets)):
            missing = next(name for name in targets if name not in copied)
            raise ConfigError(f"model.start_from: {location} has no tensor that fits {missing}")
        logger.info("%d of %d tensors start from %s", len(copied), len(targets), location)


def read_initial_weights(config: ModelConfig) -> InitialWeights:
    location = config.model.start_from or ""
    try:
        if location.startswith(MLFLOW_URIS):
            return _read_mlflow(location, config)
        if location.startswith("hf://"):
            from huggingface_hub import snapshot_download

            name, _, revision = location.removeprefix("hf://").partition("@")
            patterns = ["*.safetensors"]
            location = snapshot_download(name, revision=revision or None, allow_patterns=patterns)
        return _read_path(Path(location), config)
    except ClError:
        raise
    except Exception as error:
        raise ConfigError(f"model.start_from: cannot read {location}: {error}") from error


def _read_mlflow(uri: str, config: ModelConfig) -> InitialWeights:
    import mlflow.artifacts

    if not (server := get_tracking_uri(config)):
        raise ConfigError(f"model.start_from: {uri} needs `mlflow` to name a tracking server")
    with use_tracking_uri(server), tempfile.TemporaryDirectory() as directory:
        path = mlflow.artifacts.download_artifacts(uri, dst_path=directory)
        return _read_path(Path(path), config)


def _read_path(path: Path, config: ModelConfig) -> InitialWeights:
    if card := next(path.rglob("version.json"), None):
        other, snapshot = read_portable(card.parent)
        if (other.features, other.label.task) != (
            config.features,
            config.label.task,
        ):
            raise ConfigError(f"model.start_from: {other.name} has other features or another task")
        tensors = {
            k.removeprefix(MODEL_PREFIX): torch.tensor(v) for k, v in snapshot.tensors.items()
        }
        return InitialWeights(tensors, tuple(snapshot.meta["classes"]), is_version=True)
    files = sorted(path.rglob("*.safetensors")) if path.is_dir() else [path]
    if not files and (path / "MLmodel").exists():
        import mlflow.pytorch

        return InitialWeights(dict(mlflow.pytorch.load_model(str(path)).state_dict()))
    return InitialWeights(
        {k: v for file in files for k, v in safetensors.torch.load_file(file).items()}
    )
