"""The built-in model for tables."""

from itertools import pairwise
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from cl_runtime.config.model import ModelConfig
from cl_runtime.features.examples import Examples
from cl_runtime.features.live.live_values import has_forecast, list_min_spreads
from cl_runtime.learning.model import Inputs, Model, add_rows
from cl_runtime.learning.models.embeddings import Embeddings
from cl_runtime.learning.models.ensemble_weight import EnsembleWeight
from cl_runtime.learning.models.linear import MAX_INPUTS, BayesianLinear
from cl_runtime.learning.models.statistics import RunningStatistics, standardize_values
from cl_runtime.learning.training.optimizers import AdamW, Muon, RowOptimizer
from cl_runtime.tasks import get_task

_SOFT_LIMIT = 3.0
"""The hidden layers' inputs saturate at this many standard deviations, which bounds drift."""
_MATRIX_RATE, _SKIP_RATE, _EMBEDDING_RATE = 1.5, 3, 80
"""As multiples of the learning rate."""
_MATRIX_DECAY = 0.02
"""As a multiple of the weight decay."""
_FIRST_FIT_ROWS, _FIT_ROWS, _ENSEMBLE_ROWS = 16_384, 4096, 2048
"""The linear model's sample sizes: for the first round, later rounds and ensemble weights."""
_MAX_SAMPLE_OUTPUTS = 1 << 19
_PRIOR_PRECISION, _FORECAST_PRIOR_PRECISION = 4.0, 24.0
"""The precision of the prior that a component's ensemble weight is 0."""
_EXTRAPOLATION_RANGE = 4.0, 6.0
"""Between these deviations of the forecast, in label spreads, the output moves to the forecast."""


