import pytest

from cl_runtime.errors import ConfigError
from cl_runtime.policies.promotion import transitions
from cl_runtime.policies.promotion.records import VersionHealth
from tests.support.gate_simulation import GateSimulation, predict_true, predict_weak

HEALTHY = VersionHealth(calls=200)


def create_gate_with_winner(health=None, **sections):
    gate = GateSimulation(**sections)
    gate.health = health
    gate.admit_version(predict_true)
    while len(gate.decisions) == 1:
        gate.run_rounds(1)
    return gate


def get_stage(gate):
    return gate.state.challengers[0].stage, gate.state.challengers[0].traffic


def run_command(gate, transition, version=None, pin=False):
    return gate.apply(transition, version, gate.config, "ada", "why not", pin)


def test_with_traffic_a_winner_passes_each_stage():
    gate = create_gate_with_winner({1: HEALTHY, 2: HEALTHY})
    stages = []
    while gate.state.champion == 1:
        stages.append(get_stage(gate))
        before = gate.state
        assert (gate.decide(0.5), gate.state) == ([], before)
        gate.decide(0.5)
    assert stages == [("shadow", 0), ("canary", 0.1), ("canary", 0.5)]
    assert gate.state.versions == [2, 1]


@pytest.mark.parametrize(
    ("health", "rollout"),
    [(None, {}), ({1: VersionHealth()}, {}), ({1: HEALTHY}, {"shadow": 0, "canary": []})],
)
def test_no_traffic_or_no_stages_promotes_at_once(health, rollout):
    assert create_gate_with_winner(health, rollout=rollout).state.champion == 2


def test_a_stage_waits_for_calls_unless_traffic_stops():
    gate = create_gate_with_winner({1: HEALTHY})
    assert gate.decide(60) == []
    assert gate.state.challengers[0].waiting_for == "replicas to call it"
    gate.health = {}
    assert gate.decide()[0].outcome == "promoted"


@pytest.mark.parametrize(
    ("champion", "winner", "outcome"),
    [
        (HEALTHY, VersionHealth(calls=50, errors=10), "blocked"),
        (HEALTHY, VersionHealth(calls=1, errors=1), "blocked"),
        (HEALTHY, VersionHealth(calls=50, slow=40), "blocked"),
        (HEALTHY, VersionHealth(calls=1, slow=1), "advanced"),
        (VersionHealth(calls=50, slow=40), VersionHealth(calls=50, slow=40), "advanced"),
    ],
)
def test_errors_and_latency_stop_a_rollout(champion, winner, outcome):
    gate = create_gate_with_winner({1: HEALTHY})
    gate.health = {1: champion, 2: winner}
    assert [d.outcome for d in gate.decide(1)] == [outcome]


def test_approval_waits_for_an_operator():
    gate = create_gate_with_winner(rollout={"approval": True})
    for _ in range(6):
        gate.admit_version(predict_true)
        gate.run_rounds(1)
    assert (gate.state.champion, get_stage(gate)) == (1, ("approval", 0))
    promoted = run_command(gate, transitions.promote_version)[0]
    assert (promoted.version, promoted.by, promoted.reason) == (2, "ada", "why not")
    assert promoted.lower > 0


def test_the_old_champion_returns_if_it_proves_better():
    gate = create_gate_with_winner()
    gate.run_rounds(1, 4096, truth=lambda x: 0.5)
    [rollback] = gate.list_decisions("rolled_back")
    assert (rollback.version, rollback.champion, rollback.lower > 0) == (1, 2, True)
    assert gate.state.versions == [1]


def test_the_old_champion_returns_if_errors_rise():
    gate = create_gate_with_winner()
    gate.health = {2: VersionHealth(calls=100, errors=20)}
    assert gate.decide()[0].reason == "20 of 100 calls failed"
    assert gate.state.champion == 1


def test_rollback_after_probation_resets_the_challengers_evidence():
    gate = create_gate_with_winner()
    gate.admit_version(predict_true)
    gate.run_rounds()
    assert gate.list_decisions("confirmed")
    assert gate.state.previous is None
    run_command(gate, transitions.roll_back_version)
    assert gate.decide() == []
    assert (gate.state.champion, gate.state.challengers[0].evidence.row_count) == (1, 0)
    with pytest.raises(ConfigError, match="no earlier champion"):
        run_command(gate, transitions.roll_back_version)


def test_rollbacks_walk_back_through_the_champions():
    gate = GateSimulation()
    for _ in range(3):
        gate.admit_version(predict_weak)
    for version in (4, 2, 3):
        run_command(gate, transitions.promote_version, version)
    assert [run_command(gate, transitions.roll_back_version)[0].version for _ in range(3)] == [
        2,
        4,
        1,
    ]


def test_a_pinned_champion_is_kept_until_unpinned():
    gate = create_gate_with_winner({1: HEALTHY, 2: HEALTHY})
    gate.decide(1)
    run_command(gate, transitions.promote_version, 1, pin=True)
    gate.health = None
    gate.run_rounds()
    assert (gate.state.champion, get_stage(gate)) == (1, ("evidence", 0))
    assert gate.state.challengers[0].waiting_for == "the champion to be unpinned"
    gate.apply(transitions.set_pin, False, gate.config, "ada", "")
    assert gate.decide()[0].outcome == "promoted"
