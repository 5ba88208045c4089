"""Row patches: a tensor encoded as the rows that differ from an earlier tensor."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

RowIndexes = NDArray[np.int64]

MIN_PATCHED_BYTES = 16 << 10
"""A smaller tensor is cheaper to rewrite than to fetch from an earlier chunk."""
_BLOCK_WORDS = 1 << 20


def find_changed_rows(old: NDArray[Any], new: NDArray[Any]) -> RowIndexes | None:
    """Return the rows that differ in any bit or were added; None if `new` cannot be patched."""
    if min(old.nbytes, new.nbytes) < MIN_PATCHED_BYTES or len(new) < len(old):
        return None
    if (old.dtype, old.shape[1:]) != (new.dtype, new.shape[1:]):
        return None
    if old is new:
        return np.empty(0, np.int64)
    word = np.dtype(f"u{np.gcd(new[:1].nbytes, 8)}")
    before, after = (a.reshape(len(a), -1).view(word) for a in (old, new[: len(old)]))
    width = before.shape[1]
    step = max(1, _BLOCK_WORDS // width)
    changed = []
    for start in range(0, len(old), step):
        block = slice(start, start + step)
        rows = np.flatnonzero(before[block] != after[block]) // width
        changed.append(start + rows[np.diff(rows, prepend=-1) > 0])
    return np.concatenate([*changed, np.arange(len(old), len(new))])


def append_patch(
    patches: Sequence[RowIndexes], rows: RowIndexes, row_count: int
) -> list[RowIndexes] | None:
    """Append `rows` to a patch chain. None if the chain would cover half of `row_count` rows.

    The new patch is merged with preceding ones that are less than twice its size, so the chain's
    length and the write amplification are logarithmic in the tensor's size.
    """
    chain = list(patches)
    while chain and len(chain[-1]) < 2 * len(rows):
        merged = np.sort(np.concatenate([chain.pop(), rows]))
        rows = merged[np.diff(merged, prepend=-1) > 0]
    chain.append(rows)
    return chain if 2 * sum(map(len, chain)) < row_count else None


def apply_patches(
    base: NDArray[Any], shape: tuple[int, ...], patches: Sequence[tuple[RowIndexes, NDArray[Any]]]
) -> NDArray[Any]:
    if not patches:
        return base
    array = np.empty(shape, base.dtype)
    array[: len(base)] = base
    for rows, values in patches:
        array[rows] = values
    return array
