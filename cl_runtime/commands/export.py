"""Export a version to a directory that predicts without Ray and without the store."""

import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from pydantic import BaseModel

from cl_runtime.config.load import ConfigLike, load_config
from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import clean_records
from cl_runtime.errors import ClError, ConfigError
from cl_runtime.features.examples import Examples, pack_examples
from cl_runtime.features.live.live_features import LiveFeatures
from cl_runtime.learning.inference.predictor import TorchPredictor, select_tensors
from cl_runtime.learning.inference.reference_set import ReferenceSet
from cl_runtime.learning.training import ragged
from cl_runtime.serving.exported import LIVE_FEATURES_FILE, PROGRAM_FILE, Exported
from cl_runtime.store.checkpoints.portable import read_portable, write_portable
from cl_runtime.store.ingestion import live_log
from cl_runtime.store.ingestion.ingestion_state import IngestionStateReader
from cl_runtime.store.mlflow.packaging import list_requirements, read_source_files
from cl_runtime.store.model_store import ModelStore

_CHECKED_ROWS = 64
_TOLERANCE = 1e-4


class ExportResult(BaseModel):
    """The result of `export`."""

    version: int
    folder: Path
    """The output directory."""
    checked_rows: int
    largest_difference: float
    """The maximum absolute difference from the version's predictions on the checked rows."""
    live_features: bool
    """Whether it includes a snapshot of live features, which is no longer updated."""


def export(config: ConfigLike, out: Path | str, version: int | None = None) -> ExportResult:
    """Export `version`, by default the champion. `out` is created atomically, once verified."""
    store, out = ModelStore(load_config(config)), Path(out).resolve()
    number = store.ledger.state.promotion_state.champion if version is None else version
    if number is None:
        raise ConfigError(f"{store.name} has no champion yet: start it with `cl-runtime run`")
    record = store.ledger.read_version(number)
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise ConfigError(f"{out} is not an empty directory")
    try:
        out.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=out.parent, prefix=".export-") as temporary_directory:
            write_portable(store, record, staging_directory := Path(temporary_directory, "version"))
            report = _write_and_verify(staging_directory, store, record.checkpoint)
            staging_directory.replace(out)
    except OSError as error:
        raise ConfigError(f"cannot write {out}: {error}") from None
    return ExportResult(version=number, folder=out, **report)


def _write_and_verify(directory: Path, store: ModelStore, checkpoint: str) -> dict[str, Any]:
    config, snapshot = read_portable(directory)
    predictor, live = TorchPredictor(config, snapshot, "cpu"), None
    if config.features.live:
        if not (chain := IngestionStateReader(store.blobs).read_latest().live):
            raise ConfigError(f"the store has no live features for {config.name}")
        live = live_log.restore_live_features(store.blobs, config, chain)
        (directory / LIVE_FEATURES_FILE).write_bytes(live.create_snapshot())
    empty_examples = _make_empty_examples(config, live)
    reference_tensors = select_tensors(
        store.checkpoints.load(checkpoint, "reference/"), "reference/"
    )
    reference_examples = ReferenceSet(
        ragged.unflatten(reference_tensors), predictor.classes
    ).examples
    samples = [empty_examples[:1], empty_examples]
    samples += (
        [reference_examples[-_CHECKED_ROWS:]]
        if len(reference_examples) and not predictor.needs_repacking
        else []
    )
    expected = [predictor.predict(sample) for sample in samples]

    _write_program(predictor, empty_examples, directory / PROGRAM_FILE)
    loaded = Exported(directory).predictor
    actual = [loaded.predict(sample) for sample in samples]
    max_difference = max(float(np.abs(a - b).max()) for a, b in zip(actual, expected, strict=True))
    if not max_difference <= _TOLERANCE * max(np.abs(expected[-1]).max(), 1):
        raise ClError(f"the export's predictions differ from the version's by {max_difference:g}")
    _write_code(directory, predictor.config)
    rows = sum(map(len, samples))
    return {"checked_rows": rows, "largest_difference": max_difference, "live_features": bool(live)}


def _make_empty_examples(config: ModelConfig, live: LiveFeatures | None) -> Examples:
    rows = clean_records([{}] * 3, config)
    if live:
        values = pa.array(live.compute_values(rows).ravel())
        rows = rows.append_column(
            columns.LIVE, pa.FixedSizeListArray.from_arrays(values, live.width)
        )
    return pack_examples(rows, config)


def _write_program(predictor: TorchPredictor, examples: Examples, path: Path) -> None:
    predictor.model.cached = False  # The program must hold a frozen encoder too.
    inputs = predictor.inputs(examples)
    dynamic_axes = {
        name: {axis: torch.export.Dim.AUTO for axis, size in enumerate(t.shape) if size > 1}
        for name, t in inputs.items()
    }
    try:
        program = torch.export.export(predictor.model, (inputs,), dynamic_shapes=(dynamic_axes,))
    except Exception as error:
        raise ClError(f"torch.export cannot trace this model: {error}") from error
    program.example_inputs = None
    torch.export.save(program, path)


def _write_code(directory: Path, config: ModelConfig) -> None:
    """Copy this release's preprocessing code, so that the export is independent of upgrades."""
    for name, source in read_source_files().items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(source)
    (directory / "requirements.txt").write_text("\n".join(list_requirements(config)) + "\n")
