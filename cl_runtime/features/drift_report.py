"""The result of drift detection. The ledger stores it, and so must not import the detector."""

from cl_runtime.storage_format import Record, get_stored_keys


class Drift(Record, alias_generator=get_stored_keys("drift")):
    """What the last full window of rows showed."""

    distances: dict[str, tuple[float, float]] = {}
    """For each feature: its distance from the reference, from 0 to 1, and its calibrated limit."""
    moved: list[str] = []
    """The features of a shift that was confirmed in this commit, the furthest first."""
