"""Replay the flights against a running model over HTTP."""

import http.client
import json
import logging
import os
import shlex
import tempfile
import time
from contextlib import ExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import pandas as pd
import pyarrow as pa
from pydantic import BaseModel

from cl_runtime.config.load import load_config
from cl_runtime.config.model import ModelConfig
from cl_runtime.controller.run import DEFAULT_PORT, Runtime, running
from cl_runtime.data.clean import clean_table
from cl_runtime.data.spans import Span
from cl_runtime.demo.flights import CONFIG_YAML, FEATURES, load_flights
from cl_runtime.errors import ConfigError, UnavailableError
from cl_runtime.features.examples import pack_examples
from cl_runtime.features.round_data import prepare_round
from cl_runtime.policies.planning.round_planning import plan_history
from cl_runtime.serving.http.access import check_port
from cl_runtime.store.ingestion.ingestion_state import IngestionStateReader
from cl_runtime.tasks import get_task

logger = logging.getLogger(__name__)

_HISTORY_ROWS, _STREAM_ROWS = 150_000, 40_000
"""The sizes of the training history and of the stream that follows it to the end of the data."""
_BATCH_SECONDS = 3600
"""The range of event time in one prediction request."""
_PROGRESS_SECONDS = 5.0
_START_TIMEOUT = 300.0


class DemoResult(BaseModel):
    """Counts, duration, and the quality metrics of the served and the frozen model."""

    rows: int
    versions: int
    promotions: int
    seconds: float
    served: dict[str, float]
    frozen: dict[str, float]
    """The same network, fitted once on the history, with no live features."""


def run_demo(port: int | None = None, output_directory: Path | None = None) -> DemoResult:
    """Fit on some months of flights, then serve the next six weeks' while learning."""
    started_at = time.monotonic()
    flights = load_flights()
    history, stream = flights[:-_STREAM_ROWS][-_HISTORY_ROWS:], flights[-_STREAM_ROWS:]
    history = history[history["label_time"] <= stream["event_time"].iloc[0]]
    with ExitStack() as stack:
        output_directory = output_directory or Path(
            stack.enter_context(tempfile.TemporaryDirectory())
        )
        config = _write_project(output_directory, history)
        with running(config, port=port or _select_port()) as runtime:
            client = stack.enter_context(closing(_DemoClient(runtime)))
            client.wait_for_champion()
            frozen = _predict_frozen(config, history, stream)
            served, champions = _replay_stream(client, stream)
            latest = runtime.runners[0].store.ledger.state.latest_version
            logger.info("stopping")
    return DemoResult(
        rows=len(stream),
        versions=latest.number if latest else 0,
        promotions=len(champions) - 1,
        seconds=time.monotonic() - started_at,
        served=_compute_quality(config, served, stream),
        frozen=_compute_quality(config, frozen, stream),
    )


class _DemoClient:
    """An HTTP client of the demo's server."""

    def __init__(self, runtime: Runtime) -> None:
        self.runtime = runtime
        self._connection = http.client.HTTPConnection(str(runtime.url).removeprefix("http://"))

    def wait_for_champion(self) -> None:
        deadline = time.monotonic() + _START_TIMEOUT
        while (
            self.runtime.check() and self._send_request("GET", "/v2/models/flights/ready")[0] != 200
        ):
            if time.monotonic() > deadline:
                raise UnavailableError(f"no champion was serving after {_START_TIMEOUT:.0f} s")
            time.sleep(0.1)
        row = {"carrier": "UA", "origin": "EWR", "dest": "SFO", "hour": 18, "distance": 2565}
        body = shlex.quote(json.dumps({"rows": [row]}))
        token = ' -H "Authorization: Bearer $CL_PREDICT_TOKEN"' * ("CL_PREDICT_TOKEN" in os.environ)
        url = f"{self.runtime.url}/v1/models/flights/predict"
        logger.info("try this while it runs:\n\n  curl %s%s -d %s\n", url, token, body)

    def post(self, route: str, body: dict[str, Any]) -> Any:
        token = os.environ.get("CL_PREDICT_TOKEN" if route == "predict" else "CL_CONTROL_TOKEN")
        headers = {"Authorization": f"Bearer {token}"} if token else {}
        status_code, response_body = self._send_request(
            "POST", f"/v1/models/flights/{route}", orjson.dumps(body), headers
        )
        if status_code != 200:
            raise UnavailableError(
                f"{route} returned status {status_code}: {response_body.decode()}"
            )
        return orjson.loads(response_body)

    def close(self) -> None:
        self._connection.close()

    def _send_request(self, *request: Any) -> tuple[int, bytes]:
        self._connection.request(*request)
        response = self._connection.getresponse()
        return response.status, response.read()


