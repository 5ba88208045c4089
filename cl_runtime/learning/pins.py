"""Data that a version stores besides its weights, so that any node can rebuild its model."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

PINNED = "pinned/"
"""The name prefix of pinned values among a model's tensors."""


@dataclass(frozen=True)
class BuildContext:
    """The device and saved state of the model under construction."""

    device: str = "cpu"
    saved: dict[str, NDArray[Any]] = field(default_factory=dict)
    """The tensors that it will be restored from, if any."""
    preprocess_only: bool = False
    """Only its preprocessing will be used."""
    pins: dict[str, NDArray[Any]] = field(default_factory=dict)


current_build: ContextVar[BuildContext] = ContextVar("building")


def pinned(name: str, make: Callable[[], bytes]) -> bytes:
    """In a model's constructor: bytes, such as a vocabulary, that go into its checkpoints.

    `make` runs for a new model only.
    """
    build, key = current_build.get(), PINNED + name
    if key not in build.pins:
        build.pins[key] = build.saved[key] if key in build.saved else np.frombuffer(make(), "u1")
    return build.pins[key].tobytes()
