"""The content of a checkpoint, in memory."""

from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

MODEL_PREFIX = "model/"
"""The name prefix of the tensors that prediction needs."""


@dataclass(frozen=True)
class Snapshot:
    """Named tensors and their metadata."""

    tensors: dict[str, NDArray[Any]]
    """Owned by the snapshot: they must not be modified afterwards."""
    meta: dict[str, Any]
    """JSON-serializable metadata."""
