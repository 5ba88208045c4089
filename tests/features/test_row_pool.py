import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.features.join import row_page, row_pool
from cl_runtime.features.join.row_pool import ABSENT, RowPool

SCHEMA = pa.schema({"key": pa.int64(), "time": pa.float64()})
KEYS = np.arange(6)


@settings(derandomize=True, deadline=None, max_examples=60)
@given(
    batches=st.lists(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 30)), max_size=20)),
    page_bytes=st.sampled_from([200, 1 << 20]),
)
def test_pool_matches_a_reference_dictionary(batches, page_bytes):
    pool, expected = RowPool(SCHEMA, {"key": "time", "time": None}), {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(row_pool, "PAGE_BYTES", page_bytes)
        patch.setattr(row_page, "IN_MEMORY_BYTES", 300)
        for step, batch in enumerate(batches):
            expected |= {pool.next_serial + i: row for i, row in enumerate(batch)}
            pool.add(pa.table([[k for k, _ in batch], [float(t) for _, t in batch]], schema=SCHEMA))
            pairs = sorted(zip(*pool.find_all("key", KEYS), strict=True))
            assert pairs == sorted((key, serial) for serial, (key, _) in expected.items())
            for key, serial in zip(
                KEYS, pool.find_latest("key", KEYS, np.full(6, 20.0)), strict=True
            ):
                earlier = [(t, s) for s, (k, t) in expected.items() if k == key and t <= 20]
                assert serial == (max(earlier)[1] if earlier else ABSENT)

            due = pool.find_due("time", step, limit=100)
            assert sorted(due) == sorted(s for s, (_, t) in expected.items() if t <= step)[:100]
            assert pool.pop(due)["time"].to_pylist() == sorted(expected.pop(s)[1] for s in due)
            pool.compact(purge_removed=step % 3 == 0)
            assert len(pool) == len(expected)


def test_memory_does_not_grow_with_the_row_count():
    pool, before = RowPool(SCHEMA, {"key": None}), pa.total_allocated_bytes()
    for start in range(0, 2_000_000, 100_000):
        keys = np.arange(start, start + 100_000)
        pool.add(pa.table([keys, keys / 2], schema=SCHEMA))
        pool.pop_changes()
    assert pa.total_allocated_bytes() - before < 1 << 20
    assert pool.take(pool.find("key", np.array([1_234_567])))["time"].to_pylist() == [617_283.5]
