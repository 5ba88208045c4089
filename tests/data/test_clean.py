import math
import time
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows
from cl_runtime.data.clean import clean_records, clean_table

JAN_2 = datetime(2024, 1, 2, tzinfo=UTC).timestamp()
TARGETS = {"x": "number:x", "c": "category:c", "y": "label", "t": "event_time", "w": "weight"}
TARGETS |= {"v": "vector:v", "l": "ids:l", "id": "id"}


def make_config(label=None, **data):
    return ModelConfig(
        name="m",
        data={"history": "h", "id": "id", "event_time": "t", "weight": "w", **data},
        label={"column": "y", **(label or {})},
        features={"numeric": ["x"], "categorical": ["c"], "vectors": {"v": 2}, "id_lists": ["l"]},
    )


CONFIG = make_config()


def clean_value(column, value, config=CONFIG):
    """Clean `value` as a record and as a column, and return their common result and error."""
    tables = (
        clean_records([{column: value}], config),
        clean_table(pa.table({column: [value]}), config),
    )
    assert all(table.schema == rows.build_schema(config) for table in tables)
    first, second = (table.to_pylist()[0] for table in tables)
    assert repr(first) == repr(second)
    return first[TARGETS[column]], first["error"]


@pytest.mark.parametrize(
    ("column", "values", "expected"),
    [
        ("c", [5, 5.0, "5", "5.0", " 5 ", b"5", Decimal("5.00")], "5"),
        ("c", [True, "true", "TRUE"], "true"),
        ("c", ["007"], "007"),
        ("c", ["NA"], "NA"),
        ("c", [None, "", "NULL", math.nan, "N/A"], None),
        ("id", [2**53 + 1, "9007199254740993", "9007199254740993.0"], "9007199254740993"),
        ("x", [1234.5, "1234,5", "1,234.5", "1.234,5", "1 234,5", "1.2345E3"], 1234.5),
        ("x", ["NA", "-", math.inf, "-inf", math.nan, 1e300], None),
        ("y", [1, 1.0, True, "Yes", "TRUE", "1.0"], 1),
        ("y", ["", "NA", None, math.nan], None),
        ("w", [None, ""], 1),
        ("t", ["2024-01-02", "2024-01-02T01:00:00+01:00", "2024/01/02", "02.01.2024"], JAN_2),
        ("t", ["Jan 2, 2024", "2024-01-02 00:00:00 UTC", "2 Jan 2024 02:00 GMT+2"], JAN_2),
        ("t", [JAN_2, int(JAN_2) * 1000, str(int(JAN_2) * 10**9), date(2024, 1, 2)], JAN_2),
        ("t", [datetime(2024, 1, 2)], JAN_2),
        ("v", [[1, 2], "[1, 2]", "1 2", "[1. 2.]"], [1, 2]),
        ("l", [[5, None, 6], ["5.0", "6"], "5|6", "['5', '6']"], ["5", "6"]),
    ],
)
def test_equivalent_formats_parse_to_one_value(column, values, expected):
    for value in values:
        assert clean_value(column, value) == (expected, None), value


@pytest.mark.parametrize(
    ("column", "value", "expected_message"),
    [
        ("x", "abc", "not a number"),
        ("x", "1_0", "not a number"),
        ("x", "1,234", "data.decimal"),
        ("c", {"a": 1}, "single value"),
        ("c", b"\xe9", "data.encoding"),
        ("y", 2, "label.positive"),
        ("y", math.inf, "yes/no"),
        ("w", -1, "weight"),
        ("w", math.nan, "weight"),
        ("v", [1, 2, 3], "3 numbers, not 2"),
        ("t", "01/02/2024", "data.time_format"),
        ("t", 20240102, "data.time_format"),
        ("t", "10:30", "not a time"),
        ("t", "2024-01-02 10:30 CST", "not a time"),
        ("t", time.time() + 200_000, "future"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_invalid_value_sets_the_row_error(column, value, expected_message):
    error = clean_value(column, value)[1]
    assert error.startswith(f"{column}: ") and expected_message in error


def test_options_resolve_ambiguous_values():
    assert clean_value("t", "01/02/2024", make_config(time_format="%m/%d/%Y")) == (JAN_2, None)
    assert clean_value("x", "1,234", make_config(decimal=",")) == (1.234, None)
    assert clean_value("x", "1,234", make_config(decimal=".")) == (1234, None)
    assert clean_value("x", -999.0, make_config(missing=[-999])) == (None, None)
    assert clean_value("c", "NA", make_config(missing=["NA"])) == (None, None)
    assert clean_value("y", "UP", make_config({"positive": "up"})) == (1, None)
    assert "beyond" in clean_value("y", 1e30, make_config({"task": "regression"}))[1]


def test_names_match_in_any_case_unless_ambiguous():
    table = clean_records([{"X": 1}, {"x": 2, "X": 3}, {"X": 4, " x": 5}, 7], CONFIG)
    assert table["number:x"].to_pylist() == [1, 2, None, None]
    assert table["error"].is_valid().to_pylist() == [False, False, True, True]


TEXT = st.text("0159.,-+eE naNTt:/\n\xa0é", max_size=7) | st.datetimes().map(str)
SCALARS = [TEXT, st.floats(), st.integers(), st.booleans(), st.integers(0, 2) | st.floats(0, 1)]
COLUMNS = [st.lists(st.none() | s, max_size=6) for s in (*SCALARS, st.one_of(SCALARS))]
COLUMNS += [st.lists(st.lists(s, max_size=3), max_size=6) for s in SCALARS]
CONFIGS = [
    CONFIG,
    make_config({"task": "regression"}, decimal=",", missing=["5"], time_format="seconds"),
]


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.one_of(COLUMNS), st.sampled_from(CONFIGS))
def test_a_row_does_not_depend_on_its_batch(values, config):
    for column in TARGETS:
        records = [{column: value} for value in values]
        individually = [clean_records([record], config).to_pylist()[0] for record in records]
        batched = clean_records(records * 50, config)[: len(records)].to_pylist()
        for first, second in zip(individually, batched, strict=True):
            assert bool(first.pop("error")) == bool(second.pop("error"))
            assert repr(first).replace("-0.0", "0.0") == repr(second).replace("-0.0", "0.0")
