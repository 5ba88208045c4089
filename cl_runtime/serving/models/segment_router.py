"""Send each row of a request to its segment's model, or else to the fallback."""

import asyncio
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from cl_runtime.config.model import ModelConfig
from cl_runtime.config.sections.budget import make_segment_name
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import RowCleaner
from cl_runtime.serving.deployment.remote_predictor import RemoteCall
from cl_runtime.serving.http.messages import HttpError
from cl_runtime.serving.models.batch_predictor import build_request_config
from cl_runtime.serving.models.request_batcher import PredictionResult
from cl_runtime.serving.models.served_model import ServedModel

type RequestRows = list[dict[str, Any]] | pa.Table
ModelGetter = Callable[[str], Awaitable[ServedModel | None]]


class SegmentRouter(ServedModel):
    """The fallback model of a segmented config. It serves rows that no segment model can."""

    def __init__(
        self,
        config: ModelConfig,
        replica_id: str,
        model_count: int,
        remote_call: RemoteCall | None,
        get_model: ModelGetter,
    ) -> None:
        super().__init__(config, replica_id, model_count, remote_call)
        assert config.segment is not None
        self._get_model, self._segment_column = (
            get_model,
            columns.get_category_name(config.segment.by),
        )
        self._cleaner = RowCleaner(build_request_config(config))

    async def predict(self, rows: RequestRows, version: int | None) -> PredictionResult:
        return (await self.route_rows(rows, version))[0]

    async def route_rows(
        self, rows: RequestRows, version: int | None
    ) -> tuple[PredictionResult, list[str]]:
        """Predictions, and each row's model name. A `version` refers to the fallback model."""
        if version is not None or not len(rows):
            return await super().predict(rows, version), [self.config.name] * len(rows)
        self.poller.get_serving_versions()
        indices_by_value: dict[str | None, list[int]] = defaultdict(list)
        for row, value in enumerate(self._get_segment_values(rows)):
            indices_by_value[value].append(row)
        results = await asyncio.gather(
            *(self._predict_segment(rows, *group) for group in indices_by_value.items())
        )
        merged: list[Any] = [None] * len(rows)
        for indices, (result, model_name) in zip(indices_by_value.values(), results, strict=True):
            for row, *fields in zip(indices, *result, strict=True):
                merged[row] = *fields, model_name
        *result_fields, model_names = map(list, zip(*merged, strict=True))
        return PredictionResult(*result_fields), model_names

    def _get_segment_values(self, rows: RequestRows) -> list[str | None]:
        """Each row's segment value. An invalid row fails the request before any prediction."""
        table = (
            self._cleaner.clean_records(rows)
            if isinstance(rows, list)
            else self._cleaner.clean_table(rows)
        )
        if (error_index := pc.index(table[columns.ERROR].is_valid(), True).as_py()) >= 0:
            raise HttpError(400, f"row {error_index}: {table[columns.ERROR][error_index]}")
        return list(table[self._segment_column].to_pylist())

    async def _predict_segment(
        self, rows: RequestRows, value: str | None, indices: list[int]
    ) -> tuple[PredictionResult, str]:
        subset = [rows[row] for row in indices] if isinstance(rows, list) else rows.take(indices)
        model = (
            None
            if value is None
            else await self._get_model(make_segment_name(self.config.name, value))
        )
        if model and model.fallback is self and model.poller.ready:
            try:
                return await model.predict(subset, None), model.config.name
            except HttpError as error:
                if error.status != 500:
                    raise
        return await super().predict(subset, None), self.config.name
