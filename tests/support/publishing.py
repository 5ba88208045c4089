"""Puts real versions into a model's store, as a controller would, for replicas to follow."""

import time

import numpy as np

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.clean import clean_records
from cl_runtime.features.examples import pack_examples
from cl_runtime.learning.factory import create_learner, load_predictor
from cl_runtime.policies.planning.plans import UpdatePlan
from cl_runtime.policies.promotion.records import Challenger, PromotionState
from cl_runtime.store.ledger.entries import CommitEntry, DecisionEntry, Version
from cl_runtime.store.model_store import ModelStore


def make_config(directory, name="toy", task="binary", **sections):
    content = {
        "name": name,
        "store": str(directory / "store"),
        "mlflow": False,
        "data": {"history": str(directory / "history.jsonl")},
        "label": {"column": "y", "task": task},
        "features": {"numeric": ["x"], "categorical": ["user"]},
        "model": {"hidden": [8], "buckets": 1024},
    }
    return ModelConfig.model_validate(content | sections)


def make_rows(count, seed=0):
    generator = np.random.default_rng(seed)
    return [
        {"x": float(generator.normal()), "user": f"u{generator.integers(50)}"} for _ in range(count)
    ]


def wait_for(condition, timeout=60):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.005)
    return result


class Publisher:
    def __init__(self, config, rows=None):
        """Each version trains once more on `rows`, which are cleaned and labelled."""
        self.config, self.store, self.snapshots = config, ModelStore(config), {}
        if rows is None:
            rows = clean_records([r | {"y": int(r["x"] > 0)} for r in make_rows(64)], config)
        self._learner, self._examples = create_learner(config), pack_examples(rows, config)

    def train(self):
        """Save a new version's checkpoint."""
        number = len(self.snapshots) + 1
        plan = UpdatePlan(number=number, source="stream", spans=(), seed=number, trigger="test")
        self._learner.train(self._examples, plan)
        self.snapshots[number] = self._learner.snapshot()
        checkpoint = self.store.checkpoints.save(self.snapshots[number])
        return Version(number=number, parent=number - 1 or None, checkpoint=checkpoint)

    def commit(self, version, contest):
        fields = {
            "plans": [],
            "rows": {},
            "metrics": {},
            "decisions": [],
            "promotion_state": contest,
        }
        entry = CommitEntry(checkpoint=version.checkpoint, version=version, **fields)
        self.store.ledger.transact(lambda state: entry)
        return version.number

    def promote(self, version=None):
        """Commit a new version as champion."""
        version, old = version or self.train(), self.store.ledger.state.promotion_state.champion
        return self.commit(version, PromotionState(champion=version.number, previous=old))

    def challenge(self, **fields):
        """Commit a new version as the only challenger."""
        version, champion = self.train(), self.store.ledger.state.promotion_state.champion
        challenger = Challenger(version=version.number, **fields)
        return self.commit(version, PromotionState(champion=champion, challengers=[challenger]))

    def decide(self, contest):
        recalled = [self.store.ledger.read_version(number) for number in contest.versions]
        entry = DecisionEntry(promotion_state=contest, restored_versions=recalled, decisions=[])
        self.store.ledger.transact(lambda state: entry)

    def expected(self, version, records):
        """A version's predictions, computed without the store or the server."""
        examples = pack_examples(clean_records(records, self.config), self.config)
        return load_predictor(self.config, self.snapshots[version]).compute_answers(examples)
