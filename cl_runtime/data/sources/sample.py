"""A sample of a source whose columns are not known yet."""

from collections.abc import Sequence
from contextlib import closing
from typing import Any

import pyarrow as pa

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.data import DataConfig, LabelConfig
from cl_runtime.config.sections.features import FeaturesConfig
from cl_runtime.data.formats import registry
from cl_runtime.data.formats.jsonl import parse_records
from cl_runtime.data.parsing.column_matching import (
    describe_missing_columns,
    match_columns,
    normalize_name,
)
from cl_runtime.data.sources.factory import open_source
from cl_runtime.data.sources.files.catalog import FileCatalog
from cl_runtime.data.sources.files.filesystem import get_natural_sort_key
from cl_runtime.data.spans import Span
from cl_runtime.errors import ConfigError, DataError

SAMPLE_ROW_COUNT = 40_000
_RANGE_COUNT = 8


def sample_spans(spans: Sequence[Span], max_rows: int) -> list[Span]:
    """At most `max_rows` offsets of `spans`, in evenly spaced ranges.

    >>> spans = sample_spans([Span(partition="a", start=0, stop=100)], 16)
    >>> [(span.start, span.stop) for span in spans[::7]]
    [(0, 2), (98, 100)]
    """
    total, length = sum(span.size for span in spans), max_rows // _RANGE_COUNT
    if total <= max_rows:
        return list(spans)
    starts = [i * (total - length) // (_RANGE_COUNT - 1) for i in range(_RANGE_COUNT)]
    ranges, skipped = [], 0
    for span in spans:
        for start in (span.start + offset - skipped for offset in starts):
            bounds = {"start": max(start, span.start), "stop": min(start + length, span.stop)}
            ranges.append(span.model_copy(update=bounds))
        skipped += span.size
    return [span for span in ranges if span.size > 0]


class SourceSample:
    """A fixed sample of records, which can be read with different column types."""

    def __init__(self, data: DataConfig, label: str) -> None:
        self._data, self.location = data, data.history or data.stream or ""
        sample = self._sample_topic if self.location.startswith("kafka://") else self._sample_files
        self.columns, self._spans = sample(self._build_config(LabelConfig(column=label), {}, {}))
        if not self._spans:
            raise DataError(f"{self.location} holds no rows of {registry.SUPPORTED_FORMATS}")
        if not (indexes := match_columns([label], self.columns)[label]):
            raise DataError(f"{self.location} {describe_missing_columns([label], self.columns)}")
        self.label = self.columns[indexes[0]]

    def read(
        self, label: LabelConfig | None = None, data: dict[str, Any] | None = None, **features: Any
    ) -> pa.Table:
        """Cleaned rows. `data` and `features` are keys of the config sections of those names."""
        label = label or LabelConfig(column=self.label, task="multiclass")
        config = self._build_config(label, data or {}, features)
        with closing(open_source(self.location, config, growing=False)) as source:
            return source.read(self._spans)

    def _build_config(
        self, label: LabelConfig, data: dict[str, Any], features: dict[str, Any]
    ) -> ModelConfig:
        sections = {"name": "sample", "label": label, "features": {"numeric": ["\0"]}}
        config = ModelConfig.model_validate(sections | {"data": self._data.model_copy(update=data)})
        return config.model_copy(update={"features": FeaturesConfig.model_construct(**features)})

    def _sample_files(self, config: ModelConfig) -> tuple[list[str], list[Span]]:
        """The column names and sampled spans. Only a bounded number of files is opened."""
        if "://" in self.location and not self.location.startswith("s3://"):
            raise ConfigError(f"{self.location} cannot be sampled: give a path, s3:// or kafka://")
        columns: list[str] = []
        with closing(FileCatalog(self.location, config)) as catalog:
            try:
                found = catalog.filesystem.list_files()
            except OSError as error:
                raise DataError(f"{self.location}: {error.strerror or 'not found'}") from None
            files = [
                f for f in found.values() if f.url == self.location or registry.is_data_file(f.name)
            ]
            files.sort(key=lambda file: get_natural_sort_key(file.name))
            is_small = sum(file.size for file in files) < 32 << 20
            spans = []
            for file in files[:: len(files) // (1000 if is_small else _RANGE_COUNT) + 1]:
                reader = catalog.get_reader(file)
                normalized_names = set(map(normalize_name, columns))
                with registry.translate_errors(file):
                    header = reader.list_columns([config.label.column])
                columns += [name for name in header if normalize_name(name) not in normalized_names]
                spans.append(Span(partition=file.name, start=0, stop=reader.chunk_bounds[-1]))
        return columns, sample_spans([span for span in spans if span.size], SAMPLE_ROW_COUNT)

    def _sample_topic(self, config: ModelConfig) -> tuple[list[str], list[Span]]:
        from cl_runtime.data.sources.kafka.avro import SchemaRegistry
        from cl_runtime.data.sources.kafka.topic import KafkaTopic

        with closing(KafkaTopic(self.location)) as topic:
            if not (spans := sample_spans(topic.waiting({}), SAMPLE_ROW_COUNT)):
                raise DataError(f"{self.location} holds no records yet")
            values = topic.fetch_records(spans)["value"].tolist()
        url = config.data.schema_registry
        records, _ = (SchemaRegistry(url).decode_records if url else parse_records)(values)
        keys = {key: None for record in records if isinstance(record, dict) for key in record}
        if not keys:
            raise DataError(f"{self.location} holds no JSON objects; Avro needs --schema-registry")
        return list(keys), spans
