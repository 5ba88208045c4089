"""The rollout stages of a winning challenger: shadow, canary steps and approval."""

from collections.abc import Mapping

from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.promotion import guards
from cl_runtime.policies.promotion.records import Challenger, VersionHealth


def check_health(
    version: int, champion: int, health: Mapping[int, VersionHealth], config: ModelConfig
) -> str | None:
    """Why the error rate or the latency of `version` stops its rollout, or None."""
    own, other = health.get(version, VersionHealth()), health.get(champion, VersionHealth())
    return guards.check_error_rate(own, other, config.guards) or guards.check_latency(
        own, other, config.guards
    )


def advance_stage(
    winner: Challenger,
    champion: int,
    health: Mapping[int, VersionHealth],
    config: ModelConfig,
    now: float,
) -> Challenger | None:
    """`winner` in its current stage, or None once it has passed every stage."""
    rollout = config.rollout
    if winner.stage != "approval" and health.get(champion, VersionHealth()).calls:
        if winner.stage != "evidence":
            if not health.get(winner.version, VersionHealth()).calls:
                return winner.model_copy(update={"waiting_for": "replicas to call it"})
            duration = rollout.shadow if winner.stage == "shadow" else rollout.step
            if 0 <= now - winner.stage_started_at < duration:
                return winner
        elif rollout.shadow:
            return _enter_stage(winner, "shadow", 0, f"{rollout.shadow:g} s in shadow", now)
        for fraction in rollout.canary:
            if fraction > winner.traffic:
                waiting = f"{rollout.step:g} s on {fraction * 100:g}% of traffic"
                return _enter_stage(winner, "canary", fraction, waiting, now)
    if not rollout.approval:
        return None
    if winner.stage == "approval":
        return winner
    return _enter_stage(winner, "approval", 0, "approval: cl-runtime promote", now)


def _enter_stage(
    winner: Challenger, stage: str, traffic: float, waiting: str, now: float
) -> Challenger:
    return winner.model_copy(
        update={"stage": stage, "traffic": traffic, "waiting_for": waiting, "stage_started_at": now}
    )
