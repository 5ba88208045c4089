"""Clean a batch of requests, predict with the champion or a canary, and log the served rows."""

import asyncio
import itertools
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from cl_runtime.config.model import ModelConfig
from cl_runtime.data import rows as columns
from cl_runtime.data.clean import RowCleaner
from cl_runtime.features.examples import Examples, pack_examples, to_float_array
from cl_runtime.serving.http.messages import HttpError
from cl_runtime.serving.models import rollout
from cl_runtime.serving.models.ledger_poller import LedgerPoller
from cl_runtime.serving.models.replica_metrics import ReplicaMetrics
from cl_runtime.serving.models.request_batcher import PendingRequest, PredictionResult
from cl_runtime.serving.models.version_loader import LoadedVersion, LoadedVersions

_REQUESTED_VERSION_TIMEOUT = 10.0
"""Timeout in seconds of a request that names a version other than the champion."""


def build_request_config(config: ModelConfig) -> ModelConfig:
    """The config for cleaning request rows, which have no label and may have an `id`."""
    data = config.data.model_copy(update={"id": config.data.id or "id", "label_time": None})
    label = config.label.model_copy(update={"column": ""})
    return config.model_copy(update={"data": data, "label": label})


@dataclass
class _Batch:
    """Requests, each with its slice of the cleaned `rows`, `examples` and `result`."""

    slices: list[tuple[PendingRequest, slice]]
    rows: pa.Table
    examples: Examples
    result: PredictionResult

    def finish(self, excluded_rows: NDArray[np.bool_] | None = None) -> None:
        """Complete every request, except those that have a row in `excluded_rows`."""
        ids, predictions, versions = self.result
        for request, span in self.slices:
            if excluded_rows is None or not excluded_rows[span].any():
                request.finish(PredictionResult(ids[span], predictions[span], versions[span]))


class BatchPredictor:
    """Processes the batches that `RequestBatcher` forms for one model."""

    def __init__(
        self,
        config: ModelConfig,
        poller: LedgerPoller,
        metrics: ReplicaMetrics,
        log_rows: Callable[[pa.Table], None] | None,
    ) -> None:
        self._config, self._poller = config, poller
        self._metrics, self._log_rows = metrics, log_rows
        self._cleaner = RowCleaner(build_request_config(config))
        self._id_generator = map((secrets.token_hex(8) + "-%x").__mod__, itertools.count())
        self._canary_tasks: set[asyncio.Task[None]] = set()

    async def __call__(self, requests: list[PendingRequest]) -> None:
        loaded, requested_version = self._poller.get_serving_versions(), requests[0].version
        if requested_version is not None and requested_version not in loaded.by_number:
            raise HttpError(
                404, f"version {requested_version} of {self._config.name} is not loaded"
            )
        if not (batch := self._build_batch(requests)):
            return
        if requested_version is None:
            version, predictions = await _predict_with_champion(loaded, batch.examples)
        else:
            version = loaded.by_number[requested_version]
            predictions = await _predict_with_version(version, loaded, batch.examples)
        batch.result.predictions.extend(predictions)
        batch.result.versions.extend([version.number] * len(predictions))
        if requested_version is not None:
            self._metrics.increment("rows", "asked", len(predictions))
            return batch.finish()
        self._route_to_canary(batch, loaded)
        rollout.send_shadow_traffic(loaded, batch.examples)

    def _build_batch(self, requests: list[PendingRequest]) -> _Batch | None:
        """Fail the requests that have an invalid row, and pack the rows of the others."""
        if isinstance(requests[0].rows, list):
            records = [record for request in requests for record in request.rows]
            if (id_column := self._cleaner.config.data.id) != "id":
                records = [_copy_id(record, id_column) for record in records]
            rows = self._cleaner.clean_records(records)
        else:
            records, rows = (
                [],
                self._cleaner.clean_table(pa.concat_tables(r.rows for r in requests)),
            )
        offsets = list(itertools.accumulate(len(request.rows) for request in requests))
        slices = list(zip(requests, map(slice, [0, *offsets], offsets), strict=False))
        if rows[columns.ERROR].null_count < len(rows):
            valid = _reject_invalid_requests(slices, rows[columns.ERROR].to_pylist())
            return self._build_batch(valid) if valid else None
        if (missing_id_count := rows[columns.ID].null_count) == len(rows):
            ids = list(itertools.islice(self._id_generator, missing_id_count))
        else:
            ids = [sent or next(self._id_generator) for sent in rows[columns.ID].to_pylist()]
        if missing_id_count:
            rows = _replace_column(rows, columns.ID, pa.array(ids, pa.string()))
        if records and missing_id_count < len(rows):
            ids = _restore_integer_ids(ids, records, self._cleaner.config.data.id)
        rows = self._poller.attach_live_features(_fill_event_times(rows))
        return _Batch(
            slices, rows, pack_examples(rows, self._config), PredictionResult(ids, [], [])
        )

    def _route_to_canary(self, batch: _Batch, loaded: LoadedVersions) -> None:
        canary = next((c for c in loaded.challengers if c.traffic > 0), None)
        if (
            not canary
            or not (
                canary_mask := rollout.select_canary_rows(batch.rows, canary, self._config)
            ).any()
        ):
            return self._finish_batch(batch, canary_row_count=0)
        batch.finish(excluded_rows=canary_mask)
        task = asyncio.create_task(
            self._predict_with_canary(batch, loaded.by_number[canary.version], canary_mask)
        )
        self._canary_tasks.add(task)
        task.add_done_callback(self._canary_tasks.discard)

    async def _predict_with_canary(
        self, batch: _Batch, canary: LoadedVersion, canary_mask: NDArray[np.bool_]
    ) -> None:
        """If the canary fails or exceeds `guards.latency`, keep the champion's predictions."""
        predictions: list[Any] = []
        with suppress(Exception):
            async with asyncio.timeout(self._config.guards.latency):
                predictions = await asyncio.wrap_future(canary.submit(batch.examples[canary_mask]))
        for row, prediction in zip(np.flatnonzero(canary_mask).tolist(), predictions, strict=False):
            batch.result.predictions[row], batch.result.versions[row] = prediction, canary.number
        self._finish_batch(batch, canary_row_count=len(predictions))

    def _finish_batch(self, batch: _Batch, canary_row_count: int) -> None:
        batch.finish()
        self._metrics.increment("rows", "champion", len(batch.rows) - canary_row_count)
        if canary_row_count:
            self._metrics.increment("rows", "canary", canary_row_count)
        if self._log_rows:
            versions = pa.array(batch.result.versions, pa.int64())
            self._log_rows(batch.rows.append_column(columns.VERSION, versions))


