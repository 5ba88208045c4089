from collections import Counter

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.clean import clean_records
from cl_runtime.data.rows import CORRECTION, ID, LABEL, build_schema
from cl_runtime.features.join import label_join as join
from cl_runtime.features.join.label_join import LabelJoin
from cl_runtime.features.join.label_reader import LabelReader

IDS = st.integers(0, 5)
LABELS = st.tuples(IDS, st.integers(0, 1), st.integers(0, 130))
STEPS = st.lists(st.tuples(st.lists(IDS, max_size=4), st.lists(LABELS, max_size=5)), max_size=6)


@settings(derandomize=True, deadline=None, max_examples=120)
@given(steps=STEPS, feedback=st.sampled_from([{}, {"hold": True}, {"default": 0}]))
def test_each_row_gets_its_latest_label_and_counts_are_consistent(steps, feedback):
    config = ModelConfig(
        name="m",
        data={"history": "h", "id": "id", "event_time": "t"},
        label={"column": "y"},
        features={"numeric": ["x"]},
        feedback={"window": 100, **feedback},
    )
    label_join = LabelJoin(config, build_schema(config), lambda rows: np.zeros(len(rows), bool))
    reader, results = LabelReader(config), []
    for ids, labels in steps:
        rows = clean_records([{"id": id, "t": 0} for id in ids], config)
        records = [
            {"id": id, "label": value, "label_time": label_time} for id, value, label_time in labels
        ]
        results.append(label_join.add([rows], [reader.read_strict(records, 0)], now=1000))
    results.append(last := label_join.add([], [], 1e6))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(join, "MAX_CLOSED_ROWS", 2)
        while label_join.close_windows(1e6, True, last):
            pass

    expected = dict.fromkeys((str(id) for ids, _ in steps for id in ids), feedback.get("default"))
    sent = [label for _, labels in steps for label in labels]
    for id, value, label_time in sorted(sent, key=lambda label: label[2]):
        if str(id) in expected and label_time <= 100:
            expected[str(id)] = value
    tables = [
        rows.select([ID, LABEL, CORRECTION]) for result in results for rows in result.released
    ]
    released = pa.concat_tables(tables).to_pylist() if tables else []
    assert {row[ID]: row[LABEL] for row in released} == expected
    assert sorted(row[ID] for row in released if not row[CORRECTION]) == sorted(expected)

    counts = Counter()
    for result in results:
        counts.update(result.counts)
    assert counts["served.waiting"] == counts["labels.waiting"] == 0
    assert counts.pop("served.logged", 0) == sum(len(ids) for ids, _ in steps)
    assert counts.pop("labels.received", 0) == len(sent)
    assert counts.total() - counts["labels.early"] == len(sent) + sum(len(i) for i, _ in steps)


def test_a_label_may_use_the_configs_names_in_any_case():
    config = ModelConfig(
        name="m",
        data={"history": "h", "id": "order", "event_time": "t", "label_time": "known_at"},
        label={"column": "y"},
        features={"numeric": ["x"]},
    )
    api_record = {"id": "a", "label": 1, "label_time": 5}
    aliased_records = {"order": "a", "y": 1, "known_at": 5}, {"ORDER": "a", "Y": 1, "Known At": 5}
    first, *others = LabelReader(config).read_strict([api_record, *aliased_records], 9).to_pylist()
    assert others == [first, first]
