"""The store's format: the names under which values are stored, apart from the names in the code.

Records are immutable, so a migration rewrites none: these tables upgrade them as they are read.
To rename a stored field or array, add a line. `tests/store/test_format.py` fails without it.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from pydantic import AliasChoices, AliasGenerator, BaseModel, ConfigDict, ValidationError
from pydantic_core import to_json

from cl_runtime.errors import CorruptError

FORMAT = 2
"""The version of the store's layout and of everything in it."""

STORED_KEYS: dict[str, dict[str, str]] = {
    "entry": {
        "previous_turn": "previous_champion_entry",
        "hold": "quarantine_reason",
        "watch": "trigger_state",
        "contest": "promotion_state",
        "recalled": "restored_versions",
        "gap": "missing_spans",
    },
    "plan": {
        "restart": "restart_from",
        "accept": "accept_labels",
        "partial": "is_partial",
        "teacher": "teacher_checkpoint",
        "looked": "already_scored",
        "history": "history_spans",
        "scratch": "from_scratch",
        "aside": "keep_main_learner",
    },
    "version": {"line": "training_kind", "entry": "entry_number", "root": "ancestry_root"},
    "state": {
        "entries": "entry_count",
        "rounds": "round_count",
        "looked": "scored_spans",
        "watch": "trigger_state",
        "latest": "latest_version",
        "head": "learner_version",
        "aside": "main_learner",
        "unfinished": "has_unversioned_rows",
        "changed": "needs_migration",
        "contest": "promotion_state",
        "turn": "last_champion_entry",
        "restart": "is_restart_pending",
        "hold": "quarantine_reason",
        "accept": "is_accept_pending",
    },
    "trigger_state": {
        "since": "last_fired_at",
        "fired": "firing_times",
        "retrained": "retrained_at",
        "fresh": "has_new_rows",
        "window": "loss_window",
        "usual_loss": "baseline_loss",
        "windows": "baseline_window_count",
    },
    "drift": {"moved": "drifted_features"},
    "promotion_state": {
        "past": "past_champions",
        "probation": "probation_evidence",
        "defeats": "consecutive_rejections",
        "restarted": "last_restart_version",
        "timeline": "evaluation_blocks",
    },
    "challenger": {
        "entered": "evidence_start_block",
        "stage_began": "stage_started_at",
        "won_with": "rollout_evidence",
        "guest": "candidate_kind",
        "came": "admitted_at_block",
    },
    "evidence": {
        "pending": "open_bins",
        "rows": "row_count",
        "blocks": "block_count",
        "debt": "carried_loss",
        "better": "better_log_e_values",
        "worse": "worse_log_e_values",
        "total": "advantage_sum",
        "exposure": "weight_sum",
        "positives": "positive_count",
        "negatives": "negative_count",
        "tallies": "guard_statistics",
        "fault": "guard_failure",
        "referenced": "is_reference_checked",
    },
    "paired_loss_statistics": {
        "base": "baseline_sum",
        "harm": "degradation_sum",
        "squares": "squared_degradation_sum",
    },
    "evaluation_blocks": {
        "clock": "watermark",
        "lateness": "lateness_histogram",
        "edges": "bin_edges",
        "pending": "open_bins",
        "blocks": "block_count",
        "longest_rows": "max_block_rows",
        "freshness": "recency_gain_sums",
        "error_power": "mean_squared_error",
        "levels": "allan_variance_levels",
    },
    "account": {"stakes": "challenger_seconds", "kind": "machine_kind"},
    "intake_state": {  # Existing MLflow models read `number` and `live`: never rename those.
        "behind": "lag",
        "clock": "watermark",
        "hold": "quarantine_reason",
        "problem": "maintenance_error",
        "begun": "created_at_microseconds",
        "marks": "restore_points",
        "screen": "label_monitor_key",
        "holds": "quarantine_count",
        "consumed": "consumed_keys",
        "sealed": "compacted_block_count",
    },
}
"""For each kind of record: an earlier key, or a field's name in the code, and the key to write.

A field that is not listed is stored under its own name. Lines chain: a to b, then b to c.
"""

RENAMED_ARRAYS: dict[str, str] = {}
"""For checkpoints and live features: a pattern of earlier array names, and its replacement."""


class Record(BaseModel):
    """A value that is stored as JSON. An unknown key is an error, in a record and in the code."""

    model_config = ConfigDict(extra="forbid", validate_by_name=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Pydantic would accept a misspelt name in `update`, and never store its value."""
        if update and (unknown := update.keys() - vars(self).keys()):
            raise AttributeError(f"{type(self).__name__} has no field {min(unknown)!r}")
        return super().model_copy(update=update, deep=deep)


def get_stored_keys(record_kind: str) -> AliasGenerator:
    """The aliases that write a section of STORED_KEYS, and read its earlier keys too."""
    renames = STORED_KEYS[record_kind]

    def get_written_key(name: str) -> str:
        return get_written_key(renames[name]) if name in renames else name

    def get_readable_keys(name: str) -> str | AliasChoices:
        key = get_written_key(name)
        earlier = [other for other in renames if get_written_key(other) == key]
        return AliasChoices(key, *earlier) if earlier else key

    return AliasGenerator(validation_alias=get_readable_keys, serialization_alias=get_written_key)


def encode_record(record: BaseModel) -> bytes:
    """JSON with the stored keys. It keeps NaN and infinity, where `model_dump_json` writes null."""
    return to_json(record.model_dump(by_alias=True), inf_nan_mode="constants")


@contextmanager
def translate_validation_errors(description: str) -> Iterator[None]:
    """Raise CorruptError, naming the key, if the record named `description` does not parse."""
    try:
        yield
    except ValidationError as error:
        first = error.errors()[0]
        problem = " ".join([*map(str, first["loc"]), first["msg"]])
        raise CorruptError(f"cannot read {description}: {problem}") from None


def upgrade_plan(plan: Any) -> Any:
    """Format 1 has one kind of plan, with flags. A set flag that its kind lacks stays, an error."""
    if not isinstance(plan, dict) or "kind" in plan:
        return plan
    flags = ("epoch", "partial", "teacher", "history", "scratch", "aside", "looked")
    fields = {key: value for key, value in plan.items() if value or key not in flags}
    is_fit, line = fields.pop("fit", False), fields.pop("line", None)
    fields.pop("fires", None)  # It follows from the other fields.
    kinds = {
        "main": "first_fit" if is_fit else "update",
        "retrain": "retrain",
        "changed": "migrate",
    }
    if fields.pop("look", False):
        kinds = {"main": "score_only"}
        fields = {key: value for key, value in fields.items() if key not in ("passes", "teacher")}
    return fields | {"kind": kinds.get(line)}


def upgrade_array_name(name: str, checkpoint_meta: Mapping[str, Any] | None = None) -> str:
    """Apply RENAMED_ARRAYS. The weights of a user's model keep the names that its code gives."""
    is_custom = checkpoint_meta and checkpoint_meta.get("model", {}).get("custom")
    if not (is_custom and name.startswith(("model/", "unaveraged/"))):
        for pattern, replacement in RENAMED_ARRAYS.items():
            name = re.sub(pattern, replacement, name)
    return name
