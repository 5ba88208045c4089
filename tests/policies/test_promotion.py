import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cl_runtime.policies.promotion import transitions
from cl_runtime.policies.promotion.records import PromotionState
from cl_runtime.policies.promotion.scores import Scores
from tests.support.gate_simulation import (
    GateSimulation,
    predict_inverted,
    predict_true,
    predict_weak,
    sigmoid,
)

DAY = 86_400


def test_a_better_version_is_promoted_with_an_effect_estimate():
    gate = GateSimulation()
    gate.admit_version(predict_true)
    gate.run_rounds()
    first, won = gate.list_decisions("promoted")
    assert (first.version, won.version, won.champion) == (1, 2, 1)
    true_effect = 0.115
    assert 0 < won.lower < true_effect < won.upper
    assert won.effect == pytest.approx(true_effect, rel=0.3)
    assert 500 < won.rows <= 2048


def test_a_worse_version_loses():
    gate = GateSimulation(predict_true)
    gate.admit_version(predict_weak)
    gate.run_rounds()
    [lost] = gate.list_decisions("lost")
    assert lost.effect < lost.upper < 0
    assert gate.state.versions == [1]


def test_no_labels_means_no_verdict():
    gate = GateSimulation()
    gate.admit_version(predict_true)
    before = gate.state
    assert gate.decide(365 * DAY) == []
    assert gate.state == before
    assert before.challengers[0].waiting_for == "labels"


def test_sample_weights_apply_to_the_evidence():
    """The challenger is right on most rows, and wrong on those that weigh most."""
    gate = GateSimulation(lambda x: np.full(len(x), 0.5))
    gate.admit_version(lambda x: np.where(x > 0.7, predict_inverted(x), predict_true(x)))
    for _ in range(6):
        x, label = gate.sample_rows(512)
        gate.observe(x, label, weight=np.where(x > 0.7, 1e-3, 1))
        gate.decide()
    assert gate.state.champion == 2


def test_rows_before_the_last_trained_label_are_no_evidence():
    gate = GateSimulation()
    gate.admit_version(predict_true, trained_until=4000)
    gate.observe(*gate.sample_rows(4000), event=np.arange(1.0, 4001))
    assert gate.decide() == []
    assert gate.state.challengers[0].evidence.row_count == 0
    gate.observe(*gate.sample_rows(4000), event=np.arange(4001.0, 8001))
    assert gate.decide()[0].outcome == "promoted"


def test_evidence_restarts_when_the_champion_changes():
    gate = GateSimulation()
    gate.admit_version(predict_true)
    gate.admit_version(predict_weak)
    gate.observe(*gate.sample_rows(2048))
    gate.decide()
    [challenger] = gate.state.challengers
    assert (gate.state.champion, challenger.version, challenger.evidence.row_count) == (2, 3, 0)


def test_fast_labels_alone_do_not_decide():
    """Positives come at once and negatives 30 days later. The challenger only predicts higher."""
    gate = GateSimulation(predict_true)
    x, label = gate.sample_rows(40_000)
    event = np.linspace(0, 200 * DAY, len(x))
    arrival = event + np.where(label, 60, 30 * DAY)
    order = arrival.argsort()
    for i, part in enumerate(np.array_split(order[arrival[order] < 200 * DAY], 100)):
        gate.observe(x[part], label[part], event[part], arrival[part])
        if i == 20:
            gate.admit_version(lambda x: sigmoid(2 * x + 1), arrival[part].max())
        gate.decide()
    assert 30 * DAY <= gate.state.evaluation_blocks.maturity < 45 * DAY
    assert [d.outcome for d in gate.decisions] == ["promoted", "lost"]


@pytest.mark.parametrize("order_by", ["event", "arrival"])
def test_a_challenger_can_win_amid_new_versions_and_month_long_delays(order_by):
    gate = GateSimulation()
    x, label = gate.sample_rows(20_000)
    event = np.linspace(0, 200 * DAY, len(x))
    arrival = event + gate.rng.uniform(0, 30 * DAY, len(x))
    largest = 0
    for part in np.array_split((event if order_by == "event" else arrival).argsort(), 300):
        gate.observe(x[part], label[part], event[part], arrival[part])
        newest = gate.admit_version(predict_true, arrival[part].max())
        gate.decide()
        assert newest in gate.state.versions
        assert len(gate.state.challengers) <= 4
        largest = max(largest, len(gate.state.model_dump_json()))
    assert gate.state.champion > 1
    assert largest < 10_000


