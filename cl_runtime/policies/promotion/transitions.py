"""Transitions of `PromotionState`. Each returns a new state and does not modify its argument."""

import math
from collections.abc import Mapping

import numpy as np

from cl_runtime.config.model import ModelConfig
from cl_runtime.errors import ConfigError
from cl_runtime.policies.promotion import correlation, evaluation_blocks, guards, sequential_test
from cl_runtime.policies.promotion.policy import PromotionPolicy
from cl_runtime.policies.promotion.records import (
    Challenger,
    Decision,
    Evidence,
    PromotionState,
    VersionHealth,
)
from cl_runtime.policies.promotion.scores import Scores
from cl_runtime.tasks import get_task

PromotionTransition = tuple[PromotionState, list[Decision]]

_YEAR = 365 * 86_400


def observe_scores(state: PromotionState, scores: Scores, config: ModelConfig) -> PromotionState:
    """Add one round's scores to the evidence."""
    champion = state.champion
    if champion is None or champion not in scores.predictions or not len(scores.label):
        return state
    task, blocks, reference = get_task(config), state.evaluation_blocks, scores.reference
    if not blocks.allan_variance_levels and reference and champion in reference.predictions:
        blocks = correlation.update_correlation(blocks, reference.compute_residuals(task, champion))
    information = task.compute_information(scores.predictions[champion], scores.label)
    blocks, assignment = evaluation_blocks.advance_blocks(blocks, scores, information, config.gate)
    # The newest version has adapted most to drift, so its residuals are the closest to pure noise.
    blocks = correlation.update_correlation(
        blocks, scores.compute_residuals(task, max(scores.predictions))
    )
    loss = {version: scores.compute_loss(task, version) for version in scores.predictions}
    champion_loss, scored_versions = (
        loss[champion],
        [c.version for c in state.challengers if c.version in loss],
    )
    if len(scored_versions) > 1:
        blocks = correlation.update_recency_gain(
            blocks, *(scores.weight * loss[scored_versions[i]] for i in (0, -1))
        )

    def update_version_evidence(version: int, evidence: Evidence) -> Evidence:
        if assignment.was_reset:
            evidence = Evidence()
        weight = advantage = np.zeros(len(champion_loss))
        if version in scores.predictions:
            since = -math.inf if evidence.since is None else evidence.since
            weight = scores.weight * (assignment.event_time > since)
            advantage = champion_loss - loss[version]
            evidence = guards.update_guard_statistics(
                evidence, scores, (version, champion), weight, config
            )
        evidence = sequential_test.update_evidence(evidence, assignment, weight, advantage)
        return sequential_test.discount_evidence(
            evidence, evaluation_blocks.get_measured_block_rows(blocks, config.gate)
        )

    state = state.model_copy(update={"evaluation_blocks": blocks})
    state.challengers = [
        c.model_copy(update={"evidence": update_version_evidence(c.version, c.evidence)})
        for c in state.challengers
    ]
    if state.previous is not None:
        state.probation_evidence = update_version_evidence(state.previous, state.probation_evidence)
    return state


def admit_version(
    state: PromotionState,
    version: int,
    trained_until: float | None,
    config: ModelConfig,
    now: float,
    candidate_kind: str | None = None,
) -> PromotionTransition:
    """Add `version` as a challenger. The previous newest one gets a slot, or is superseded.

    `candidate_kind` is the training kind of a version that is not from the main learner.
    """
    if version in state.versions:
        return state, []
    policy = PromotionPolicy(state, config)
    if state.champion is None:
        policy.state.champion = version
        decision = Decision(
            outcome="promoted", version=version, champion=None, reason="first version"
        )
        return policy.state, [decision]
    if candidate_kind:
        policy.supersede_candidates(candidate_kind)
    else:
        policy.assign_newest_slot()
    watermark = state.evaluation_blocks.watermark
    times = [t for t in (watermark, trained_until) if t is not None and math.isfinite(t)]
    since = max(times, default=None)
    if (
        watermark is not None and max(times) > watermark + _YEAR
    ):  # An outlier would exclude all rows.
        since = watermark
    challenger = Challenger(
        version=version,
        evidence=Evidence(since=since),
        evidence_start_block=state.evaluation_blocks.block_count,
        stage_started_at=now,
        candidate_kind=candidate_kind,
        admitted_at_block=state.evaluation_blocks.block_count,
    )
    policy.state.challengers.append(challenger)
    return policy.get_result()


def apply_gate(
    state: PromotionState,
    config: ModelConfig,
    now: float,
    health: Mapping[int, VersionHealth] | None = None,
) -> PromotionTransition:
    """Apply the gate's rules, and advance the rollout of a challenger that has won."""
    if state.champion is None:
        return state, []
    policy = PromotionPolicy(state, config)
    policy.check_probation(health or {})
    policy.remove_rejected(health or {})
    policy.advance_rollout(health or {}, now)
    return policy.get_result()


def promote_version(
    state: PromotionState, version: int | None, config: ModelConfig, by: str, reason: str, pin: bool
) -> PromotionTransition:
    """Make `version` the champion. The default is the one in rollout, or else the newest."""
    if version is None:
        if not state.challengers:
            raise ConfigError("there is no challenger to promote: name a version")
        version = max(state.challengers, key=lambda c: (c.stage != "evidence", c.version)).version
    policy = PromotionPolicy(state, config, by)
    if version != state.champion:
        policy.promote(version, reason)
    policy.set_pinned(pin, reason)
    return policy.get_result()


def roll_back_version(
    state: PromotionState, version: int | None, config: ModelConfig, by: str, reason: str, pin: bool
) -> PromotionTransition:
    """Roll back to `version`. The default is the previous champion."""
    if version is None:
        if not state.past_champions:
            raise ConfigError("there is no earlier champion to return to: name a version")
        version = state.past_champions[-1]
    policy = PromotionPolicy(state, config, by)
    if version != state.champion:
        policy.roll_back(version, reason)
    policy.set_pinned(pin, reason)
    return policy.get_result()


def set_pin(
    state: PromotionState, pin: bool, config: ModelConfig, by: str, reason: str
) -> PromotionTransition:
    """Pin the champion, so that only an operator can replace it, or unpin it."""
    if state.champion is None:
        raise ConfigError("there is no champion yet")
    policy = PromotionPolicy(state, config, by)
    policy.set_pinned(pin, reason)
    return policy.get_result()
