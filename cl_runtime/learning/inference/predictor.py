"""A frozen version, for scoring and serving."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError
from cl_runtime.features.examples import Examples, pack_examples
from cl_runtime.learning.compute.context import select_local_device
from cl_runtime.learning.inference.forward_pass import Forward, ForwardPass
from cl_runtime.learning.initialization.checkpoint_config import get_checkpoint_config
from cl_runtime.learning.interfaces import Predictor
from cl_runtime.learning.model import Inputs, Model
from cl_runtime.learning.models.tabular import TabularModel
from cl_runtime.learning.pins import BuildContext, current_build
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from cl_runtime.tasks import get_task


def build_model(config: ModelConfig, number_count: int, build: BuildContext | None = None) -> Model:
    """A model for `number_count` numeric inputs: a new one, or one with `build.saved`."""
    build = build or BuildContext()
    token = current_build.set(build)
    try:
        model = _construct_model(config, number_count)
    finally:
        current_build.reset(token)
    model.pins = build.pins
    model.to(build.device)
    if build.saved:
        model.restore(build.saved)
    return model


def _construct_model(config: ModelConfig, number_count: int) -> Model:
    if custom := config.model.custom:
        if not isinstance(model := custom.build(config, number_count), Model):
            raise ConfigError(f"{custom.use} must be a cl_runtime.learning.model.Model")
        return model.train()
    if config.model.encoder:
        from cl_runtime.learning.models.text import TextModel

        return TextModel(config, number_count)
    return TabularModel(config, number_count)


def select_tensors(snapshot: Snapshot, prefix: str) -> dict[str, NDArray[Any]]:
    """The snapshot's tensors whose names start with the prefix, without it."""
    return {k.removeprefix(prefix): v for k, v in snapshot.tensors.items() if k.startswith(prefix)}


class TorchPredictor(Predictor):
    """A version of a PyTorch `Model`."""

    def __init__(
        self,
        config: ModelConfig,
        snapshot: Snapshot,
        device: str | None = None,
        preprocess_only: bool = False,
    ) -> None:
        """With `preprocess_only`, pretrained weights are not loaded: assign `forward`."""
        self.classes: tuple[str, ...] = tuple(snapshot.meta["classes"])
        self._device = device or select_local_device(config)
        self.config = get_checkpoint_config(config, snapshot.meta)
        self.task = get_task(self.config)
        self.needs_repacking = self.config.features != config.features
        build = BuildContext(
            self._device,
            select_tensors(snapshot, MODEL_PREFIX),
            preprocess_only and not self.config.model.custom,
        )
        self.model = build_model(self.config, snapshot.meta["numbers"], build).eval()
        self.forward: Forward = self.model
        self._forward_pass = ForwardPass(self.model, self._device)

    def predict(self, examples: Examples) -> NDArray[np.float64]:
        return self._forward_pass.predict(self.forward, self._repack(examples))

    def inputs(self, examples: Examples) -> Inputs:
        return self.model.inputs(self._repack(examples))

    def _repack(self, examples: Examples) -> Examples:
        return pack_examples(examples.rows, self.config) if self.needs_repacking else examples
