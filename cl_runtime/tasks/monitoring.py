"""The label statistics of label monitoring."""

from typing import ClassVar

import numpy as np
from numpy.typing import NDArray

from cl_runtime.features.hashing import mix_bits
from cl_runtime.features.live.running_sums import Floats

BUCKET_COUNT = 64
"""Labels are counted in this many hash buckets."""


class LabelMonitoring:
    """Presents labels to the anomaly detector. By default it regresses on the label's value."""

    output_count: ClassVar[int] = 1
    """Of the detector's linear model. One output reveals inversion, and several a permutation."""

    def encode_labels(self, label: Floats, classes: tuple[str, ...]) -> Floats:
        """One number for each label, which is the same in every call."""
        return label.astype(float)

    def to_buckets(self, encoded: Floats) -> NDArray[np.intp]:
        """Each encoded label's index below `BUCKET_COUNT`."""
        return (mix_bits((encoded + 0.0).view(np.uint64)) % np.uint64(BUCKET_COUNT)).astype(np.intp)

    def to_targets(self, encoded: Floats, buckets: NDArray[np.intp]) -> Floats:
        """What the detector's model learns: (rows, `output_count`)."""
        return encoded[:, None]

    def is_base_rate_mirrored(self, encoded: Floats, bucket_counts: Floats) -> bool:
        """Whether a window's base rate has moved as an inversion would move it."""
        return False

    def detect_inversion(self, encoded: Floats, bucket_counts: Floats) -> int:
        """From a window's base rate alone: 1 if inverted, -1 if not, and 0 if it cannot tell."""
        return 0
