"""Divides event time into blocks, and closes each once its labels have matured.

Rows are assigned to short bins by event time, in any order of arrival. Matured bins are merged into
a block, which closes when it is long enough. A row that arrives after its block has closed is
counted in the oldest open bin.
"""

import sys
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cl_runtime.config.sections.gate import GateConfig
from cl_runtime.policies.promotion import correlation
from cl_runtime.policies.promotion.records import EvaluationBlocks
from cl_runtime.policies.promotion.scores import Scores
from cl_runtime.tasks.base import Floats

MIN_BLOCK_INFORMATION = 8
"""The minimum sum of `Task.compute_information` in a block: about four rare positives."""
MAX_UNTIMED_BLOCK_ROWS = 1024
"""Replaces `gate.max_block` if the config has no event time."""
_WATERMARK_GROUP_ROWS = 16
_OPEN_BINS = 8
_MATURITY_QUANTILE = 0.98
_LATENESS_WINDOW = 4096
_ON_TIME_BUCKET = -20
_RESET_SECONDS = 30 * 86_400


@dataclass(frozen=True)
class BinAssignment:
    """The bin of each of a round's rows, and the block of each bin."""

    event_time: Floats
    bin_indices: NDArray[np.intp]
    merged_indices: NDArray[np.intp]
    """For each bin: the index of its closed block or, from `closed_count` on, of its open bin."""
    closed_count: int
    was_reset: bool = False

    def sum_columns(self, pending: list[tuple[float, ...]], *columns: Floats) -> tuple[list, list]:
        """Add per-row columns to the open bins. Return the closed blocks and the open bins."""
        target, size = self.merged_indices[self.bin_indices], self.merged_indices[-1] + 1
        sums = np.array([np.bincount(target, column, size) for column in columns]).T
        if pending:
            np.add.at(sums, self.merged_indices[: len(pending)], pending)
        rows = list(map(tuple, sums.tolist()))
        return rows[: self.closed_count], rows[self.closed_count :]


def advance_blocks(
    blocks: EvaluationBlocks, scores: Scores, information: Floats, gate: GateConfig
) -> tuple[EvaluationBlocks, BinAssignment]:
    """Advance the watermark over a round's rows, assign them to bins, and close matured blocks."""
    blocks, row_count = blocks.model_copy(), len(information)
    is_known = np.isfinite(scores.event_time)
    has_event_time, was_reset = bool(is_known.any()), False
    if has_event_time:
        event_times = np.where(is_known, scores.event_time, scores.event_time[is_known].max())
        latest = np.fmax(event_times, scores.label_time).max()
        if (
            blocks.watermark is not None
            and blocks.watermark - latest > _RESET_SECONDS + blocks.maturity
        ):
            blocks, was_reset = EvaluationBlocks(block_count=blocks.block_count), True
    else:
        event_times = (blocks.watermark or 0) + np.arange(1.0, row_count + 1)
    watermarks = _advance_watermark(blocks, event_times, information)
    if gate.maturity is not None and has_event_time:
        blocks.maturity = gate.maturity

    edges = list(blocks.bin_edges)
    for watermark in watermarks:
        if not edges or watermark > edges[-1] + blocks.maturity / _OPEN_BINS:
            edges.append(watermark)
    bins = np.searchsorted(edges, event_times)
    ones = np.ones(row_count)
    _, sizes = BinAssignment(event_times, bins, np.arange(len(edges) + 1), 0).sum_columns(
        blocks.open_bins, ones, information
    )
    merged, closed_count = _close_blocks(blocks, edges, sizes, gate, has_event_time)
    assignment = BinAssignment(event_times, bins, np.array(merged), closed_count, was_reset)
    _, blocks.open_bins = assignment.sum_columns(blocks.open_bins, ones, information)
    blocks.bin_edges = [e for i, e in enumerate(edges) if closed_count <= merged[i] < merged[i + 1]]
    blocks.block_count += closed_count
    return blocks, assignment


