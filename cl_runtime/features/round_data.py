"""Splits a round's rows into trained, held-out and rejected rows."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.features.examples import Examples, pack_examples
from cl_runtime.features.join.label_updates import apply_default_label, set_columns, to_bool_array


@dataclass(frozen=True)
class RoundData:
    """A round's training examples, and the rows that are excluded from training."""

    examples: Examples
    """The rows to train, in the order in which they arrived."""
    is_new: NDArray[np.bool_]
    """False for an example that corrects the label of an earlier one."""
    slices: dict[str, NDArray[np.str_]]
    """Each example's value of each column in `guards.columns`."""
    held_out_count: int
    rejected: pa.Table
    quarantined_count: int = 0
    """The rows in `held_out_count` whose labels are quarantined."""

    @property
    def trained_count(self) -> int:
        return int(self.is_new.sum())

    def hold_out_examples(self, quarantined: NDArray[np.bool_]) -> "RoundData":
        """A copy with the examples in the mask `quarantined` held out."""
        if not quarantined.any():
            return self
        keep = ~quarantined
        slices = {name: values[keep] for name, values in self.slices.items()}
        count = int(self.is_new[quarantined].sum())
        return RoundData(
            self.examples[keep],
            self.is_new[keep],
            slices,
            self.held_out_count + count,
            self.rejected,
            self.quarantined_count + count,
        )

    @property
    def trained_until(self) -> float | None:
        """The latest label time of the examples."""
        last = np.fmax.reduce(self.examples.label_time, initial=-np.inf)
        return float(last) if np.isfinite(last) else None


def prepare_round(rows: pa.Table, config: ModelConfig) -> RoundData:
    if rows[columns.LABEL].null_count:  # History has not passed through the label join.
        rows = set_columns(
            rows, {columns.LABEL: apply_default_label(rows, config.feedback)[columns.LABEL]}
        )
    is_rejected = to_bool_array(rows[columns.ERROR].is_valid())
    is_correction, is_quarantined = (
        to_bool_array(rows[name]) if name in rows.column_names else np.zeros(len(rows), bool)
        for name in (columns.CORRECTION, columns.QUARANTINED)
    )
    is_labelled = to_bool_array(rows[columns.LABEL].is_valid())
    is_labelled = is_labelled & to_bool_array(pc.greater(rows[columns.WEIGHT], 0))
    is_usable = is_labelled & ~is_rejected & ~is_quarantined
    selected = rows if is_usable.all() else rows.filter(is_usable)
    slices = {
        name: selected[columns.get_category_name(name)].fill_null("")
        for name in config.guards.columns
    }
    return RoundData(
        examples=pack_examples(selected, config),
        is_new=~is_correction[is_usable],
        slices={name: values.to_numpy().astype(np.str_) for name, values in slices.items()},
        held_out_count=int((~is_usable & ~is_rejected & ~is_correction).sum()),
        rejected=rows.filter(is_rejected) if is_rejected.any() else rows.schema.empty_table(),
        quarantined_count=int((is_quarantined & ~is_correction).sum()),
    )
