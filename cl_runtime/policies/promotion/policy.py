"""The rules that promote, reject, evict and roll back versions."""

from collections.abc import Mapping
from typing import Any

from cl_runtime.config.model import ModelConfig
from cl_runtime.policies.promotion import guards, rollout, sequential_test
from cl_runtime.policies.promotion.records import (
    Challenger,
    Decision,
    Evidence,
    PromotionState,
    VersionHealth,
)
from cl_runtime.tasks import get_task

MAX_PAST_CHAMPIONS = 8
_MIN_SLOT_GAP_BLOCKS = 4
"""The minimum number of blocks between the starts of two challengers with slots."""
_PROTECTED_PROGRESS = 0.1
"""The test progress that protects a challenger from eviction, unless an eviction is overdue."""
_CANDIDATE_EXPIRY_FACTOR = 4
"""How long a challenger with a `candidate_kind` is tested, in multiples of `gate.patience`."""


class PromotionPolicy:
    """Modifies its own copy of a `PromotionState`, and records each decision."""

    def __init__(self, state: PromotionState, config: ModelConfig, by: str = "gate") -> None:
        self.state = state.model_copy(update={"challengers": list(state.challengers)})
        self.config, self.by, self.error_level = config, by, config.gate.error_level
        self.decisions: list[Decision] = []

    def get_result(self) -> tuple[PromotionState, list[Decision]]:
        self.state.challengers = [
            c.model_copy(update={"waiting_for": self._describe_wait(c)})
            if c.stage == "evidence"
            else c
            for c in self.state.challengers
        ]
        return self.state, self.decisions

    def assign_newest_slot(self) -> None:
        """Keep the learner's newest challenger in a slot, or supersede it.

        Slots are assigned at least `_MIN_SLOT_GAP_BLOCKS` blocks apart. If all `gate.seats` are
        occupied, the weakest challenger with at least `gate.patience` blocks may be evicted.
        """
        if not (main_challengers := [c for c in self.state.challengers if not c.candidate_kind]):
            return
        *others, newest = main_challengers
        testing = [c for c in others if c.stage == "evidence"]
        if not testing or newest.stage != "evidence":
            return
        gate = self.config.gate
        if (
            newest.evidence_start_block - testing[-1].evidence_start_block >= _MIN_SLOT_GAP_BLOCKS
            or newest.evidence.block_count >= _MIN_SLOT_GAP_BLOCKS
        ):
            if len(testing) < gate.seats:
                return
            evictable = [c for c in testing if c.evidence.block_count >= gate.patience]
            weakest = min(evictable, key=self._compute_progress, default=None)
            is_overdue = testing[-1].evidence.block_count >= 2 * gate.patience
            if weakest and (is_overdue or self._compute_progress(weakest) < _PROTECTED_PROGRESS):
                self.state.consecutive_rejections = []
                reason = f"undecided after {weakest.evidence.block_count} blocks"
                return self._remove_challenger(weakest, "expired", reason)
        self._remove_challenger(newest, "superseded", "a newer version came before a seat was free")

    def supersede_candidates(self, kind: str) -> None:
        for challenger in list(self.state.challengers):
            if challenger.candidate_kind == kind and challenger.stage == "evidence":
                self._remove_challenger(challenger, "superseded", f"a newer {kind} version came")

    def check_probation(self, health: Mapping[int, VersionHealth]) -> None:
        """Roll back if the champion fails or `previous` is better; confirm it when probation
        ends."""
        state, evidence = self.state, self.state.probation_evidence
        champion, previous = state.champion, state.previous
        if champion is None or previous is None:
            return
        own, other = health.get(champion, VersionHealth()), health.get(previous, VersionHealth())
        reason = guards.check_error_rate(own, other, self.config.guards)
        if (
            not evidence.guard_failure
            and sequential_test.compute_progress(evidence.better_log_e_values, self.error_level)
            >= 1
        ):
            reason = f"the old champion proved to have the lower {get_task(self.config).loss_name}"
        if reason and not state.pinned:
            self.roll_back(previous, reason)
        elif evidence.block_count >= self.config.rollout.probation:
            reason = f"the old champion did no better in {evidence.block_count} blocks"
            self._record_decision(
                "confirmed", champion, reason, champion=previous, rows=evidence.row_count
            )
            state.previous, state.probation_evidence = None, Evidence()

    def remove_rejected(self, health: Mapping[int, VersionHealth]) -> None:
        """Remove the challengers that have lost, failed a guard or expired."""
        state = self.state
        assert state.champion is not None
        if any(
            c.evidence.advantage_sum > 0 and not c.evidence.guard_failure for c in state.challengers
        ):
            state.consecutive_rejections = []  # The learner can still improve on the champion.
        for challenger in list(state.challengers):
            evidence, failure = challenger.evidence, challenger.evidence.guard_failure
            if self._has_won(challenger):
                failure = failure or guards.find_degradation(evidence, self.config.guards)
            if challenger.stage != "evidence":
                version = challenger.version
                failure = failure or rollout.check_health(
                    version, state.champion, health, self.config
                )
            if failure:
                self._remove_challenger(challenger, "blocked", failure)
            elif (
                sequential_test.compute_progress(evidence.worse_log_e_values, self.error_level) >= 1
            ):
                self._remove_challenger(
                    challenger, "lost", f"its {get_task(self.config).loss_name} proved higher"
                )
            elif self._has_expired(challenger):
                self._remove_challenger(
                    challenger, "expired", f"undecided after {evidence.block_count} blocks"
                )
            else:
                continue
            is_from_learner = (
                not challenger.candidate_kind and challenger.version > state.last_restart_version
            )
            if is_from_learner and (evidence.guard_failure or not failure):
                self._record_rejection(challenger.version)

    def advance_rollout(self, health: Mapping[int, VersionHealth], now: float) -> None:
        """Advance one winner: the one already in rollout, or else the newest."""
        state = self.state
        winners = [c for c in state.challengers if self._has_won(c)]
        if state.pinned or not winners:
            return
        assert state.champion is not None
        winner = max(winners, key=lambda c: (c.stage != "evidence", c.version))
        advanced = rollout.advance_stage(winner, state.champion, health, self.config, now)
        if advanced is None:
            return self.promote(
                winner.version, f"its {get_task(self.config).loss_name} proved lower"
            )
        if winner.stage == "evidence":
            evidence = winner.evidence.model_copy(update={"open_bins": [], "guard_statistics": {}})
            advanced = advanced.model_copy(update={"rollout_evidence": evidence})
        state.challengers = [advanced if c is winner else c for c in state.challengers]
        if (advanced.stage, advanced.traffic) != (winner.stage, winner.traffic):
            reason = f"now waits for {advanced.waiting_for}"
            self._record_decision("advanced", winner.version, reason, winner.evidence)

    def promote(self, version: int, reason: str) -> None:
        state, old_champion = self.state, self.state.champion
        kind = next((c.candidate_kind for c in state.challengers if c.version == version), None)
        newest = max(state.versions, default=version)
        self._change_champion("promoted", version, reason)
        if kind:
            self._record_decision(
                "restart", version, f"the learner goes on from this {kind} version"
            )
            state.last_restart_version = newest
        if old_champion is not None:
            state.past_champions = [
                *(v for v in state.past_champions if v != version),
                old_champion,
            ][-MAX_PAST_CHAMPIONS:]
            if self.config.rollout.probation:
                state.previous, state.probation_evidence = (
                    old_champion,
                    Evidence(since=state.evaluation_blocks.watermark),
                )

    def roll_back(self, version: int, reason: str) -> None:
        self._change_champion("rolled_back", version, reason)
        past = self.state.past_champions
        self.state.past_champions = past[: past.index(version)] if version in past else past

    def set_pinned(self, pinned: bool, reason: str) -> None:
        state = self.state
        if pinned == state.pinned or state.champion is None:
            return
        state.pinned = pinned
        self._record_decision("pinned" if pinned else "unpinned", state.champion, reason)
        reset_fields = {"stage": "evidence", "traffic": 0}
        state.challengers = [c.model_copy(update=reset_fields) for c in state.challengers]

    def _change_champion(self, outcome: str, version: int, reason: str) -> None:
        """Change the champion, and reset all evidence, which was relative to the old one."""
        state = self.state
        evidence_by_version = {
            c.version: c.rollout_evidence or c.evidence for c in state.challengers
        }
        evidence = (
            state.probation_evidence
            if version == state.previous
            else evidence_by_version.get(version)
        )
        self._record_decision(outcome, version, reason, evidence)
        state.challengers = [c for c in state.challengers if c.version != version]
        watermark = state.evaluation_blocks.watermark
        main_challengers = [c for c in state.challengers if not c.candidate_kind]
        for challenger in main_challengers:
            if challenger is not main_challengers[-1] or challenger.version < version:
                self._remove_challenger(
                    challenger, "superseded", f"version {version} became champion"
                )
        for i, challenger in enumerate(state.challengers):
            times = [t for t in (watermark, challenger.evidence.since) if t is not None]
            state.challengers[i] = Challenger(
                version=challenger.version,
                evidence=Evidence(
                    since=max(times, default=None), guard_failure=challenger.evidence.guard_failure
                ),
                evidence_start_block=state.evaluation_blocks.block_count,
                candidate_kind=challenger.candidate_kind,
                admitted_at_block=challenger.admitted_at_block,
            )
        state.champion, state.previous, state.probation_evidence = version, None, Evidence()
        state.consecutive_rejections = []

    def _record_rejection(self, version: int) -> None:
        """Restart the learner after `gate.restart_after` consecutive rejections."""
        state, limit = self.state, self.config.gate.restart_after
        if not limit:
            return
        state.consecutive_rejections = [*state.consecutive_rejections, version]
        if len(state.consecutive_rejections) >= limit:
            newest = max(*state.consecutive_rejections, version, *state.versions)
            reason = f"{len(state.consecutive_rejections)} challengers lost in a row"
            self._record_decision(
                "restart", newest, reason, suspects=(min(state.consecutive_rejections), newest)
            )
            state.consecutive_rejections, state.last_restart_version = [], newest

    def _has_expired(self, challenger: Challenger) -> bool:
        elapsed_blocks = self.state.evaluation_blocks.block_count - challenger.admitted_at_block
        is_over_limit = (
            bool(challenger.candidate_kind)
            and elapsed_blocks >= _CANDIDATE_EXPIRY_FACTOR * self.config.gate.patience
        )
        return is_over_limit and not self._has_won(challenger)

    def _has_won(self, challenger: Challenger) -> bool:
        if challenger.stage != "evidence":
            return True
        return self._compute_progress(challenger) >= 1 and not guards.find_missing_evidence(
            challenger.evidence, self.config
        )

    def _compute_progress(self, challenger: Challenger) -> float:
        return sequential_test.compute_progress(
            challenger.evidence.better_log_e_values, self.error_level
        )

    def _describe_wait(self, challenger: Challenger) -> str:
        evidence, progress = challenger.evidence, self._compute_progress(challenger)
        if not evidence.block_count:
            return "a block of labels to fill and mature" if evidence.open_bins else "labels"
        if progress < 1:
            return f"evidence: {max(progress, 0):.0%} of a win after {evidence.row_count:,} rows"
        blocker = "the champion to be unpinned" if self.state.pinned else "another rollout to end"
        return guards.find_missing_evidence(evidence, self.config) or blocker

    def _remove_challenger(self, challenger: Challenger, outcome: str, reason: str) -> None:
        self.state.challengers = [c for c in self.state.challengers if c is not challenger]
        self._record_decision(outcome, challenger.version, reason, challenger.evidence)

    def _record_decision(
        self,
        outcome: Any,
        version: int,
        reason: str,
        evidence: Evidence | None = None,
        **extra_fields: Any,
    ) -> None:
        estimate = sequential_test.estimate_effect(evidence, self.error_level) if evidence else {}
        fields: dict[str, Any] = (
            {"champion": self.state.champion, "by": self.by} | estimate | extra_fields
        )
        self.decisions.append(Decision(outcome=outcome, version=version, reason=reason, **fields))