def test_undecided_challengers_expire_only_after_the_minimum_block_count():
    gate = GateSimulation(predict_true)
    for _ in range(150):
        gate.admit_version(predict_true)
        gate.run_rounds(1, 64)
    expired = gate.list_decisions("expired")
    assert len(expired) > 5
    assert all(d.rows >= 16 * 16 for d in expired)
    assert gate.state.champion == 1


def test_a_learner_that_keeps_losing_is_restarted():
    gate = GateSimulation(predict_true, gate={"restart_after": 3})
    for _ in range(3):
        gate.admit_version(predict_inverted)
        gate.run_rounds()
    [restart] = gate.list_decisions("restart")
    assert (restart.champion, restart.suspects) == (1, (2, 4))
    assert gate.state.consecutive_rejections == []


@pytest.mark.parametrize("rows", [1, 200])
def test_outlier_event_times_do_not_stall_the_gate(rows):
    gate = GateSimulation()
    event = np.arange(512.0) + 1e9
    event[100 : 100 + rows] = 1e12
    gate.observe(*gate.sample_rows(512), event=event)
    for i in range(1, 8):
        gate.observe(*gate.sample_rows(512), event=np.arange(512.0) + 1e9 + 512 * i)
        gate.admit_version(predict_true, trained_until=1e12)
        gate.decide()
    assert gate.state.champion > 1


def test_block_length_follows_correlation():
    lengths = {}
    for run_length in (1, 100):
        gate = GateSimulation(predict_true)
        shift = np.repeat(gate.rng.standard_normal(20_000 // run_length), run_length)
        gate.observe(*gate.sample_rows(20_000, lambda x, shift=shift: sigmoid(2 * x + shift)))
        lengths[run_length] = gate.state.evaluation_blocks.block_rows
    assert lengths[1] <= 32
    assert lengths[100] >= 256


def test_a_small_stream_follows_a_new_base_rate():
    """The learner's errors are correlated while it adapts, which must not lengthen the blocks."""
    gate, shift = GateSimulation(predict_true), 0.0
    for i in range(150):
        x, label = gate.sample_rows(16, lambda x, i=i: sigmoid(2 * x + 3 * (i >= 70)))
        gate.observe(x, label)
        shift += 0.5 * (label - sigmoid(2 * x + shift)).mean()
        gate.admit_version(lambda x, shift=shift: sigmoid(2 * x + shift))
        gate.decide()
    assert gate.state.champion > 80


def test_the_config_overrides_block_and_maturity():
    gate = GateSimulation(gate={"block": "1h", "maturity": "2h"})
    gate.observe(*gate.sample_rows(3600), event=np.arange(3600.0) * 10)
    assert gate.state.evaluation_blocks.block_count == 7


def test_a_round_adds_no_evidence_to_an_unscored_version():
    gate = GateSimulation()
    gate.admit_version(predict_true)
    x, label = gate.sample_rows(4096)
    times = np.full(len(x), np.nan)
    scores = Scores({1: predict_weak(x)}, label * 1.0, np.ones(len(x)), times, times)
    state = transitions.observe_scores(gate.state, scores, gate.config)
    assert state.challengers == gate.state.challengers


@settings(derandomize=True, deadline=None, max_examples=40)
@given(
    st.lists(
        st.tuples(
            st.sampled_from([1, 2, 17, 300]),
            st.sampled_from([0, 1e-3, 1e9, -1e12, np.nan]),
            st.sampled_from([0, 1, 1e-200, 1e15, 1e300, np.inf, np.nan]),
        ),
        max_size=12,
    ),
    st.sampled_from(["absolute", "squared"]),
)
def test_state_round_trips_through_json_and_the_gate_is_idempotent(rounds, loss):
    gate = GateSimulation(
        lambda x: x, "regression", gate={"regression_loss": loss, "block_rows": 1}
    )
    for rows, time_scale, scale in rounds:
        gate.admit_version(lambda x, scale=scale: np.full(len(x), scale), trained_until=time_scale)
        x = gate.rng.standard_normal(rows)
        gate.observe(x, x * 1e9, event=time_scale * gate.rng.random(rows))
        gate.decide()
        decided = gate.state
        assert PromotionState.model_validate_json(decided.model_dump_json()) == decided
        assert gate.decide(1) == []
        assert gate.state == decided
