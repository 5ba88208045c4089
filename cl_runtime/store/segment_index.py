"""The index of the segments of a model that have their own models."""

from cl_runtime.config.model import ModelConfig
from cl_runtime.storage_format import Record, encode_record
from cl_runtime.store.model_store import ModelStore

_KEY = "census"


class SegmentIndex(Record):
    """The segment values seen so far, with and without their own model."""

    parts: dict[str, int] = {}
    """The history row count of each value that has a model."""
    counts: dict[str, int] = {}
    """The labelled row count of each other value."""
    cursor: int = 0
    """The number of stream rows that were counted."""

    def make_configs(self, config: ModelConfig) -> list[ModelConfig]:
        return [config.make_segment_config(value, rows > 0) for value, rows in self.parts.items()]


def read_segment_index(store: ModelStore) -> SegmentIndex | None:
    data = store.blobs.get(_KEY)
    return SegmentIndex.model_validate_json(data) if data else None


def write_segment_index(store: ModelStore, index: SegmentIndex) -> None:
    store.blobs.put(_KEY, encode_record(index))


def expand_segments(config: ModelConfig) -> list[ModelConfig]:
    """Return `config`, followed by the configs of its segment models."""
    index = read_segment_index(ModelStore(config)) if config.is_segment_fallback else None
    return [config, *(index.make_configs(config) if index else ())]