async def _predict_with_champion(
    loaded: LoadedVersions, examples: Examples
) -> tuple[LoadedVersion, list[Any]]:
    """Predict with the champion; if it fails during probation, with the previous champion."""
    for version in filter(None, (loaded.champion, loaded.previous)):
        with suppress(Exception):
            return version, await version.predict(examples)
    raise HttpError(500, "the champion failed on these rows")


async def _predict_with_version(
    version: LoadedVersion, loaded: LoadedVersions, examples: Examples
) -> list[Any]:
    try:
        if version is loaded.champion:
            return await version.predict(examples)
        async with asyncio.timeout(_REQUESTED_VERSION_TIMEOUT):
            return await asyncio.wrap_future(version.submit(examples, _REQUESTED_VERSION_TIMEOUT))
    except TimeoutError:
        raise HttpError(503, f"version {version.number} timed out") from None
    except Exception:
        raise HttpError(500, f"version {version.number} failed on these rows") from None


def _reject_invalid_requests(
    slices: list[tuple[PendingRequest, slice]], errors: list[str | None]
) -> list[PendingRequest]:
    """Fail each request that has an invalid row with status 400, and return the others."""
    for request, span in slices:
        if invalid := next(((row, error) for row, error in enumerate(errors[span]) if error), None):
            request.finish(HttpError(400, "row {}: {}".format(*invalid)))
    return [request for request, _ in slices if not request.result.done()]


def _copy_id(record: Any, id_column: str | None) -> Any:
    """Copy `id` to `id_column` if that is absent, as the feedback route does."""
    if id_column and isinstance(record, dict) and "id" in record and id_column not in record:
        return record | {id_column: record["id"]}
    return record


def _restore_integer_ids(
    ids: list[Any], records: list[dict[str, Any]], id_column: str | None
) -> list[Any]:
    """Return an id as an integer if the request sent it as one."""
    sent_values = (record.get(id_column or "") for record in records)
    return [
        sent if type(sent) is int else text for sent, text in zip(sent_values, ids, strict=True)
    ]


def _fill_event_times(rows: pa.Table) -> pa.Table:
    times = rows[columns.EVENT_TIME]
    if not times.null_count:
        return rows
    sent_times = to_float_array(times)
    return _replace_column(
        rows, columns.EVENT_TIME, pa.array(np.where(np.isnan(sent_times), time.time(), sent_times))
    )


def _replace_column(rows: pa.Table, name: str, column: pa.Array) -> pa.Table:
    index = rows.schema.get_field_index(name)
    return rows.set_column(index, rows.schema.field(index), column)
