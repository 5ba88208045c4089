"""Deferred triggers: rows are scored on arrival, and trained when a trigger fires."""

import math
from collections.abc import Callable, Container
from dataclasses import dataclass
from datetime import UTC, datetime

import numpy as np
from cronsim import CronSim

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.triggers import TriggerKind, TriggerRule
from cl_runtime.errors import ConfigError
from cl_runtime.features.drift_report import Drift
from cl_runtime.policies.planning.backlog_trigger import TriggerResult
from cl_runtime.policies.planning.plans import FirstFitPlan, RetrainPlan, RoundPlan
from cl_runtime.policies.planning.trigger_state import TriggerState
from cl_runtime.policies.promotion.records import PromotionState
from cl_runtime.policies.promotion.scores import Scores
from cl_runtime.tasks import get_task

_DAY = 86_400
_BASELINE_WINDOWS = 16
"""The length of the baseline loss's moving average, in windows."""
_SIGNIFICANCE = 3
"""Standard errors."""
_MAX_NAMED_FEATURES = 5


@dataclass(frozen=True)
class Situation:
    """The input of a trigger, including a user's custom trigger."""

    now: float
    """Seconds since 1970. In a backtest it is event time, or the row's number if there is none."""
    rows: int
    """The count of rows that are scored and not yet trained."""
    age: int
    """The count of rows trained so far, including history."""
    watch: TriggerState
    drift: Drift
    flush: bool = False
    """Whether the input has ended."""


CustomTrigger = Callable[[Situation], object]


def load_custom_trigger(config: ModelConfig) -> CustomTrigger | None:
    """Load the user's trigger. An exception in it pauses training, and does not affect serving."""
    if not (plugin := config.triggers.custom):
        return None
    function = plugin.load()

    def call(situation: Situation) -> object:
        try:
            return function(situation, **plugin.options)
        except Exception as error:
            raise ConfigError(f"the trigger {plugin.use} raised {error!r}") from error

    return call


def evaluate_triggers(
    config: ModelConfig, situation: Situation, custom: CustomTrigger | None = None
) -> TriggerResult:
    """Whether to train the scored rows now, and the reason."""
    triggers, fired = config.triggers, situation.watch.fired
    if situation.flush or triggers.continuous:
        return TriggerResult(situation.rows, f"the last {situation.rows:,} rows")
    if fired and fired[-1] <= situation.now < fired[-1] + triggers.cooldown:
        return TriggerResult(0, f"{situation.rows:,} rows wait for the cool-down to end")
    if (cap := triggers.daily_cap) and sum(
        time <= situation.now < time + _DAY for time in fired
    ) >= cap:
        return TriggerResult(0, f"{situation.rows:,} rows wait: the daily cap of {cap} is reached")
    if not triggers.kinds:
        return TriggerResult(situation.rows, f"{situation.rows:,} rows were waiting")
    reasons = {
        k: reason
        for k in triggers.kinds
        if (reason := _evaluate_trigger(k, config, situation, custom))
    }
    rule = (
        TriggerRule(**{triggers.when: triggers.kinds})
        if isinstance(triggers.when, str)
        else triggers.when
    )
    if causes := _find_causes(rule, reasons):
        return TriggerResult(
            situation.rows, "; ".join(reasons[kind] for kind in causes), frozenset(causes)
        )
    unfired_kinds = ", ".join(kind for kind in triggers.kinds if kind not in reasons)
    return TriggerResult(0, f"{situation.rows:,} rows wait for a trigger: {unfired_kinds}")


def is_retrain_due(
    config: ModelConfig, state: TriggerState, promotion_state: PromotionState, now: float
) -> bool:
    """Whether `retrain.schedule` is due, with new rows and no undecided retrain challenger."""
    schedule = config.retrain.schedule if config.retrain else None
    has_challenger = any(
        challenger.candidate_kind == "retrain" for challenger in promotion_state.challengers
    )
    return bool(
        schedule
        and state.fresh
        and not has_challenger
        and _has_elapsed(schedule, state.retrained, now)
    )


def list_deadlines(config: ModelConfig, state: TriggerState) -> list[float]:
    """The times at which a trigger or `retrain.schedule` may become due without new rows."""
    triggers = config.triggers
    timers = [(triggers.schedule, state.since)]
    timers += [(config.retrain.schedule, state.retrained)] if config.retrain else []
    timers += [(triggers.cooldown, time) for time in state.fired[-1:]]
    timers += [(_DAY, time) for time in state.fired if triggers.daily_cap]
    return [
        _get_next_time(period, since) for period, since in timers if period and since is not None
    ]


