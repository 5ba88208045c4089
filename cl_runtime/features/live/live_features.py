"""Live features: point-in-time decayed aggregates of labels and events."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.errors import ConfigError
from cl_runtime.features.examples import to_float_array, to_float_matrix
from cl_runtime.features.live import aggregation_inputs, live_values
from cl_runtime.features.live.decayed_aggregator import DecayedAggregator, EntryBatch
from cl_runtime.features.live.forecast_features import ForecastFeatures
from cl_runtime.features.live.forecaster import Forecaster
from cl_runtime.features.live.row_reader import LiveRowReader, LiveRows, read_numeric_columns
from cl_runtime.features.live.running_sums import DecayRates, Floats, Timestamps
from cl_runtime.features.live.serialization import (
    Arrays,
    add_prefix,
    decode_arrays,
    encode_arrays,
    select_prefix,
)
from cl_runtime.tasks import get_task

_REQUEST_TIEBREAK = 1e17j
"""Orders a request after every row of the same time."""
_LABEL_TIEBREAK = 1e18j
"""Orders a label after the requests of the same time: they see only strictly earlier labels."""
_BLOCK_ROWS, _MIN_DEDUPLICATED_ROWS = 32_768, 16


class LiveFeatures:
    """The state of a model's live features. One thread may write while others read.

    `update` and `attach_values` return a delta. A copy that passes the same deltas to
    `apply_delta`, in order, has the same state.
    """

    def __init__(self, config: ModelConfig, snapshot: bytes | None = None) -> None:
        live = config.features.live
        if live is None:
            raise ConfigError("features.live is not set")
        self._config, self._live = config, live
        self.names = live_values.list_value_names(config)
        self.width = len(self.names)
        self._numeric = config.initial_features.numeric[: live_values.MAX_DEVIATIONS]
        self._longest_index = int(np.argmax(live.half_life_values))
        self._row_count, self._now = 0, 0.0

        key_count = 1 + len(live.by)
        self._aggregation = get_task(config).create_aggregation()
        self._has_delay = live_values.tracks_label_delay(config)
        layouts: dict[str, Any] = {
            "labels": (live, self._aggregation.compute_increments, key_count, 1 + self._has_delay),
            "events": (live, aggregation_inputs.compute_weighted_sums, key_count, len(live.sums)),
            "means": (
                live.interpolate_half_lives(),
                aggregation_inputs.compute_weighted_moments,
                1,
                len(self._numeric),
            ),
        }
        self._aggregators = {
            name: DecayedAggregator(
                DecayRates.from_config(settings),
                function,
                EntryBatch.empty(keys, 1 + values),
                live.max_keys,
            )
            for name, (settings, function, keys, values) in layouts.items()
        }
        self._forecasts = ForecastFeatures(config) if live_values.has_forecast(config) else None
        numeric = self._forecasts.numeric_columns if self._forecasts else self._numeric
        self._reader = LiveRowReader(config, live.by, numeric)
        self._components: dict[str, DecayedAggregator | Forecaster] = dict(self._aggregators)
        if self._forecasts:
            self._components |= self._forecasts.components
        if snapshot is not None:
            self._load_snapshot(decode_arrays(snapshot))

    def compute_values(self, rows: pa.Table) -> NDArray[np.float32]:
        """(rows, width), as of each row's event time, or the latest time if it has none."""
        batch = self._read_rows(rows)
        timestamps = np.asarray(batch.times + _REQUEST_TIEBREAK, np.complex128)
        values = self._compute_aggregates(batch, timestamps)
        if self._forecasts and len(rows):
            self._forecasts.fill_values(values, batch, timestamps)
        return values

    def update(self, events: pa.Table | None = None, labels: pa.Table | None = None) -> bytes:
        """Aggregate served rows (`events`) and labelled rows (`labels`). Returns the delta.

        To retract a label, pass its row again with the weight negated.
        """
        delta: Arrays = {}
        row_count, now = self._row_count, self._now
        if labels is not None and len(labels):
            batch = self._read_rows(labels)
            label_times = self._get_label_times(labels, self._get_timestamps(batch, row_count))
            entries, usable = self._build_label_entries(labels, batch, label_times)
            delta |= add_prefix("labels", entries._asdict())
            if self._forecasts:
                has_values = columns.LIVE in labels.column_names
                values = (
                    to_float_matrix(labels[columns.LIVE], self.width)
                    if has_values
                    else self.compute_values(labels)
                )
                delta |= self._forecasts.build_delta(
                    entries, values[usable], batch.take(usable), label_times
                )
            row_count, now = row_count + len(labels), _estimate_watermark(label_times.real)
        if events is not None and len(events):
            batch = self._read_rows(events)
            delta |= self._build_event_entries(
                events, batch, self._get_timestamps(batch, row_count)
            )
            row_count, now = row_count + len(events), _estimate_watermark(batch.times)
        encoded = encode_arrays(delta | {"clock": np.array([row_count, now])})
        self.apply_delta(encoded)
        return encoded

    def apply_delta(self, delta: bytes) -> None:
        self._add_entries(arrays := decode_arrays(delta))
        if self._forecasts:
            self._forecasts.apply_delta(arrays, self._now)
        self._compact()

    def attach_values(
        self, rows: pa.Table, served_values: NDArray[np.float32] | None = None
    ) -> tuple[pa.Table, bytes]:
        """Aggregate labelled rows. Returns them with their values in column `LIVE`, and the delta.

        `served_values` holds the values of leading rows whose events are already aggregated. Only
        their labels are added.
        """
        batch = self._read_rows(rows)
        new = slice(0 if served_values is None else len(served_values), None)
        timestamps = self._get_timestamps(batch, self._row_count)
        label_times = self._get_label_times(rows, timestamps)
        # A stream record includes its label, so its event is not visible before the label time.
        event_times = label_times if self._config.data.stream else timestamps
        is_label_order = np.sum(np.diff(label_times.real) < 0) < np.sum(np.diff(batch.times) < 0)
        times = label_times.real if is_label_order else batch.times
        now = _estimate_watermark(times) if len(rows) else self._now
        entries, usable = self._build_label_entries(rows, batch, label_times)
        delta = add_prefix("labels", entries._asdict())
        delta |= self._build_event_entries(rows[new], batch.take(new), event_times[new])
        delta["clock"] = np.array([self._row_count + len(rows), now])
        self._add_entries(delta)
        values = self._compute_aggregates(batch.take(new), timestamps[new])
        if served_values is not None:
            values = np.concatenate([served_values, values])
        if self._forecasts and len(rows):
            delta |= self._forecasts.learn_and_fill(entries, usable, values, batch, timestamps, now)
        self._compact()
        live_column = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), self.width)
        if columns.LIVE in rows.column_names:
            rows = rows.drop_columns(columns.LIVE)
        return rows.append_column(columns.LIVE, live_column), encode_arrays(delta)

    def create_snapshot(self) -> bytes:
        arrays: Arrays = {
            "names": np.array(self.names),
            "clock": np.array([self._row_count, self._now]),
        }
        for name, component in self._components.items():
            arrays |= add_prefix(name, component.to_arrays())
        return encode_arrays(arrays)

    def _load_snapshot(self, arrays: Arrays) -> None:
        if tuple(arrays["names"]) != self.names:
            raise ConfigError("the stored live features were built with other features or label")
        self._row_count, self._now = int(arrays["clock"][0]), float(arrays["clock"][1])
        for name, component in self._components.items():
            component.load_arrays(select_prefix(name, arrays))

    def _add_entries(self, delta: Arrays) -> None:
        self._row_count, self._now = int(delta["clock"][0]), float(delta["clock"][1])
        for name, aggregator in self._aggregators.items():
            if arrays := select_prefix(name, delta):
                aggregator.add(EntryBatch(**arrays), self._now)

    def _compact(self) -> None:
        for component in self._components.values():
            component.compact()

    def _compute_aggregates(self, batch: LiveRows, timestamps: Timestamps) -> NDArray[np.float32]:
        """The values from the aggregators. `ForecastFeatures.fill_values` sets the others."""
        labels, events, means = self._aggregators.values()
        out = np.empty((len(timestamps), self.width), np.float32)
        for start in range(0, len(out), 4096):
            chunk = slice(start, start + 4096)
            times, keys, inverse = timestamps[chunk], batch.keys[chunk], None
            if len(times) > _MIN_DEDUPLICATED_ROWS and (times == times[0]).all():
                # The rows share a timestamp, so look up each key once.
                unique_keys, inverse = np.unique(keys, return_inverse=True)
                times, keys = times[:1], unique_keys[None]
            sums = labels.look_up(times, keys), events.look_up(times, keys)
            blocks = live_values.compute_keyed_values(
                self._aggregation, self._has_delay, self._longest_index, *sums
            )
            if inverse is not None:
                blocks = [block[0].take(inverse, axis=0) for block in blocks]
            overall = means.look_up(times, keys[:, :1])[:, 0]
            numbers = batch.numbers[chunk, None, : len(self._numeric)]
            blocks.append(live_values.compute_deviations(self._longest_index, overall, numbers))
            blocks = [block.reshape(len(block), -1) for block in blocks]
            np.concatenate(blocks, axis=1, out=out[chunk, : sum(b.shape[1] for b in blocks)])
        return out

    def _read_rows(self, rows: pa.Table) -> LiveRows:
        return self._reader.read(rows, self._now)

    @staticmethod
    def _get_timestamps(batch: LiveRows, row_count: int) -> Timestamps:
        return batch.times + 1j * np.arange(row_count, row_count + len(batch.times))

    def _get_label_times(self, rows: pa.Table, timestamps: Timestamps) -> Timestamps:
        """When each label becomes visible: at its label time, but never before its event."""
        if not self._config.data.event_time:
            return timestamps
        times = to_float_array(rows[columns.LABEL_TIME]).clip(-1e17, 1e17)
        return np.where(
            np.isnan(times), timestamps, np.fmax(times, timestamps.real) + _LABEL_TIEBREAK
        )

    def _build_label_entries(
        self, rows: pa.Table, batch: LiveRows, timestamps: Timestamps
    ) -> tuple[EntryBatch, NDArray[np.bool_]]:
        """The entries of the usable labels, and the mask of their rows."""
        column = rows[columns.LABEL]
        label = self._aggregation.encode_labels(column)
        usable = _is_valid(rows) & np.asarray(column.is_valid()) & np.isfinite(label)
        if columns.QUARANTINED in rows.column_names:
            usable &= ~np.asarray(rows[columns.QUARANTINED].fill_null(False))
        log_delays = [np.log1p(timestamps.real - batch.times)] if self._has_delay else []
        observations = np.column_stack([to_float_array(rows[columns.WEIGHT]), label, *log_delays])
        return EntryBatch(timestamps, batch.keys, observations).take(usable), usable

    def _build_event_entries(
        self, rows: pa.Table, batch: LiveRows, timestamps: Timestamps
    ) -> Arrays:
        weight, is_valid = to_float_array(rows[columns.WEIGHT])[:, None], _is_valid(rows)
        summands = read_numeric_columns(rows, self._live.sums)
        events = EntryBatch(timestamps, batch.keys, np.hstack([weight, summands]))
        numbers = batch.numbers[:, : len(self._numeric)]
        means = EntryBatch(timestamps, batch.keys[:, :1], np.hstack([weight, numbers]))
        arrays = add_prefix("events", events.take(is_valid)._asdict())
        return arrays | (
            add_prefix("means", means.take(is_valid)._asdict()) if self._numeric else {}
        )


def argsort_by_event_time(rows: pa.Table) -> NDArray[np.intp]:
    """The indices that sort `rows` stably by event time, with missing times last."""
    return np.argsort(to_float_array(rows[columns.EVENT_TIME]), kind="stable")


def attach_history(live: LiveFeatures, rows: pa.Table) -> pa.Table:
    """Sort history by event time, and attach its live values."""
    rows = rows.take(argsort_by_event_time(rows))
    starts = range(0, max(len(rows), 1), _BLOCK_ROWS)
    return pa.concat_tables(
        live.attach_values(rows.slice(start, _BLOCK_ROWS))[0] for start in starts
    )


def _estimate_watermark(times: Floats) -> float:
    """The median of the last 63 `times`, which is robust to outliers."""
    return float(np.median(times[-63:]))


def _is_valid(rows: pa.Table) -> NDArray[np.bool_]:
    return np.asarray(rows[columns.ERROR].is_null(), bool)
