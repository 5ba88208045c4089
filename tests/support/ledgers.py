"""Stores with synthetic ledger histories."""

import time

import numpy as np

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.spans import Span
from cl_runtime.policies.planning.plans import UpdatePlan
from cl_runtime.policies.promotion.records import Challenger, Decision, PromotionState
from cl_runtime.store.checkpoints.snapshot import Snapshot
from cl_runtime.store.ledger.entries import (
    CommitEntry,
    DecisionEntry,
    PlanEntry,
    RowCounts,
    Version,
)
from cl_runtime.store.model_store import ModelStore


def make_config(store, **settings):
    required = {
        "name": "m",
        "data": {"stream": "/events"},
        "label": {"column": "y"},
        "features": {"numeric": ["x"], "categorical": ["c"]},
    }
    return ModelConfig.model_validate({**required, "store": str(store), **settings})


def create_claimed_store(location, **settings):
    # The clock is looked up at each call, so that a test can patch `time.time`.
    store = ModelStore(make_config(location, **settings), lambda: time.time())
    store.ledger.claim(store.config)
    return store


def make_weights(number):
    """A large table in which each version changes one more row, and a small dense layer."""
    table = np.zeros((2000, 4), np.float32)
    table[:number] = 1
    tensors = {"model/table": table, "model/bias": np.full(3, number), "moments": table * 2}
    return Snapshot(tensors, {"number": number})


def commit_round(
    store, promote=False, snapshot=None, checkpoint=None, parent=None, versioned=True, span=None
):
    """Plan and commit ten rows. A new version supersedes the challenger, or becomes champion."""
    state = store.ledger.state
    latest = state.latest_version.number if state.latest_version else None
    number, champion = (latest or 0) + 1, state.promotion_state.champion
    span = span or Span(
        partition="p", start=10 * state.round_count, stop=10 * state.round_count + 10
    )
    plan = UpdatePlan(
        number=state.round_count + 1, source="stream", spans=(span,), seed=0, trigger="rows"
    )
    checkpoint = checkpoint or store.checkpoints.save(snapshot or make_weights(number))
    version, contest, decisions = None, state.promotion_state, []
    if versioned:
        version = Version(number=number, parent=parent or latest, checkpoint=checkpoint)
        decisions = [
            Decision(outcome="superseded", version=c.version, champion=champion, reason="newer")
            for c in contest.challengers
        ]
        contest = PromotionState(champion=champion, challengers=[Challenger(version=number)])
        if promote or champion is None:
            contest = PromotionState(champion=number)
            evidence = {"reason": "better", "effect": 0.02, "rows": 500}
            decisions += [
                Decision(outcome="promoted", version=number, champion=champion, **evidence)
            ]
    entry = CommitEntry(
        plans=[plan],
        checkpoint=checkpoint,
        rows={"stream": RowCounts(trained=9, rejected=1)},
        version=version,
        metrics={"loss": 1 / number},
        promotion_state=contest,
        decisions=decisions,
    )
    store.ledger.transact(lambda _: PlanEntry(plans=[plan]))
    return store.ledger.transact(lambda _: entry)


def roll_back(store, number):
    champion, version = (
        store.ledger.state.promotion_state.champion,
        store.ledger.read_version(number),
    )
    decision = Decision(outcome="rolled_back", version=number, champion=champion, reason="by hand")
    entry = DecisionEntry(
        restored_versions=[version],
        promotion_state=PromotionState(champion=number),
        decisions=[decision],
    )
    store.ledger.transact(lambda _: entry)


def record_calls(blobs, method):
    """The keys that a method is called with from now on."""
    keys, original = [], getattr(blobs, method)
    setattr(blobs, method, lambda key, *rest: keys.append(key) or original(key, *rest))
    return keys
