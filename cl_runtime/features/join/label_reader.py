"""Parses label records into the join's input: a key, a value and a time."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.features import FeaturesConfig
from cl_runtime.config.sections.gate import GuardsConfig, RolloutConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import clean_records
from cl_runtime.data.parsing import column_matching
from cl_runtime.errors import DataError
from cl_runtime.features.examples import to_float_array
from cl_runtime.features.hashing import hash_strings, mix_bits

KEY = "join:key"
HAS_RECEIPT_TIME = "join:stamped"
"""The label had no time, so its label time is the time at which it was received."""


def get_label_schema(config: ModelConfig) -> pa.Schema:
    label = columns.build_schema(config).field(columns.LABEL)
    others = {
        columns.LABEL_TIME: pa.float64(),
        columns.CENSORED: pa.bool_(),
        HAS_RECEIPT_TIME: pa.bool_(),
    }
    return pa.schema([(KEY, pa.uint64()), label, *others.items()])


def compute_join_keys(rows: pa.Table, key_columns: Sequence[str]) -> NDArray[np.uint64]:
    """A hash of each row's `key_columns`, or of its id if there are none."""
    hashes = np.zeros(len(rows), np.uint64)
    for column in map(columns.get_category_name, key_columns) if key_columns else [columns.ID]:
        hashes = mix_bits(hashes) ^ hash_strings(rows[column])
    return hashes


class LabelReader:
    """Reads labels under the API's field names or those of the model's config."""

    def __init__(self, config: ModelConfig) -> None:
        self._key, self._schema = config.feedback.key, get_label_schema(config)
        configured_names = {
            "id": config.data.id,
            "label": config.label.column,
            "label_time": config.data.label_time,
            "censored": config.feedback.censored,
        }
        self._aliases = {
            name: alias for name, alias in configured_names.items() if alias and alias != name
        }
        data_columns = {"id": "id", "event_time": None, "label_time": "label_time", "weight": None}
        self._config = config.model_copy(
            update={
                "data": config.data.model_copy(update=data_columns),
                "label": config.label.model_copy(update={"column": "label"}),
                "feedback": config.feedback.model_copy(update={"censored": "censored"}),
                "features": FeaturesConfig.model_construct(),
                "guards": GuardsConfig.model_construct(),
                "rollout": RolloutConfig.model_construct(),
            }
        )

    def read(self, records: Sequence[Any], received_at: NDArray[np.float64] | float) -> pa.Table:
        """One label for each record, with an ERROR column."""
        rows = clean_records([self._resolve_aliases(record) for record in records], self._config)
        censored, errors = rows[columns.CENSORED].fill_null(False), rows[columns.ERROR]
        required = {name: rows[columns.get_category_name(name)].is_valid() for name in self._key}
        required = required or {"id": rows[columns.ID].is_valid()}
        required["label"] = pc.or_(rows[columns.LABEL].is_valid(), censored)
        for name, is_present in required.items():
            if not pc.all(is_present, min_count=0).as_py():
                errors = pc.coalesce(errors, pc.if_else(is_present, None, f"{name}: is missing"))
        lacks_time = np.isnan(times := to_float_array(rows[columns.LABEL_TIME]))
        times = np.where(lacks_time, received_at, times)
        arrays = [
            compute_join_keys(rows, self._key),
            rows[columns.LABEL],
            times,
            censored,
            lacks_time,
        ]
        return pa.table(arrays, schema=self._schema).append_column(columns.ERROR, errors)

    def read_strict(self, records: Sequence[Any], received_at: float) -> pa.Table:
        """Like `read`, but raises DataError for the first invalid record."""
        labels = self.read(records, received_at)
        if (errors := labels[columns.ERROR]).null_count < len(labels):
            row = pc.index(errors.is_valid(), True).as_py()
            raise DataError(f"labels[{row}].{errors[row]}")
        return labels.drop_columns(columns.ERROR)

    def _resolve_aliases(self, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        alias_indices = column_matching.match_columns(self._aliases.values(), record)
        values = list(record.values())
        matches = {name: alias_indices[alias] for name, alias in self._aliases.items()}
        return {
            name: values[indices[0]] for name, indices in matches.items() if len(indices) == 1
        } | record
