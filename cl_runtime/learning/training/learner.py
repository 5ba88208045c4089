"""The PyTorch implementation of `Learner`. Its snapshots become challengers."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ClError, DataError
from cl_runtime.features.examples import Examples
from cl_runtime.learning.compute.context import DistributedContext, select_local_device
from cl_runtime.learning.inference.forward_pass import Forward, ForwardPass
from cl_runtime.learning.inference.predictor import build_model, select_tensors
from cl_runtime.learning.inference.reference_set import REFERENCE_ROWS, ReferenceSet
from cl_runtime.learning.initialization import checkpoint_config
from cl_runtime.learning.initialization.initial_weights import read_initial_weights
from cl_runtime.learning.initialization.weight_transfer import transfer_weights
from cl_runtime.learning.interfaces import Learner, Predictor, TrainingProgress
from cl_runtime.learning.model import Model, add_rows, find_heads, match_layout, to_array
from cl_runtime.learning.pins import BuildContext
from cl_runtime.learning.training import ragged
from cl_runtime.learning.training.averaging import WeightAverages
from cl_runtime.learning.training.batch_loader import BatchLoader
from cl_runtime.learning.training.replay import ReplayBuffer
from cl_runtime.learning.training.step_executor import StepExecutor, StepResult
from cl_runtime.policies.planning import round_planning
from cl_runtime.policies.planning.plans import FitPlan, TrainingPlan
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX, Snapshot
from cl_runtime.tasks import get_task

MAX_CLASSES = 10_000
_LARGE_SAMPLE_ROWS = 256
"""The number of rows on which a large model's quality is measured."""
_EARLY_STOPPING_PASSES = 5
"""Passes without improvement before early stopping. More are allowed if passes are short."""


