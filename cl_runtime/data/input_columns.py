"""Convert cleaned rows back to the input's column names and value formats."""

import pyarrow as pa
import pyarrow.compute as pc

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows
from cl_runtime.data.clean import get_cleaner


def to_input_columns(table: pa.Table, config: ModelConfig) -> dict[str, pa.ChunkedArray]:
    """The configured input columns, such that cleaning them reproduces `table`."""
    input_columns = {}
    for target, (name, _) in get_cleaner(config).fields.items():
        # For a column with two uses, the categorical form loses less information.
        if name not in input_columns or target == rows.get_category_name(name):
            input_columns[name] = to_input_values(table, target, config)
    return input_columns


def to_input_values(table: pa.Table, target: str, config: ModelConfig) -> pa.ChunkedArray:
    column, positive = table[target], config.label.positive
    if target in (rows.EVENT_TIME, rows.LABEL_TIME) and config.data.time_format != "seconds":
        micros = pc.round(pc.multiply(column, 1e6)).cast(pa.int64(), safe=False)
        return micros.cast(pa.timestamp("us", "UTC"))
    if target == rows.LABEL and positive is not None:
        return pc.if_else(pc.equal(column, 1), positive, f"not {positive}")
    return column
