"""The promotion gate on a simulated stream, advanced one round at a time."""

import numpy as np

from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.promotion import transitions
from cl_runtime.policies.promotion.records import PromotionState
from cl_runtime.policies.promotion.scores import Scores


def create_gate_config(task="binary", **sections):
    parts = {"data": {"history": "none"}, "features": {"numeric": ["x"]}}
    return ModelConfig(name="m", label={"column": "y", "task": task}, **parts | sections)


def sigmoid(z):
    return 1 / (1 + np.exp(-z))


def predict_true(x):
    return sigmoid(2 * x)


def predict_weak(x):
    return sigmoid(0.5 * x)


def predict_inverted(x):
    return sigmoid(-x)


class GateSimulation:
    """Each version is a function of one input. By default, labels follow `predict_true`."""

    def __init__(self, champion=predict_weak, task="binary", **sections):
        self.config = create_gate_config(task, **sections)
        self.rng = np.random.default_rng(0)
        self.state, self.decisions, self.models = PromotionState(), [], {}
        self.now, self.health = 0.0, None
        self.admit_version(champion)

    def apply(self, transition, *arguments):
        before = self.state.model_copy(deep=True)
        state, decisions = transition(self.state, *arguments)
        assert self.state == before
        self.state = state
        self.decisions += decisions
        return decisions

    def admit_version(self, model, trained_until=None):
        version = len(self.models) + 1
        self.models[version] = model
        self.apply(transitions.admit_version, version, trained_until, self.config, self.now)
        return version

    def observe(self, x, label, event=None, arrival=None, weight=None, **extra_fields):
        event = np.full(len(x), np.nan) if event is None else event
        scores = Scores(
            {version: self.models[version](x) for version in self.state.versions},
            np.asarray(label, float),
            np.ones(len(x)) if weight is None else weight,
            event,
            event if arrival is None else arrival,
            **extra_fields,
        )
        self.apply(lambda state: (transitions.observe_scores(state, scores, self.config), []))

    def sample_rows(self, rows, truth=predict_true):
        x = self.rng.standard_normal(rows)
        return x, self.rng.random(rows) < truth(x)

    def decide(self, seconds=0):
        self.now += seconds
        return self.apply(transitions.apply_gate, self.config, self.now, self.health)

    def run_rounds(self, rounds=4, rows=512, truth=predict_true):
        for _ in range(rounds):
            self.observe(*self.sample_rows(rows, truth))
            self.decide()

    def list_decisions(self, outcome):
        return [decision for decision in self.decisions if decision.outcome == outcome]
