"""Manual control of a model. Each command writes to the ledger, and needs no running controller."""

import getpass
from collections.abc import Callable

from cl_runtime.config.load import ConfigLike, load_config
from cl_runtime.config.model import ModelConfig
from cl_runtime.data.spans import Span
from cl_runtime.errors import ConfigError
from cl_runtime.policies.promotion import transitions
from cl_runtime.policies.promotion.records import Decision, PromotionState
from cl_runtime.store.checkpoints.snapshot import MODEL_PREFIX
from cl_runtime.store.ingestion.ingestion_state import accept_quarantine
from cl_runtime.store.ledger import lineage as lineages
from cl_runtime.store.ledger.entries import AcceptEntry, DecisionEntry, SkipEntry
from cl_runtime.store.ledger.state import LedgerState
from cl_runtime.store.model_store import ModelStore

_PromotionRule = Callable[[PromotionState], tuple[PromotionState, list[Decision]]]


def lineage(config: ConfigLike, version: int | None = None) -> lineages.Lineage:
    """Return a version's parent, spans, triggers and evidence. The default is the champion."""
    return lineages.read_lineage(ModelStore(load_config(config)), version)


def promote(
    config: ConfigLike,
    version: int | None = None,
    *,
    reason: str = "",
    pin: bool = False,
    by: str | None = None,
) -> list[Decision]:
    """Make `version` the champion. The default is the version in rollout, or else the newest."""
    model = load_config(config)
    return _apply_rule(
        model,
        lambda c: transitions.promote_version(c, version, model, _resolve_user(by), reason, pin),
    )


def rollback(
    config: ConfigLike,
    version: int | None = None,
    *,
    reason: str = "",
    pin: bool = False,
    by: str | None = None,
) -> list[Decision]:
    """Restore `version` as the champion. The default is the previous champion."""
    model = load_config(config)
    return _apply_rule(
        model,
        lambda c: transitions.roll_back_version(c, version, model, _resolve_user(by), reason, pin),
    )


def unpin(config: ConfigLike, *, reason: str = "", by: str | None = None) -> list[Decision]:
    """Let the gate replace the champion again."""
    model = load_config(config)
    return _apply_rule(
        model, lambda c: transitions.set_pin(c, False, model, _resolve_user(by), reason)
    )


def skip(config: ConfigLike, *, by: str | None = None) -> list[Span]:
    """Skip the missing records that paused a model. Returns their spans."""

    def make_entry(state: LedgerState) -> SkipEntry:
        if not (state.paused and state.paused.missing_spans):
            raise ConfigError("no gap in the stream has stopped this model: nothing to skip")
        return SkipEntry(
            spans=state.paused.missing_spans,
            by=_resolve_user(by),
            drops_restart=any(
                plan.restart not in (None, state.main_learner) for plan in state.open_plans
            ),
            drops_accept=any(plan.accept for plan in state.open_plans),
        )

    entry = ModelStore(load_config(config)).ledger.transact(make_entry)
    assert isinstance(entry, SkipEntry)
    return entry.spans


def accept(config: ConfigLike, *, by: str | None = None) -> str:
    """Accept quarantined labels, or resume after a pause without retries. Returns the cause."""
    store = ModelStore(load_config(config))
    quarantine_reason = accept_quarantine(store)

    def make_entry(state: LedgerState) -> AcceptEntry:
        pause_reason = state.paused.reason if state.paused and not state.paused.retry else None
        if not (cause := quarantine_reason or state.quarantine_reason or pause_reason):
            raise ConfigError("nothing is waiting to be accepted")
        return AcceptEntry(cause=cause, by=_resolve_user(by))

    entry = store.ledger.transact(make_entry)
    assert isinstance(entry, AcceptEntry)
    return entry.cause


def _apply_rule(config: ModelConfig, rule: _PromotionRule) -> list[Decision]:
    store = ModelStore(config)

    def make_entry(state: LedgerState) -> DecisionEntry:
        promotion, decisions = rule(state.promotion_state)
        recalled = [
            store.ledger.read_version(n) for n in promotion.versions if n not in state.versions
        ]
        for version in recalled:
            store.checkpoints.load(version.checkpoint, prefix=MODEL_PREFIX)  # It may have expired.
        return DecisionEntry(
            promotion_state=promotion, decisions=decisions, restored_versions=recalled
        )

    entry = store.ledger.transact(make_entry)
    assert isinstance(entry, DecisionEntry)
    return entry.decisions


def _resolve_user(by: str | None) -> str:
    return by or getpass.getuser()
