from contextlib import closing

import pytest

from cl_runtime.data.spans import Span
from cl_runtime.errors import ConfigError
from cl_runtime.ingestion.ingestor import Ingestor
from cl_runtime.store.ledger.lineage import read_lineage
from tests.support.ledgers import commit_round, create_claimed_store, record_calls, roll_back


def list_decisions(report):
    return [(decision.outcome, decision.version) for decision in report.decisions]


def test_a_version_sums_the_rounds_that_led_to_it(tmp_path):
    store = create_claimed_store(tmp_path)
    with pytest.raises(ConfigError, match="no champion"):
        read_lineage(store)
    for versioned in (False, False, True, False, True):
        commit_round(store, versioned=versioned)
    first, second = read_lineage(store), read_lineage(store, 2)
    assert (first.version, first.role, first.parent, first.ancestry) == (1, "champion", None, [])
    assert (first.rounds, first.triggers, first.rows["stream"].trained) == (3, {"rows": 3}, 27)
    assert (second.role, second.parent, second.decisions) == ("challenger", 1, [])
    spans = [*first.spans["stream"], *second.spans["stream"]]
    assert [(span.start, span.stop) for span in spans] == [(0, 30), (30, 50)]


def test_ancestry_and_decisions_of_a_long_lived_champion_need_few_reads(tmp_path):
    store = create_claimed_store(tmp_path)
    for number in range(1, 121):
        commit_round(store, promote=number in (3, 118), checkpoint="c", parent={50: 3}.get(number))
    roll_back(store, 3)
    reads = record_calls(store.blobs, "get")
    champion = read_lineage(store)
    assert len(reads) < 80
    assert list_decisions(champion) == [("promoted", 3), ("promoted", 118), ("rolled_back", 3)]
    assert (champion.decisions[0].effect, champion.decisions[0].rows) == (0.02, 500)
    assert read_lineage(store, 118).ancestry == [(1, 3), (50, 117)]
    assert read_lineage(store, 50).ancestry == [(1, 3)]
    assert list_decisions(read_lineage(store, 60)) == [("superseded", 60)]


def test_ingested_rows_are_traced_to_their_file(tmp_path):
    (tmp_path / "events").mkdir()
    (tmp_path / "events/a.csv").write_text("c,y\n" + "a,1\nb,0\n" * 5)
    store = create_claimed_store(
        tmp_path,
        data={"stream": str(tmp_path / "events"), "settle": 0},
        features={"live": {"by": ["c"], "half_lives": [10]}},
    )
    with closing(Ingestor(store, store.config)) as intake:
        while not intake.drained:
            intake.step(0)
    commit_round(store, span=Span(partition="intake", start=2, stop=7))
    (origin,) = read_lineage(store).origin
    assert origin.partition.endswith("a.csv") and (origin.start, origin.stop) == (2, 7)