class TorchLearner(Learner):
    """Trains a PyTorch `Model`, with replay, weight averaging and distillation."""

    reference: ReferenceSet

    def __init__(
        self,
        config: ModelConfig,
        snapshot: Snapshot | None = None,
        context: DistributedContext | None = None,
    ) -> None:
        snapshot = transfer_weights(config, snapshot or Snapshot({}, {}))
        config, tuned_meta = checkpoint_config.apply_tuned_settings(config, snapshot.meta)
        self._config, self._context = (
            config,
            context or DistributedContext(device=select_local_device(config)),
        )
        self._task = get_task(config)
        self._config_meta = checkpoint_config.dump_sections(config) | tuned_meta
        self._classes: tuple[str, ...] = tuple(snapshot.meta.get("classes", ()))
        self._number_count: int | None = snapshot.meta.get("numbers")
        self._seen_rows: int = snapshot.meta.get("seen", 0)
        self._initial_weights = (
            read_initial_weights(config)
            if config.model.start_from and self._number_count is None
            else None
        )
        self._classes = self._initial_weights.classes if self._initial_weights else self._classes
        self._replay = ReplayBuffer(
            config.training.replay_rows if config.training.replay != 0 else 0,
            ragged.unflatten(select_tensors(snapshot, "replay/")),
            self._seen_rows,
        )
        self.reference = ReferenceSet(
            ragged.unflatten(select_tensors(snapshot, "reference/")), self._classes
        )
        self._model: Model | None = None
        self._optimizers: list[torch.optim.Optimizer] = []
        self._averages = WeightAverages({}, 0)
        if self._number_count is not None:
            weights = select_tensors(snapshot, MODEL_PREFIX)
            model = self._build_model(self._number_count, weights)
            self._averages = WeightAverages(model.averaged(), snapshot.meta.get("steps", 0))
            model.restore(weights | select_tensors(snapshot, "unaveraged/"))
            self._restore_optimizers(select_tensors(snapshot, "optimizer/"))

    def train(
        self, examples: Examples, plan: TrainingPlan, teacher: Predictor | None = None
    ) -> TrainingProgress:
        if not len(examples):
            return TrainingProgress()
        generator, config = np.random.default_rng(plan.seed), self._config
        new, passes, trial_rows = self._register_classes(examples), plan.passes, 0
        if isinstance(plan, FitPlan) and not plan.epoch and config.retains_rows:
            self.reference = ReferenceSet.from_examples(
                new[-_LARGE_SAMPLE_ROWS:] if config.features.has_payloads else new
            )
        trial, split = None, len(new) * 4 // 5
        if passes > 1 and not config.training.epochs and not self._model:
            passes = min(passes, _EARLY_STOPPING_PASSES)
            if split >= 16:
                trial_learner = TorchLearner(config, context=self._context)
                trial, passes, trial_rows = trial_learner._search_pass_count(
                    new[:split], new[split:], plan
                )
        model = self._observe(new, plan)
        if trial:
            model.tried(trial, new[split:])
        replay_count = (
            0
            if isinstance(plan, FitPlan)
            else round_planning.count_replay_rows(config, len(new), self._seen_rows)
        )
        mixed = self._replay.append_sample(new, replay_count, generator)
        loader = BatchLoader(model, mixed, self._context, self._query_teacher(teacher, mixed))
        results = [self._train_pass(loader, plan, generator) for _ in range(passes)]
        is_applied = torch.stack([result.gradient_norm for result in results]).isfinite()
        step_count, skipped_steps = is_applied.numel(), int(is_applied.logical_not().sum())
        loss = self._sum_over_workers(results[-1].loss[is_applied[-1]].mean())
        # A skipped step's forward pass may still have changed a buffer, as batch norm does.
        has_diverged = skipped_steps and (2 * skipped_steps > step_count or _has_nan(model))
        if has_diverged or not math.isfinite(loss):
            raise ClError(f"the loss of round {plan.number} is not finite: lower learning_rate")
        self._replay.add(new, generator)
        self._seen_rows += len(new)
        reused = trial_rows + passes * len(mixed) - len(new)
        return TrainingProgress(loss, step_count, reused, skipped_steps)

    def predict(self, examples: Examples) -> NDArray[np.float64]:
        assert self._model
        with self._use_averaged_weights() as forward:
            return self._forward_pass.predict(forward, examples)

    def compute_quality_metrics(self, examples: Examples) -> dict[str, float]:
        """Metrics of the current weights on the reference set, and on the last `examples`."""
        row_count = _LARGE_SAMPLE_ROWS if self._config.features.has_payloads else REFERENCE_ROWS
        metrics: dict[str, float] = {}
        recent = self._register_classes(examples[-row_count:]) if len(examples) else examples
        for prefix, rows in (("old", self.reference.examples), ("new", recent)):
            if len(rows):
                values = self._task.compute_metrics(self.predict(rows), rows.label, rows.weight)
                metrics |= {f"{prefix}_{name}": value for name, value in values.items()}
        return metrics

    def snapshot(self) -> Snapshot:
        replay = {name: array.copy() for name, array in self._replay.tensors.items()}
        tensors = {f"replay/{k}": v for k, v in ragged.flatten(replay).items()}
        tensors |= {f"reference/{k}": v for k, v in ragged.flatten(self.reference.tensors).items()}
        if self._model:
            tensors |= {MODEL_PREFIX + k: v for k, v in self._model.arrays().items()}
        for name, average in self._averages.tensors.items():
            tensors[f"unaveraged/{name}"] = tensors[MODEL_PREFIX + name]
            tensors[MODEL_PREFIX + name] = to_array(average)
        for number, optimizer in enumerate(self._optimizers):
            for index, state in optimizer.state_dict()["state"].items():
                tensors |= {
                    f"optimizer/{number}/{index}/{k}": to_array(v) for k, v in state.items()
                }
        meta = {"classes": list(self._classes), "numbers": self._number_count} | self._config_meta
        return Snapshot(tensors, meta | {"seen": self._seen_rows, "steps": self._averages.steps})

    def _observe(self, examples: Examples, plan: TrainingPlan) -> Model:
        model = self._model or self._build_model(examples.inputs["numbers"].shape[1], {})
        self._context.set_seed(plan.seed + self._context.rank)
        for head in self._heads:
            head.observe(examples)
        model.observe(examples)
        self._grow_optimizers()
        for group in (group for optimizer in self._optimizers for group in optimizer.param_groups):
            initial = group.setdefault("initial_lr", group["lr"])
            group["lr"] = initial * round_planning.compute_learning_rate_factor(self._seen_rows)
        if not self._averages.steps:
            self._averages = WeightAverages(model.averaged(), 0)
        self._averages.grow()
        return model

    def _query_teacher(self, teacher: Predictor | None, examples: Examples) -> NDArray[Any] | None:
        if not (teacher and self._config.training.distill) or teacher.needs_repacking:
            return None
        predicted = teacher.predict(examples).astype(np.float32)
        return self._task.reindex_predictions(predicted, teacher.classes, self._classes, np.nan)

    def _train_pass(
        self, loader: BatchLoader, plan: TrainingPlan, generator: np.random.Generator
    ) -> StepResult:
        """Train on the rows once. Returns the results of all steps, stacked."""
        row_count, results = len(loader.examples), []
        steps = np.array_split(
            generator.permutation(row_count),
            round_planning.count_steps(self._config, row_count, isinstance(plan, FitPlan)),
        )
        for batch in loader.iterate_batches(steps):
            results.append(self._step_executor.run_step(batch))
            self._averages.update()
        return StepResult(*map(torch.stack, zip(*results, strict=True)))

    @contextmanager
    def _use_averaged_weights(self) -> Iterator[Forward]:
        """The forward pass of the version that a snapshot would make now."""
        model = self._model
        assert model
        model.eval()
        try:
            with torch.no_grad():
                yield lambda x: torch.func.functional_call(model, self._averages.tensors, (x,))
        finally:
            model.train()

    def _search_pass_count(
        self, training: Examples, validation: Examples, plan: TrainingPlan
    ) -> tuple[Model, int, int]:
        """Find the number of passes over `training` that minimizes the loss on `validation`.

        Returns the model after those passes, their number, and the rows trained in the search.
        """
        model, generator = self._observe(training, plan), np.random.default_rng(plan.seed)
        training_loader, validation_loader = (
            BatchLoader(model, part, self._context) for part in (training, validation)
        )
        best_loss, best_passes, best_weights = math.inf, 1, model.arrays()
        for pass_count in range(1, plan.passes + 1):
            self._train_pass(training_loader, plan, generator)
            [batch] = validation_loader.iterate_batches([np.arange(len(validation))])
            with self._use_averaged_weights() as forward:
                losses = model.loss(forward(batch.inputs), batch.label)
            if (loss := self._sum_over_workers(losses.float() @ batch.weight)) < best_loss:
                averages = {name: to_array(v) for name, v in self._averages.tensors.items()}
                best_loss, best_passes, best_weights = loss, pass_count, model.arrays() | averages
            elif pass_count >= best_passes + max(_EARLY_STOPPING_PASSES, plan.passes // 3):
                break
        model.restore(best_weights)
        return model, best_passes, len(training) * pass_count

    def _sum_over_workers(self, value: torch.Tensor) -> float:
        """The sum of `value` over all workers, so that they take the same branches."""
        if self._context.world_size > 1:
            torch.distributed.all_reduce(value)
        return float(value)

    def _build_model(self, number_count: int, saved: dict[str, NDArray[Any]]) -> Model:
        self._context.set_seed(self._config.training.seed)
        self._number_count = number_count
        self._model = build_model(
            self._config, number_count, BuildContext(self._context.device, saved)
        )
        if self._initial_weights:
            self._initial_weights.apply(self._model)
        self._initial_weights, self._heads = None, find_heads(self._model)
        self._optimizers = self._model.optimizers()
        self._step_executor = StepExecutor(self._model, self._optimizers, self._context)
        self._forward_pass = ForwardPass(self._model, self._context.device)
        return self._model

    def _restore_optimizers(self, tensors: dict[str, NDArray[Any]]) -> None:
        states = [optimizer.state_dict() for optimizer in self._optimizers]
        for name, array in tensors.items():
            number, index, key = name.split("/")
            states[int(number)]["state"].setdefault(int(index), {})[key] = torch.tensor(array)
        for optimizer, state in zip(self._optimizers, states, strict=True):
            optimizer.load_state_dict(state)
            # A fused optimizer pairs elements by their offset in memory.
            for parameter, values in optimizer.state.items():
                values.update({key: match_layout(x, parameter) for key, x in values.items()})

    def _grow_optimizers(self) -> None:
        for optimizer in self._optimizers:
            for parameter, state in optimizer.state.items():
                for tensor in state.values():
                    if tensor.dim():
                        add_rows(tensor, len(parameter))

    def _register_classes(self, examples: Examples) -> Examples:
        present = self._task.find_classes(examples.label, examples.classes)
        classes = tuple(dict.fromkeys((*self._classes, *sorted(present))))
        if len(classes) > MAX_CLASSES:
            raise DataError(f"{self._config.label.column} has more than {MAX_CLASSES:,} classes")
        self._classes = classes
        label = self._task.reindex_labels(examples.label, examples.classes, classes)
        return replace(examples, label=label, classes=classes)


def _has_nan(model: Model) -> bool:
    return any(tensor.isnan().any() for tensor in model.saved().values())
