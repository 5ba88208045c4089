"""Select the newest committed rows that are still readable, for retraining and tuning."""

import logging
from contextlib import closing

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.features import FeaturesConfig
from cl_runtime.data.sources.base import Source
from cl_runtime.data.spans import Cursor, SourceName, Span, subtract_spans
from cl_runtime.errors import DataError
from cl_runtime.store.ingestion.sources import open_training_source
from cl_runtime.store.model_store import ModelStore

logger = logging.getLogger(__name__)


def find_newest_spans(
    store: ModelStore, config: ModelConfig, cursor: Cursor, max_rows: int
) -> tuple[list[Span], list[Span]]:
    """Return the history spans and the stream spans up to `cursor`, at most `max_rows` in all."""
    spans: dict[SourceName, list[Span]] = {"stream": [], "history": []}
    # History need not have the columns that were added later.
    minimal_features = FeaturesConfig.model_construct(live=config.features.live)
    history_config = config.model_copy(update={"features": minimal_features})
    for name in spans:
        try:
            if max_rows and (
                source := open_training_source(
                    store, config if name == "stream" else history_config, name
                )
            ):
                with closing(source):
                    spans[name] = _get_tail_spans(
                        source, cursor if name == "stream" else None, max_rows
                    )
        except DataError as error:
            logger.warning("%s: the %s cannot be read again: %s", config.name, name, error)
        max_rows -= sum(span.size for span in spans[name])
    return spans["history"], spans["stream"]


def _get_tail_spans(source: Source, cursor: Cursor | None, rows: int) -> list[Span]:
    spans = source.waiting({})
    if cursor is not None:
        available = {span.partition: span for span in spans}
        spans = [
            span.model_copy(update={"stop": min(span.stop, position.offset)})
            for partition, position in cursor.items()
            if (span := available.get(partition)) and span.start < position.offset
        ]
    excess = sum(span.size for span in spans) - rows
    return subtract_spans(spans, source.take(spans, excess)) if excess > 0 else spans
