"""Weight transfer: after a config change, the new model reuses each compatible tensor."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.learning.inference.predictor import build_model, select_tensors
from cl_runtime.learning.initialization.checkpoint_config import get_checkpoint_config
from cl_runtime.learning.model import find_heads
from cl_runtime.learning.models.tabular import TabularModel
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from cl_runtime.tasks import get_task

Tensors = dict[str, NDArray[Any]]
_Name = tuple[str | int, ...]


def transfer_weights(config: ModelConfig, snapshot: Snapshot) -> Snapshot:
    """`snapshot` itself, or its transferable tensors if `features` or `model` has changed."""
    old_config, meta = get_checkpoint_config(config, snapshot.meta), snapshot.meta
    if old_config is config or meta.get("numbers") is None:
        return snapshot
    live_count = meta["numbers"] - len(_list_static_numbers(old_config))
    number_count = len(_list_static_numbers(config)) + live_count
    torch.manual_seed(config.training.seed)
    model, old = build_model(config, number_count), select_tensors(snapshot, MODEL_PREFIX)
    output_count = get_task(config).count_outputs(tuple(meta["classes"]))
    for head in find_heads(model):
        head.grow(output_count)
    if any(
        k.endswith("/revision") and not np.array_equal(v, old.get(k, ()))
        for k, v in model.pins.items()
    ):
        old = {}  # Weights trained on another pretrained base do not transfer.
    new = model.arrays()
    if isinstance(model, TabularModel) and "skip" in old:
        _remap_tabular(old, new, old_config, config, live_count, output_count)
    new |= {name: old[name] for name in new if name in old and old[name].shape == new[name].shape}
    new |= model.pins
    new_meta = {"classes": meta["classes"], "numbers": number_count}
    return Snapshot({MODEL_PREFIX + name: array for name, array in new.items()}, new_meta)


def _remap_tabular(
    old: Tensors,
    new: Tensors,
    old_config: ModelConfig,
    config: ModelConfig,
    live_count: int,
    output_count: int,
) -> None:
    """Resize the `new` tensors like the `old`, and reorder the `old` to the new inputs."""
    for name in ("head.weight", "head.bias", "skip"):
        new[name] = np.zeros((output_count, *new[name].shape[1:]), new[name].dtype)
    new_network, old_network = config.model, old_config.model
    for name in ("embeddings.weight", "embeddings.buckets"):
        table = old.pop(name)
        if len({(n.embedding_width, n.buckets) for n in (old_network, new_network)}) == 1:
            new[name] = table
    old_numbers, old_names = _list_input_names(old_config, live_count)
    new_numbers, new_names = _list_input_names(config, live_count)
    for name in (name for name in new if name.startswith("numbers.")):
        old[name] = _copy_by_name(old[name], old_numbers, new[name], new_numbers)
    if "linear.gram" in old and "linear.gram" in new:
        _remap_linear(old, new, old_numbers, new_numbers)
    for name in ("skip", "layers.0.weight" if new_network.hidden else "head.weight"):
        is_compatible = name in old and old[name].shape == (len(new[name]), len(old_names))
        if is_compatible and (name != "head.weight" or not old_network.hidden):
            # A new category's embeddings are zero. With zero weights too, neither gets a gradient.
            new[name][:, [input_name[0] != "embedding" for input_name in new_names]] = 0
            old[name] = _copy_by_name(old[name], old_names, new[name], new_names)
        else:
            old.pop(name, None)


def _remap_linear(
    old: Tensors, new: Tensors, old_names: list[_Name], new_names: list[_Name]
) -> None:
    old_static = old_names[: len(old["linear.roughness"])]
    new_static = new_names[: len(new["linear.roughness"])]
    targets = [("target", i) for i in range(len(old["linear.weight"]))]
    old_names, new_names = [*old_names, ("bias",)], [*new_names, ("bias",)]
    new["linear.weight"] = np.zeros((len(targets), len(new_names)))
    for name, old_columns, new_columns in (
        ("linear.weight", old_names, new_names),
        ("linear.precision", old_names, new_names),
        ("linear.frame", old_names + targets[:1], new_names + targets[:1]),
        ("linear.roughness", old_static, new_static),
    ):
        old[name] = _copy_by_name(old[name], old_columns, new[name], new_columns)
    for name in ("linear.gram", "linear.recent"):
        columns = np.zeros((len(old[name]), len(new_names)))
        columns = _copy_by_name(old[name], old_names, columns, new_names)
        new[name] = np.zeros((len(new_names + targets), len(new_names)))
        old[name] = _copy_by_name(
            columns.T, old_names + targets, new[name].T, new_names + targets
        ).T


def _copy_by_name(
    old: NDArray[Any], old_names: list[_Name], new: NDArray[Any], new_names: list[_Name]
) -> Any:
    """Copy columns of `old` into `new`, matched by name."""
    old_indices = {name: i for i, name in enumerate(old_names)}
    shared_indices = [i for i, name in enumerate(new_names) if name in old_indices]
    new[..., shared_indices] = old[..., [old_indices[new_names[i]] for i in shared_indices]]
    return new


def _list_static_numbers(config: ModelConfig) -> list[_Name]:
    features = config.features
    vectors = [("vector", c, i) for c, width in features.vectors.items() for i in range(width)]
    return [*(("number", column) for column in features.numeric), *vectors]


def _list_input_names(config: ModelConfig, live_count: int) -> tuple[list[_Name], list[_Name]]:
    """Names for an example's numbers, and for the inputs of `TabularModel`'s first layer."""
    features, width = config.features, config.model.embedding_width
    static = _list_static_numbers(config)
    numbers: list[_Name] = [*static, *(("live", i) for i in range(live_count))]
    embedded = [
        ("embedding", kind, column, width, i)
        for kind, columns in enumerate((features.categorical, features.id_lists))
        for column in columns
        for i in range(width)
    ]
    return numbers, [*numbers, *(("missing", *name) for name in static), *embedded]
