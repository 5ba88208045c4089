"""The anytime-valid sequential test that a version's loss is lower than the champion's.

A block's advantage is its weighted sum of paired loss differences, divided by a bound that was set
before the block, and clipped to [-1, 1]. For a fixed bet fraction s and advantages x with
conditional means m, prod(1 + s x) exp(-s sum(m)) is a supermartingale, since 1 + s m <= exp(s m).
So by Ville's inequality, the e-value prod(1 + s x) reaches 1 / level while sum(m) <= 0 with
probability at most that level, under any dependence between blocks. The same holds for a mixture
over bet fractions, which also gives the confidence sequence.
"""

import math
from typing import Any

import numpy as np

from cl_runtime.policies.promotion.evaluation_blocks import BinAssignment
from cl_runtime.policies.promotion.records import Evidence
from cl_runtime.tasks.base import Floats

BET_FRACTIONS = (0.1, 0.3, 0.6, 0.9)
_MIXTURE_WEIGHTS = (0.1, 0.2, 0.3, 0.4)
_CLIP_FACTOR = 1.5
"""The clipping bound, in root mean squares of the earlier blocks' advantages."""
_VARIANCE_WINDOW_BLOCKS = 8
_MAX_VARIANCE_RATIO = 16
"""The cap on one block's squared advantage in the variance, as a multiple of that variance."""


def update_evidence(
    evidence: Evidence, assignment: BinAssignment, weight: Floats, advantage: Floats
) -> Evidence:
    """Add a round's rows, and update the e-values with each closed block. Weight 0 omits a row."""
    gain = weight * advantage
    blocks, open_bins = assignment.sum_columns(
        evidence.open_bins, np.sign(weight), weight, gain, gain**2
    )
    variance, carried_loss, block_count = (
        evidence.variance,
        evidence.carried_loss,
        evidence.block_count,
    )
    row_count, advantage_sum, weight_sum = (
        evidence.row_count,
        evidence.advantage_sum,
        evidence.weight_sum,
    )
    outcomes = []
    for rows, block_weight, block_gain, squares in blocks:
        if not rows:
            continue
        sample = max(block_gain**2, squares)
        if variance > 1e-100:
            bound = _CLIP_FACTOR * math.sqrt(variance)
            # A loss beyond the bound carries over to later blocks. A gain beyond it is clipped.
            adjusted_gain, carried_loss = (
                block_gain + carried_loss,
                min(block_gain + carried_loss + bound, 0),
            )
            clipped_gain = max(-1, min(block_gain / bound, 1))
            outcomes.append((max(-1, min(adjusted_gain / bound, 1)), -clipped_gain))
            advantage_sum, weight_sum = (
                advantage_sum + clipped_gain,
                weight_sum + block_weight / bound,
            )
            sample = min(sample, _MAX_VARIANCE_RATIO * variance)
        row_count, block_count = row_count + int(rows), block_count + 1
        variance += (sample - variance) / min(block_count, _VARIANCE_WINDOW_BLOCKS)
    update: dict[str, Any] = {"open_bins": open_bins if any(bin[0] for bin in open_bins) else []}
    update |= {
        "variance": variance,
        "carried_loss": carried_loss,
        "block_count": block_count,
        "row_count": row_count,
    }
    if outcomes:
        log_e_values = np.log1p(np.multiply.outer(outcomes, BET_FRACTIONS)).sum(axis=0)
        better, worse = (
            log_e_values
            + (
                [evidence.better_log_e_values, evidence.worse_log_e_values]
                if evidence.better_log_e_values
                else 0
            )
        ).tolist()
        update |= {
            "better_log_e_values": better,
            "worse_log_e_values": worse,
            "advantage_sum": advantage_sum,
            "weight_sum": weight_sum,
        }
    return evidence.model_copy(update=update)


def discount_evidence(evidence: Evidence, block_rows: int) -> Evidence:
    """Scale down log e-values from blocks that were less than half of `block_rows` long."""
    if not evidence.better_log_e_values:
        return evidence
    used_block_rows = max(evidence.block_rows, evidence.row_count // evidence.block_count)
    if block_rows <= 2 * used_block_rows:
        return evidence
    better, worse = (
        [min(log, log * used_block_rows / block_rows) for log in logs]
        for logs in (evidence.better_log_e_values, evidence.worse_log_e_values)
    )
    return evidence.model_copy(
        update={
            "better_log_e_values": better,
            "worse_log_e_values": worse,
            "block_rows": block_rows,
        }
    )


def compute_progress(log_e_values: list[float], level: float) -> float:
    """The mixture's log e-value as a fraction of the threshold: 1 or more is significant.

    >>> round(compute_progress([math.log(20)] * 4, 0.05), 6)
    1.0
    """
    return _compute_log_e_value(log_e_values, 0)[0] / -math.log(level) if log_e_values else 0.0


def estimate_effect(evidence: Evidence, level: float) -> dict[str, Any]:
    """The mean advantage per row, with one-sided anytime-valid confidence bounds at `level`."""
    if not evidence.weight_sum:
        return {"rows": evidence.row_count}
    return {
        "effect": evidence.advantage_sum / evidence.weight_sum,
        "lower": _compute_lower_bound(evidence.better_log_e_values, level) / evidence.weight_sum,
        "upper": -_compute_lower_bound(evidence.worse_log_e_values, level) / evidence.weight_sum,
        "rows": evidence.row_count,
    }


def _compute_log_e_value(log_e_values: list[float], shift: float) -> tuple[float, float]:
    """The mixture's log e-value if the conditional means sum to `shift`, and its negated slope."""
    shifted = [
        log - fraction * shift for log, fraction in zip(log_e_values, BET_FRACTIONS, strict=True)
    ]
    maximum = max(shifted)
    terms = [
        weight * math.exp(log - maximum)
        for log, weight in zip(shifted, _MIXTURE_WEIGHTS, strict=True)
    ]
    slope = sum(term * fraction for term, fraction in zip(terms, BET_FRACTIONS, strict=True)) / sum(
        terms
    )
    return maximum + math.log(sum(terms)), slope


def _compute_lower_bound(log_e_values: list[float], level: float) -> float:
    """The lower confidence bound on the sum of the advantages' conditional means."""
    shift = 0.0
    for _ in range(12):  # Newton's method, on a convex function
        log_e_value, slope = _compute_log_e_value(log_e_values, shift)
        shift += (log_e_value + math.log(level)) / slope
    return shift
