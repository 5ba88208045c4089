"""`run` on a real Ray."""

import numpy as np
import pyarrow.parquet as pq
import pytest

import cl_runtime as cl
from cl_runtime.store.model_store import ModelStore
from tests.support.streams import append_stream_file, make_table, write_project


@pytest.mark.parametrize("live", [None, {"by": ["shop"], "half_lives": [10, 200]}])
def test_run_and_backtest_give_the_same_weights_for_the_same_rounds(tmp_path, ray_cluster, live):
    sections = {
        "features": {"numeric": ["a", "b"], "categorical": ["shop"], "live": live},
        "triggers": {"min_rows": 256, "max_rows": 256},
    }
    rows = make_table(3000)
    replayed = cl.backtest(write_project(tmp_path / "backtest", history=len(rows), **sections))

    config = write_project(tmp_path / "run", **sections)
    pq.write_table(rows.take(replayed.planned_rows["history"]), config.data.history)
    trained = sum(plan.size for plan in replayed.plans if plan.source == "stream")
    append_stream_file(tmp_path / "run", "0", rows.take(replayed.planned_rows["stream"][:trained]))
    cl.run(config, until_idle=True)

    store = ModelStore(config)
    assert store.ledger.state.round_count == len(replayed.plans) > 5
    saved = store.checkpoints.load(store.ledger.state.checkpoint).tensors
    for name, tensor in replayed.snapshot.tensors.items():
        np.testing.assert_array_equal(saved[name], tensor, err_msg=name)
