import numpy as np
import pytest

from cl_runtime.policies.promotion.guards import MAX_GROUPS
from cl_runtime.policies.promotion.scores import Scores
from cl_runtime.tasks import check_task_settings
from tests.support.gate_simulation import (
    GateSimulation,
    create_gate_config,
    predict_inverted,
    predict_true,
    predict_weak,
    sigmoid,
)


def run_until_decision(gate, challenger, truth=predict_true, extra=lambda x: {}):
    gate.admit_version(challenger)
    for _ in range(4):
        x, label = gate.sample_rows(4096, truth)
        gate.observe(x, label, **extra(x))
        if decisions := gate.decide():
            return f"{decisions[0].outcome}: {decisions[0].reason}"
    return gate.state.challengers[0].waiting_for


def test_a_winner_waits_for_enough_positives():
    gate = GateSimulation()
    assert (
        run_until_decision(gate, lambda x: predict_weak(x) / 10, truth=lambda x: 0)
        == "positives: 0 of 20"
    )


@pytest.mark.parametrize("value", [np.nan, np.inf, -0.1, 1.5])
def test_invalid_predictions_are_blocked(value):
    result = run_until_decision(GateSimulation(), lambda x: np.where(x > 3, value, predict_true(x)))
    assert result.startswith("blocked: it gave predictions that are not finite")


def test_degradation_on_a_slice_blocks_a_winner():
    def harmful(x):
        return np.where(x > 2, 0.5, predict_true(x))

    def regions(x):
        return {"slices": {"region": np.where(x > 2, "north", "south")}}

    guarded = {"guards": {"slices": ["region"]}}
    assert run_until_decision(GateSimulation(), harmful).startswith("promoted")
    assert run_until_decision(GateSimulation(**guarded), predict_true, extra=regions).startswith(
        "promoted"
    )
    assert "slice region=north is worse" in run_until_decision(
        GateSimulation(**guarded), harmful, extra=regions
    )


def test_a_slice_of_many_values_keeps_the_state_small():
    gate = GateSimulation(guards={"slices": ["user"]})
    gate.admit_version(predict_true)
    gate.observe(*gate.sample_rows(5000), slices={"user": np.arange(5000).astype(str)})
    assert len(gate.state.challengers[0].evidence.guard_statistics) == MAX_GROUPS


def test_recalibration_passes_the_guards():
    def shifted(x):
        return sigmoid(2 * x - 2)

    assert run_until_decision(GateSimulation(predict_true), shifted, truth=shifted).startswith(
        "promoted"
    )


@pytest.mark.parametrize(("rare_share", "outcome"), [(0.05, "promoted"), (0.0002, "blocked")])
def test_forgetting_a_class_is_blocked_but_a_new_base_rate_is_not(rare_share, outcome):
    def classes(model, rare):
        return lambda x: np.c_[(1 - rare) * (1 - model(x)), (1 - rare) * model(x), 0 * x + rare]

    gate = GateSimulation(classes(lambda x: sigmoid(-x), 0.2), "multiclass")
    gate.admit_version(classes(predict_true, rare_share))
    x, label = gate.sample_rows(20_000)
    gate.observe(x, np.where(gate.rng.random(len(x)) < 0.05, 2, label), classes=("a", "b", "c"))
    decision = gate.decide()[0]
    assert decision.outcome == outcome
    assert outcome == "promoted" or decision.reason.startswith("class c is worse")


def test_the_reference_set_blocks_constant_predictions_but_not_drift():
    def run(challenger, truth, **sections):
        gate = GateSimulation(predict_true, **sections)
        x, label = gate.sample_rows(512)
        times = np.full(len(x), np.nan)
        reference = Scores(
            {1: predict_true(x), 2: challenger(x)}, label * 1.0, np.ones(512), times, times
        )
        return run_until_decision(gate, challenger, truth, lambda _: {"reference": reference})

    assert "predictions vary 0.0% as much" in run(lambda x: 0 * x + 0.9, lambda x: 0.9)
    assert run(predict_inverted, predict_inverted).startswith("promoted")
    assert "over 1.5 times" in run(
        predict_inverted, predict_inverted, guards={"max_reference_loss": 1.5}
    )


@pytest.mark.parametrize(
    ("metric", "reason"),
    [
        ({"kind": "recall", "false_positive_rate": 0.01}, "recall at a false-positive rate"),
        ({"kind": "flag_rate", "threshold": 0.6, "at_most": 0.2}, "the flag rate at 0.6"),
        ({"kind": "ndcg", "group": "query", "k": 1}, "NDCG@1 by query"),
    ],
)
def test_a_users_metric_blocks_a_winner(metric, reason):
    def flat_on_top(x):
        return np.where(x > 0.3, 0.8 - x / 1000, predict_true(x))

    def queries(x):
        return {"slices": {"query": (np.arange(len(x)) // 16).astype(str)}}

    gate = GateSimulation(guards={"metrics": [metric]})
    assert run_until_decision(gate, flat_on_top, extra=queries).startswith(f"blocked: {reason}")
    if metric["kind"] != "flag_rate":
        gate = GateSimulation(guards={"metrics": [metric]})
        assert run_until_decision(gate, predict_true, extra=queries).startswith("promoted")


def test_a_metric_must_fit_the_task():
    with pytest.raises(ValueError, match="recall does not apply to regression"):
        check_task_settings(
            create_gate_config("regression", guards={"metrics": [{"kind": "recall"}]})
        )
