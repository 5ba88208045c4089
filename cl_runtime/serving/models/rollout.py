"""Select the rows that a canary serves, and send shadow traffic to challengers."""

import time
from contextlib import suppress

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.features.examples import Examples
from cl_runtime.features.hashing import hash_strings
from cl_runtime.policies.promotion.records import Challenger
from cl_runtime.serving.models.version_loader import LoadedVersions

_MAX_SHADOW_ROWS = 512
_ROLLOUT_INTERVAL, _EVIDENCE_INTERVAL = 0.05, 1.0
"""Seconds between shadow calls of a challenger after, and in, the `evidence` stage."""


def select_canary_rows(
    rows: pa.Table, canary: Challenger, config: ModelConfig
) -> NDArray[np.bool_]:
    """The mask of rows that `canary` serves. A selected key stays selected as traffic grows."""
    keys = rows[columns.ID]
    if sticky_key := config.rollout.sticky_key:
        keys = pc.coalesce(rows[columns.get_category_name(sticky_key)], keys)
    hashes = hash_strings(keys, f"{config.name} {canary.version}")
    return np.asarray((hashes >> np.uint64(11)) < canary.traffic * 2.0**53)


def send_shadow_traffic(loaded: LoadedVersions, examples: Examples) -> None:
    """Submit a sample of `examples` to each challenger that is due. Only health is recorded."""
    now = time.monotonic()
    for challenger in loaded.challengers:
        version = loaded.by_number[challenger.version]
        interval = _EVIDENCE_INTERVAL if challenger.stage == "evidence" else _ROLLOUT_INTERVAL
        if now - version.shadowed_at >= interval:
            version.shadowed_at = now
            with suppress(TimeoutError):
                version.submit(examples[:_MAX_SHADOW_ROWS])