def _replay_stream(client: _DemoClient, stream: pd.DataFrame) -> tuple[np.ndarray, set[int]]:
    """Predict each flight at its departure, and send its label after its arrival."""
    rows = stream[["id", "event_time", *FEATURES]].to_dict("records")
    landed = stream.dropna(subset="late").sort_values("label_time")
    labels = landed[["id", "label_time"]].assign(label=landed["late"]).to_dict("records")
    label_times = landed["label_time"].to_numpy()
    predictions, champions = np.empty(len(rows)), set()
    store, times = client.runtime.runners[0].store, stream["event_time"].to_numpy()
    ingestor, logged_at = IngestionStateReader(store.blobs), time.monotonic()
    offset = sent_label_count = 0
    while offset < len(rows) and client.runtime.check():
        event_time = times[offset]
        if (known_label_count := int(label_times.searchsorted(event_time))) > sent_label_count:
            client.post("feedback", {"labels": labels[sent_label_count:known_label_count]})
            sent_label_count = known_label_count
        # An hour of event time takes about 0.1 s, so wait until the live features have the labels.
        while ingestor.read_latest().labels.received < sent_label_count and client.runtime.check():
            time.sleep(0.01)
        time.sleep(2 * store.blobs.poll_interval)
        batch_end = int(times.searchsorted(event_time + _BATCH_SECONDS))
        results = client.post("predict", {"rows": rows[offset:batch_end]})["predictions"]
        predictions[offset:batch_end] = [result["prediction"] for result in results]
        offset = batch_end
        champions.add(store.ledger.state.promotion_state.champion or 0)
        now = time.monotonic()
        if now - logged_at > _PROGRESS_SECONDS:
            logged_at = now
            auc = _compute_quality(store.config, predictions[:offset], stream[:offset]).get(
                "auc", 0.5
            )
            day = datetime.fromtimestamp(event_time, UTC).strftime("%d %b")
            logger.info("%s: %s of %s flights, AUC %.3f", day, f"{offset:,}", f"{len(rows):,}", auc)
    return predictions, champions


def _write_project(directory: Path, history: pd.DataFrame) -> ModelConfig:
    if directory.is_file() or any(directory.glob("*")):
        raise ConfigError(f"{directory} is not an empty directory")
    directory.mkdir(parents=True, exist_ok=True)
    history.to_parquet(directory / "history.parquet", index=False)
    (directory / "flights.yaml").write_text(CONFIG_YAML)
    return load_config(directory / "flights.yaml")


def _select_port() -> int:
    try:
        check_port("127.0.0.1", DEFAULT_PORT)
    except ConfigError:
        return 0
    return DEFAULT_PORT


def _predict_frozen(config: ModelConfig, history: pd.DataFrame, stream: pd.DataFrame) -> Any:
    from cl_runtime.learning.compute.context import limit_to_one_thread
    from cl_runtime.learning.factory import create_learner, load_predictor

    static_features = config.features.model_copy(update={"live": None})
    config = config.model_copy(update={"features": static_features})
    train_rows, test_rows = (
        clean_table(pa.Table.from_pandas(rows), config) for rows in (history, stream)
    )
    (plan,) = plan_history(config, [Span(partition="history", start=0, stop=len(train_rows))])
    learner = create_learner(config)
    with limit_to_one_thread():
        learner.train(prepare_round(train_rows, config).examples, plan)
    return load_predictor(config, learner.snapshot()).predict(pack_examples(test_rows, config))


def _compute_quality(
    config: ModelConfig, predictions: np.ndarray, flights: pd.DataFrame
) -> dict[str, float]:
    late = flights["late"].to_numpy()
    has_label = ~np.isnan(late)
    return get_task(config).compute_metrics(
        predictions[has_label], late[has_label], np.ones(has_label.sum())
    )
