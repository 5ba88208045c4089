"""Predict from raw rows with an exported version, without Ray or a store."""

from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from numpy.typing import NDArray

from cl_runtime.features.live.live_features import LiveFeatures
from cl_runtime.learning.inference.predictor import TorchPredictor
from cl_runtime.learning.model import Inputs
from cl_runtime.serving.raw_row_model import RawRowModel
from cl_runtime.store.checkpoints.portable import read_portable

PROGRAM_FILE, LIVE_FEATURES_FILE = "model.pt2", "live.bin"


class Exported(RawRowModel):
    """An exported version. Its live features are a snapshot that decays without updates."""

    predictor: TorchPredictor

    def __init__(self, directory: Path | str) -> None:
        directory = Path(directory)
        self._config, snapshot = read_portable(directory)
        self.predictor = TorchPredictor(self._config, snapshot, "cpu", preprocess_only=True)
        self.predictor.forward = torch.export.load(directory / PROGRAM_FILE).module()
        if self._config.features.live:
            self._live_features = LiveFeatures(
                self._config, (directory / LIVE_FEATURES_FILE).read_bytes()
            )

    def inputs(self, rows: Any) -> Inputs:
        """The inputs of the program in model.pt2 for `rows`."""
        return self.predictor.inputs(self._build_examples(rows))

    def _compute_live_values(self, rows: pa.Table) -> NDArray[np.float32]:
        return self._live_features.compute_values(rows)
