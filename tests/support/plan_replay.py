"""Replay a ledger's plans without the controller."""

import numpy as np

from cl_runtime.cluster.readers.round_reader import RoundReader
from cl_runtime.learning.factory import create_learner
from cl_runtime.policies.planning.plans import RetrainPlan, TrainingPlan
from cl_runtime.store.ledger.entries import CommitEntry


def list_commits(driver):
    return [entry for _, entry in driver.store.ledger.read() if isinstance(entry, CommitEntry)]


def list_committed_plans(driver):
    return [plan for commit in list_commits(driver) for plan in commit.plans]


def assert_replay_matches(driver):
    """Assert that training the committed plans again reproduces every checkpoint exactly."""
    config, reader, snapshots = driver.config, RoundReader(), {}
    learner = create_learner(config)
    for commit in list_commits(driver):
        for plan in commit.plans:
            if plan.restart:
                learner = create_learner(config, snapshots[plan.restart[1]])
            elif isinstance(plan, RetrainPlan) and plan.from_scratch:
                learner = create_learner(config)
            if isinstance(plan, TrainingPlan):
                learner.train(reader.read(config, plan).examples, plan)
        snapshots[commit.checkpoint] = learner.snapshot()
        saved = driver.store.checkpoints.load(commit.checkpoint).tensors
        for name, tensor in snapshots[commit.checkpoint].tensors.items():
            np.testing.assert_array_equal(saved[name], tensor, err_msg=name)
