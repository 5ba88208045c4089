"""Dead letters: the position of each rejected record, and the reason for its rejection."""

import re
from typing import TYPE_CHECKING

import orjson

from cl_runtime.policies.planning.plans import RoundPlan
from cl_runtime.store.model_store import ModelStore

if TYPE_CHECKING:
    import pyarrow as pa

PREFIX = "dead-letters/"


def get_key(round_number: int) -> str:
    return f"{PREFIX}{round_number:012}.jsonl"


def write_dead_letters(store: ModelStore, plan: RoundPlan, rejected: "pa.Table") -> None:
    """Write one line for each rejected row. Idempotent; call it before the commit."""
    from cl_runtime.data.rows import ERROR, ID, OFFSET, PARTITION

    if not len(rejected):
        return
    positions = rejected.select([PARTITION, OFFSET, ID, ERROR]).rename_columns({ERROR: "reason"})
    origin = {"round": plan.number, "source": plan.source}
    records = [origin | position for position in positions.to_pylist()]
    if not store.config.retains_rows:
        records = [x | {ID: None, "reason": redact_values(x["reason"])} for x in records]
    store.blobs.put(get_key(plan.number), b"".join(orjson.dumps(x) + b"\n" for x in records))


def redact_values(reason: str) -> str:
    """Return `reason` with its field and error, but no value from the record.

    >>> redact_values("age: 'Ann is 30' is not a number")
    'age: is not a number'
    >>> redact_values("record: is not valid JSON (Extra data): '{} has'")
    'record: is not valid JSON'
    """
    field, _, rest = reason.partition(": ")
    if field in ("record", "line"):
        return f"{field}: {re.split(r'[:(]', rest)[0].strip()}"
    verb = re.fullmatch(r"(?s).*\b((?:is|has|does|have) .*)", rest)
    return f"{field}: {verb[1] if verb else 'cannot be read'}"
