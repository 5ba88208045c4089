"""The `scaled` and `forecast` live values, which are fitted to labels from the other values."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.features.live import aggregation_inputs, live_values
from cl_runtime.features.live.decayed_aggregator import DecayedAggregator, EntryBatch
from cl_runtime.features.live.forecaster import Forecaster
from cl_runtime.features.live.online_regression import OnlineRegression
from cl_runtime.features.live.row_reader import LiveRows
from cl_runtime.features.live.running_sums import DecayRates, Timestamps
from cl_runtime.features.live.serialization import Arrays, add_prefix, select_prefix
from cl_runtime.tasks import get_task

_MAX_INPUTS = 96
_INPUT_KINDS = ("scaled", "slowness", "deviation", "sum", "count")
"""The kinds of value that the forecast reads after the label's estimates, by priority."""
_MAX_FACTOR = 10

Values = NDArray[np.float32]


class ForecastFeatures:
    """Fills live `values` from `labels`, which are the entries of the label aggregator."""

    def __init__(self, config: ModelConfig) -> None:
        live = config.features.live
        assert live
        names, task = live_values.list_value_names(config), get_task(config)
        (estimate,), self._has_label_units = task.create_aggregation().names, task.has_label_units
        self._longest_index = int(np.argmax(live.half_life_values))
        self.numeric_columns = config.initial_features.numeric[: live_values.MAX_FORECAST_NUMBERS]

        def find_indices(*kinds: str) -> list[int]:
            return [i for kind in kinds for i, name in enumerate(names) if name.startswith(kind)]

        # Column indices into `values`.
        self._estimates, self._scaled = (find_indices(estimate), find_indices("scaled"))
        self._key_means = (
            find_indices(f"{estimate}/")[self._longest_index :: len(live.half_life_values)]
            if self._scaled
            else []
        )
        self._inputs = find_indices(estimate, *_INPUT_KINDS)[
            : _MAX_INPUTS - len(self.numeric_columns)
        ]
        min_spreads = np.array(live_values.list_min_spreads(config))[self._inputs]
        min_spreads = np.concatenate([np.zeros(len(self.numeric_columns)), min_spreads])
        self._forecaster = Forecaster(
            OnlineRegression(config, min_spreads, len(self.numeric_columns)), len(min_spreads)
        )
        empty_entries = EntryBatch.empty(1, 2 + len(self._key_means))
        self._scale_aggregator = DecayedAggregator(
            DecayRates.from_config(live),
            aggregation_inputs.compute_weighted_labels,
            empty_entries,
            live.max_keys,
        )
        self.components: dict[str, DecayedAggregator | Forecaster] = {
            "expected": self._scale_aggregator,
            "forecaster": self._forecaster,
        }

    def fill_values(self, values: Values, rows: LiveRows, timestamps: Timestamps) -> None:
        self._fill_scaled(values, timestamps)
        self._fill_forecast(values, rows, timestamps)

    def build_delta(
        self, labels: EntryBatch, values: Values, rows: LiveRows, label_timestamps: Timestamps
    ) -> Arrays:
        """The delta for labels whose rows already have their `values`."""
        scale_entries = self._build_scale_entries(labels, values)
        return _to_delta(
            scale_entries, self._build_training_entries(labels, values, rows), label_timestamps
        )

    def apply_delta(self, delta: Arrays, now: float) -> None:
        if "until" in delta:
            self._scale_aggregator.add(EntryBatch(**select_prefix("expected", delta)), now)
            self._forecaster.add(
                EntryBatch(**select_prefix("forecaster", delta)), now, float(delta["until"])
            )

    def learn_and_fill(
        self,
        labels: EntryBatch,
        is_labelled: NDArray[np.bool_],
        values: Values,
        rows: LiveRows,
        timestamps: Timestamps,
        now: float,
    ) -> Arrays:
        """Learn `labels`, and fill the `values` of their rows in place. Returns the delta."""
        scale_entries = self._build_scale_entries(labels, values[is_labelled])
        self._scale_aggregator.add(scale_entries, now)
        self._fill_scaled(values, timestamps)
        training_entries = self._build_training_entries(
            labels, values[is_labelled], rows.take(is_labelled)
        )
        self._forecaster.add(training_entries, now, timestamps.real.max())
        self._fill_forecast(values, rows, timestamps)
        return _to_delta(scale_entries, training_entries, timestamps)

    def _build_scale_entries(self, labels: EntryBatch, values: Values) -> EntryBatch:
        """Each label, with its keys' long-run means as of its event time."""
        observations = np.hstack([labels.facts[:, :2], values[:, self._key_means]])
        has_estimate = values[:, self._estimates[0]] != 0 if self._scaled else slice(0)
        return EntryBatch(labels.moments, labels.keys[:, :1], observations).take(has_estimate)

    def _fill_scaled(self, values: Values, timestamps: Timestamps) -> None:
        """A key's long-run mean, times the ratio of recent labels to their keys' long-run means."""
        if not self._scaled:
            return
        sums = self._scale_aggregator.look_up(timestamps, np.zeros((len(timestamps), 1)))[:, 0]
        recent_sums = np.delete(sums, self._longest_index, axis=1).swapaxes(1, 2)
        level = np.abs(values[:, self._estimates[self._longest_index], None, None])
        prior = level * (0.03 * np.abs(recent_sums[:, :1]) + 0.01) + 1e-30
        factor = (np.abs(recent_sums[:, 1:2]) + prior) / (np.abs(recent_sums[:, 2:]) + prior)
        scaled = values[:, self._key_means, None] * factor.clip(1 / _MAX_FACTOR, _MAX_FACTOR)
        values[:, self._scaled] = scaled.reshape(len(values), -1)

    def _build_training_entries(
        self, labels: EntryBatch, values: Values, rows: LiveRows
    ) -> EntryBatch:
        """The forecaster's entries. It cannot retract labels, so negative weights are dropped."""
        (weight, label), offset = labels.facts.T[:2], self._compute_offset(values)
        inputs = values[:, self._inputs]
        observations = np.column_stack([rows.times, weight, offset, rows.numbers, inputs, label])
        usable = (weight > 0) & np.isfinite(offset) & ((offset != 0) | (not self._has_label_units))
        entries = EntryBatch(labels.moments, labels.keys[:, :0], observations.clip(-1e18, 1e18))
        return entries.take(usable)

    def _fill_forecast(self, values: Values, rows: LiveRows, timestamps: Timestamps) -> None:
        inputs = np.hstack([rows.numbers.clip(-1e18, 1e18), values[:, self._inputs]])
        values[:, -1] = self._compute_offset(values) + self._forecaster.predict(timestamps, inputs)

    def _compute_offset(self, values: Values) -> NDArray[Any]:
        return np.asarray(values[:, self._estimates].sum(1, np.float64) / len(self._estimates))


def _to_delta(
    scale_entries: EntryBatch, training_entries: EntryBatch, timestamps: Timestamps
) -> Arrays:
    delta = add_prefix("expected", scale_entries._asdict())
    delta |= add_prefix("forecaster", training_entries._asdict())
    return delta | {"until": np.asarray(timestamps.real.max())}
