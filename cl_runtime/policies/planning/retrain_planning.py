"""Plans for training that a deferred trigger starts, and for retrains and migrations."""

from collections.abc import Callable, Sequence

from cl_runtime.config.model import ModelConfig
from cl_runtime.data.spans import Span, subtract_spans
from cl_runtime.policies.planning import round_planning
from cl_runtime.policies.planning.plans import MigratePlan, RetrainPlan, RoundPlan

DEFERRED_ROUND_ROWS = 8192
"""Scored rows are trained in rounds of this many, so that the newest are trained last."""
MIGRATION_ROWS = 1 << 20
"""How many of the newest rows a migration trains on, unless `retrain.window` is set."""
_MAX_MIGRATION_PASSES = 4

RefitWindow = tuple[Sequence[Span], Sequence[Span]]
"""Spans of history, and of the stream."""


def plan_deferred_training(
    config: ModelConfig,
    first: int,
    waiting: Sequence[Span],
    take: Callable[[Sequence[Span], int], list[Span]],
    reason: str,
    window: RefitWindow | None = None,
) -> list[RoundPlan]:
    """Plan one version from the scored spans in `waiting`, then a retrain on `window` if given."""
    plans: list[RoundPlan] = []
    size = config.triggers.max_rows or config.features.limit_round_rows(DEFERRED_ROUND_ROWS)
    while waiting:
        spans = take(waiting, size)
        plan = round_planning.plan_stream(config, first + len(plans), spans, reason)
        waiting = subtract_spans(waiting, spans)
        fields = {"already_scored": True, "partial": bool(waiting or window)}
        plans.append(plan.model_copy(update=fields))
    if window:
        plans += plan_refit(RetrainPlan, config, first + len(plans), window, reason)
    return plans


def plan_refit(
    plan_type: type[RetrainPlan | MigratePlan],
    config: ModelConfig,
    first: int,
    window: RefitWindow,
    reason: str,
) -> list[RoundPlan]:
    """Every round of a retrain or a migration on `window`, divided as a first fit is."""
    tagged_spans = [
        span.model_copy(update={"partition": f"{source}{span.partition}"})
        for source, spans in enumerate(window)
        for span in spans
    ]
    plans: list[RoundPlan] = []
    for plan in round_planning.plan_history(config, tagged_spans, first):
        parts: tuple[list[Span], list[Span]] = [], []
        for span in plan.spans:
            untagged = span.model_copy(update={"partition": span.partition[1:]})
            parts[int(span.partition[0])].append(untagged)
        fields = plan.model_dump(include={"number", "seed", "passes", "epoch", "partial"})
        if plan_type is RetrainPlan:
            fields |= {
                "from_scratch": plan.number == first,
                "keep_main_learner": not config.stateless,
            }
        elif not config.training.epochs:
            fields["passes"] = min(plan.passes, _MAX_MIGRATION_PASSES)
        history, spans = map(tuple, parts)
        plans.append(plan_type(history=history, spans=spans, trigger=reason, **fields))
    return plans