def get_measured_block_rows(blocks: EvaluationBlocks, gate: GateConfig) -> int:
    """The block length that autocorrelation requires, or 0 if the config sets one."""
    if gate.block is not None or gate.block_rows is not None:
        return 0
    return min(correlation.get_min_block_rows(blocks), blocks.max_block_rows or sys.maxsize)


def _advance_watermark(
    blocks: EvaluationBlocks, event_times: Floats, information: Floats
) -> list[float]:
    """Update the watermark and the lateness histogram. Return the watermark after each group."""
    size = min(_WATERMARK_GROUP_ROWS, len(event_times))
    skipped = len(event_times) % size
    # The second latest of each group, so that one outlier does not move the watermark.
    group_times = np.sort(event_times[skipped:].reshape(-1, size))[:, max(size - 2, 0)]
    start = event_times.min() if blocks.watermark is None else blocks.watermark
    watermarks = np.maximum.accumulate(np.append(start, group_times))
    lateness = (
        watermarks[np.maximum(np.arange(len(event_times)) - skipped, 0) // size] - event_times
    )
    buckets = np.ceil(2 * np.log2(lateness.clip(2.0 ** (_ON_TIME_BUCKET / 2), 2.0**32))).astype(
        np.intp
    )
    # Weighted by information, so that the maturity covers rare positives that arrive late.
    histogram = np.bincount(buckets - _ON_TIME_BUCKET, information, 65 - _ON_TIME_BUCKET)
    decay = np.exp(-histogram.sum() / _LATENESS_WINDOW)
    for bucket, weight in blocks.lateness_histogram.items():
        histogram[bucket - _ON_TIME_BUCKET] += weight * decay
    used = np.flatnonzero(histogram > 1e-4)
    rounded = histogram[used].round(4).tolist()
    blocks.lateness_histogram = dict(zip((used + _ON_TIME_BUCKET).tolist(), rounded, strict=True))
    totals = histogram.cumsum()
    quantile = int(np.searchsorted(totals, _MATURITY_QUANTILE * totals[-1]))
    blocks.maturity = 2 ** ((quantile + _ON_TIME_BUCKET) / 2) if quantile else 0
    blocks.watermark = float(watermarks[-1])
    if blocks.closed_at is None:
        blocks.closed_at = float(start)
    return watermarks[1:].tolist()


def _close_blocks(
    blocks: EvaluationBlocks,
    edges: list[float],
    sizes: list,
    gate: GateConfig,
    has_event_time: bool,
) -> tuple[list[int], int]:
    """Merge matured bins into blocks. Return each bin's merged index, and the closed count."""
    assert blocks.watermark is not None and blocks.closed_at is not None
    horizon, max_span = (
        blocks.watermark - blocks.maturity,
        gate.max_block if has_event_time else MAX_UNTIMED_BLOCK_ROWS,
    )
    min_span = gate.block if has_event_time else None
    min_rows = correlation.get_min_block_rows(blocks)
    merged: list[int] = []
    closed_count, rows, information = 0, 0.0, 0.0
    for edge, (bin_rows, bin_information) in zip(edges, sizes, strict=False):
        if edge >= horizon:
            break
        merged.append(closed_count)
        rows, information, span = (
            rows + bin_rows,
            information + bin_information,
            edge - blocks.closed_at,
        )
        if min_span is None and gate.block_rows is None:
            long_enough = rows >= min_rows or span >= max_span
        else:
            long_enough = rows >= (gate.block_rows or 0) and span >= (min_span or 0)
        if long_enough and information >= MIN_BLOCK_INFORMATION:
            if span >= max_span:
                blocks.max_block_rows = int(rows)
            closed_count, rows, information, blocks.closed_at = closed_count + 1, 0, 0, edge
    first = merged[-1] + 1 if merged else 0
    return [*merged, *range(first, first + len(sizes) - len(merged))], closed_count