class TabularModel(Model):
    """Standardized numbers, missing flags and embeddings, into a network with a gated first layer.

    A separate Bayesian linear model learns from the numbers. The output blends the live forecast,
    the linear model and the network, in that order, with weights that are fitted on new rows.
    """

    def __init__(self, config: ModelConfig, number_count: int) -> None:
        super().__init__(config)
        features, network = config.features, config.model
        self._task, live = get_task(config), list_min_spreads(config)
        self._static_count = number_count - len(live)
        self._min_spreads = np.concatenate([np.zeros(self._static_count), live])
        self._has_forecast = has_forecast(config)
        self.numbers = RunningStatistics(number_count)
        self.label = RunningStatistics(1, rounding=1e-13)
        self.embeddings = Embeddings(network.embedding_width, network.buckets)
        embedded_count = len(features.categorical) + len(features.id_lists)
        embedded_width = embedded_count * network.embedding_width
        widths = (number_count + self._static_count + embedded_width, *network.hidden)
        self.layers = nn.ModuleList(
            nn.Linear(a, b if i else 2 * b) for i, (a, b) in enumerate(pairwise(widths))
        )
        self.head = nn.Linear(widths[-1], 1)
        self.skip = nn.Parameter(torch.zeros(1, widths[0]))
        supports_linear = 0 < number_count <= MAX_INPUTS and not features.has_payloads
        approximation = self._task.create_approximation() if supports_linear else None
        self.linear = (
            BayesianLinear(approximation, number_count, self._static_count)
            if approximation
            else None
        )
        precisions = [_FORECAST_PRIOR_PRECISION] * 2 if self._has_forecast else [_PRIOR_PRECISION]
        self._ensemble_weights = (
            [EnsembleWeight(approximation, p) for p in precisions] if approximation else []
        )
        self.shares = nn.ModuleList(self._ensemble_weights)
        with torch.no_grad():
            self.head.weight.zero_()
            self.head.bias.zero_()
            # A column that was never missing in training must not shift predictions when it is.
            first_layer = [*self.layers, self.head][0]
            first_layer.weight[:, number_count : number_count + self._static_count] = 0

    def observe(self, examples: Examples) -> None:
        is_first = not self.label.total.item()
        if not is_first:
            self.tried(self, examples)
        self.numbers.update(examples.inputs["numbers"], examples.weight)
        self.label.update(examples.label[:, None], examples.weight)
        self.embeddings.observe(examples.inputs["categories"])
        self.embeddings.observe(examples.inputs["id_lists"])
        for parameter in (self.head.weight, self.head.bias, self.skip):
            add_rows(parameter, self._task.count_outputs(examples.classes))
        if (
            is_first
            and not self._task.has_label_units
            and (prior := self._compute_prior(len(examples))).any()
        ):
            start = self.skip.new_tensor(prior)
            self.skip.data[0, : len(start) - 1], self.head.bias.data[0] = start[:-1], start[-1]
        if self.linear:
            self.linear.grow(len(self.skip))
            rows = _sample_rows(examples, _FIRST_FIT_ROWS if is_first else _FIT_ROWS)
            centres, spreads = self._get_input_moments()
            centre, spread = self._get_label_moments()
            frame = np.array([[*centres, 0, centre], [*spreads, 1, spread]])
            numbers = np.nan_to_num(self._standardize_inputs(rows))
            targets, prior = self._compute_targets(rows), self._compute_prior(len(examples))
            retained_fraction = self.linear.fit(numbers, targets, rows.weight, prior, frame)
            for ensemble_weight in self._ensemble_weights:
                ensemble_weight.evidence.mul_(retained_fraction)

    @torch.no_grad()
    def tried(self, trial: Self, unseen: Examples) -> None:
        if self.linear and self.config.training.distill:
            self._ensemble_weights[-1].value.fill_(1)  # Only the network is distilled.
        elif self.linear and trial.linear:
            rows = _sample_rows(unseen, _ENSEMBLE_ROWS)
            inputs = {k: v.to(trial.skip.device) for k, v in trial.inputs(rows).items()}
            outputs = torch.stack(trial._run_components(inputs)).cpu().double().numpy()
            # Rows of a class that the trial does not know have no target.
            target = trial._compute_targets(rows)
            known = ~np.isnan(target[:, 0])
            if known.any():
                blend, *parts = outputs[:, known]
                target, error = target[known], self.linear.error.item()
                effective_rows = self.linear.compute_effective_rows(rows.weight[known])
                for ensemble_weight, part in zip(self._ensemble_weights, parts, strict=True):
                    blend = ensemble_weight.update_weight(
                        blend, part, target, effective_rows, error
                    )

    def _compute_prior(self, row_count: int) -> NDArray[np.float64]:
        """The prior mean of the weights and bias, which reproduces the live forecast, if any."""
        prior, (centre, unit) = np.zeros(len(self._min_spreads) + 1), self._get_label_moments()
        if self._has_forecast:
            centres, spreads = self._get_input_moments()
            prior[-2:] = spreads[-1] / unit, (centres[-1] - centre) / unit
        else:
            prior[-1] = self._task.estimate_bias(self.label.mean.item(), row_count)
        return prior

    def _get_input_moments(self) -> tuple[NDArray[Any], NDArray[Any]]:
        centres, spreads = self.numbers.get_moments()
        return centres, np.maximum(spreads, self._min_spreads)

    def _get_label_moments(self) -> tuple[float, float]:
        """The centre and spread by which outputs are standardized."""
        if not self._task.has_label_units:
            return 0, 1
        centre, spread = self.label.get_moments()
        return centre.item(), spread.item()

    def _standardize_inputs(self, examples: Examples) -> NDArray[Any]:
        return standardize_values(examples.inputs["numbers"], *self._get_input_moments())

    def _compute_targets(self, examples: Examples) -> NDArray[np.float64]:
        target = self._task.to_targets(examples.label, len(self.skip))
        centre, spread = self._get_label_moments()
        return ((target - centre) / spread).clip(-100, 100)

    def inputs(self, examples: Examples) -> Inputs:
        numbers = self._standardize_inputs(examples)
        missing = np.isnan(numbers)
        np.putmask(numbers, missing, 0)
        flags = missing[:, : self._static_count].astype(np.float32)
        arrays = {"numbers": numbers, "missing": flags}
        if self._has_forecast:
            centre, spread = self._get_label_moments()
            forecast = examples.inputs["numbers"][:, -1:]
            forecast = np.where(missing[:, -1:], self.numbers.mean[-1].item(), forecast)
            arrays["forecast"] = (forecast - centre) / spread
        for name in ("categories", "id_lists"):
            if examples.inputs[name].shape[1]:
                arrays[name] = self.embeddings.get_row_indices(examples.inputs[name])
        return {name: torch.from_numpy(array) for name, array in arrays.items()}

    def forward(self, inputs: Inputs) -> Tensor:
        if self.training or not self.linear:
            return self._run_network(inputs)
        blend, *parts = self._run_components(inputs)
        for ensemble_weight, part in zip(self._ensemble_weights, parts, strict=True):
            blend = ensemble_weight(blend, part)
        if self._has_forecast and self._task.has_label_units:
            near, far = _EXTRAPOLATION_RANGE
            extrapolation = (inputs["forecast"].abs() - near) / (far - near)
            blend = torch.lerp(blend, inputs["forecast"], extrapolation.clamp(0, 1))
        return blend

    def _run_components(self, inputs: Inputs) -> list[Tensor]:
        """The outputs to blend: the forecast if any, the linear model's and the network's."""
        assert self.linear
        forecast = [inputs["forecast"]] if self._has_forecast else []
        return [*forecast, self.linear(inputs["numbers"]), self._run_network(inputs)]

    def _run_network(self, inputs: Inputs) -> Tensor:
        numbers = inputs["numbers"]
        saturated = numbers / numbers.abs().div_(_SOFT_LIMIT).add_(1)
        parts = [saturated, inputs["missing"]]
        if (rows := inputs.get("categories")) is not None:
            parts.append(self.embeddings(rows).flatten(1))
        if (rows := inputs.get("id_lists")) is not None:
            lengths = (rows > 0).sum(2, keepdim=True).clamp(min=1)
            parts.append((self.embeddings(rows).sum(2) / lengths).flatten(1))
        linear = hidden = torch.cat(parts, 1)
        if self._task.has_label_units:  # A regression may extrapolate linearly.
            linear = torch.cat([numbers, *parts[1:]], 1)
        for i, layer in enumerate(self.layers):
            hidden = layer(hidden)
            if i:
                hidden = functional.silu(hidden)
            else:
                gates, values = hidden.chunk(2, 1)
                hidden = functional.silu(gates) * values
        return torch.addmm(self.head(hidden), linear, self.skip.T)

    def loss(self, outputs: Tensor, label: Tensor) -> Tensor:
        if not self._task.has_label_units:
            return self._task.compute_training_loss(outputs, label)
        centre, spread = self._get_label_moments()
        target = ((label - centre) / spread).clamp(-100, 100)
        return self._task.compute_standardized_loss(outputs, target)

    def predictions(self, outputs: Tensor) -> Tensor:
        if self._task.has_label_units:
            centre, spread = self._get_label_moments()
            outputs = outputs * spread + centre
        return self._task.to_predictions(outputs)

    def optimizers(self) -> list[torch.optim.Optimizer]:
        rate, decay = self.config.training.learning_rate, self.config.training.weight_decay
        matrices, biases = ([getattr(x, n) for x in self.layers] for n in ("weight", "bias"))
        groups = [
            {"params": [*biases, self.head.weight], "weight_decay": decay},
            {"params": [self.skip, self.head.bias], "weight_decay": 0, "lr": _SKIP_RATE * rate},
        ]
        return [
            AdamW(groups, rate, fused=True),
            Muon(matrices, _MATRIX_RATE * rate, _MATRIX_DECAY * decay),
            RowOptimizer([self.embeddings.weight], _EMBEDDING_RATE * rate),
        ]

    def averaged(self) -> dict[str, Tensor]:
        """Not the embeddings: a step would then change every row of the table."""
        return {k: v for k, v in self.named_parameters() if v is not self.embeddings.weight}


def _sample_rows(examples: Examples, max_rows: int) -> Examples:
    max_rows = min(max_rows, _MAX_SAMPLE_OUTPUTS // max(len(examples.classes), 1))
    return examples[:: -(-len(examples) // max_rows)]