def update_trigger_state(
    state: TriggerState, plan: RoundPlan, config: ModelConfig, now: float
) -> TriggerState:
    """The trigger state after the round of `plan` has been committed."""
    state = state.model_copy()
    if state.since is None or isinstance(plan, FirstFitPlan):
        state.since = state.retrained = now
    elif isinstance(plan, RetrainPlan):
        state.retrained, state.fresh = now, False
    elif plan.consumes_rows:
        state.fresh = True
    if plan.completes_trigger:
        state.since, state.alarms = now, {}
        state.fired = [*state.fired, now][-(config.triggers.daily_cap or 1) :]
    return state


def update_drift_alarm(
    state: TriggerState, drift: Drift | None, config: ModelConfig
) -> TriggerState:
    """Raise the `drift` alarm if a drift trigger is configured and features have drifted."""
    if not (config.triggers.drift and drift and drift.moved):
        return state
    omitted_count = len(drift.moved) - _MAX_NAMED_FEATURES
    names = ", ".join(drift.moved[:_MAX_NAMED_FEATURES]) + (
        f" and {omitted_count} more" if omitted_count > 0 else ""
    )
    return state.model_copy(update={"alarms": state.alarms | {"drift": f"drift in {names}"}})


def update_loss_monitor(
    state: TriggerState, scores: Scores, champion: int | None, config: ModelConfig
) -> TriggerState:
    """Add the champion's losses, and raise the `performance` alarm if a window's mean is too
    high."""
    trigger = config.triggers.performance
    if not trigger or champion is None or champion not in scores.predictions:
        return state
    state, loss = state.model_copy(), scores.compute_loss(get_task(config), champion)
    if not state.windows and (reference := scores.reference) and champion in reference.predictions:
        reference_loss = np.average(
            reference.compute_loss(get_task(config), champion), weights=reference.weight
        )
        state.usual_loss, state.windows = float(reference_loss), 1
    terms = np.column_stack(
        [np.ones(len(loss)), scores.weight[:, None] * loss[:, None] ** [0, 1, 2]]
    )
    remaining_rows = max(trigger.window - int(state.window[0]), 0)
    for part in np.split(terms, range(remaining_rows, len(loss), trigger.window)):
        state.window = rows, weight, total, squares = tuple((part.sum(0) + state.window).tolist())
        if rows < trigger.window:
            continue
        mean, baseline = total / weight, state.usual_loss if state.windows else math.inf
        noise = _SIGNIFICANCE * math.sqrt(max(squares / weight - mean**2, 0) / rows)
        if mean > (limit := trigger.above or baseline + max(baseline * trigger.worse_by, noise)):
            reason = f"the champion's {get_task(config).loss_name} was {mean:.3g}, over {limit:.3g}"
            state.alarms = state.alarms | {"performance": reason}
        state.window, state.windows = (0, 0, 0, 0), min(state.windows + 1, _BASELINE_WINDOWS)
        state.usual_loss += (mean - state.usual_loss) / state.windows
    return state


def _evaluate_trigger(
    kind: TriggerKind, config: ModelConfig, situation: Situation, custom: CustomTrigger | None
) -> str | None:
    """The reason that the trigger `kind` fires, or None."""
    schedule, volume = config.triggers.schedule, config.triggers.volume
    if kind == "schedule" and schedule:
        return (
            "the schedule" if _has_elapsed(schedule, situation.watch.since, situation.now) else None
        )
    if kind == "volume" and volume:
        min_rows = float(volume[:-1]) / 100 * situation.age if isinstance(volume, str) else volume
        return f"a volume of {situation.rows:,} rows" if situation.rows >= min_rows else None
    if kind == "custom" and custom and (reason := custom(situation)):
        return reason if isinstance(reason, str) else "the custom trigger"
    return situation.watch.alarms.get(kind)


def _find_causes(
    rule: TriggerRule | TriggerKind, fired: Container[TriggerKind]
) -> list[TriggerKind]:
    """The triggers of `fired` that satisfy `rule`, or none if it is not satisfied."""
    if isinstance(rule, str):
        return [rule] if rule in fired else []
    parts = [_find_causes(part, fired) for part in rule.any or rule.all]
    return [kind for part in parts for kind in part] if rule.any or all(parts) else []


def _has_elapsed(schedule: float | str, since: float | None, now: float) -> bool:
    """Whether a scheduled time lies in (`since`, `now`]. Several missed times count as one.

    >>> _has_elapsed("0 3 * * *", 0, 2 * 3600), _has_elapsed("0 3 * * *", 0, 3 * 3600)
    (False, True)
    """
    return since is None or _get_next_time(schedule, since) <= now


def _get_next_time(schedule: float | str, since: float) -> float:
    if not isinstance(schedule, str):
        return since + schedule
    following = next(CronSim(schedule, datetime.fromtimestamp(since, UTC)), None)
    return following.timestamp() if following else math.inf
