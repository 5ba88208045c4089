"""The peers of benchmarks.predict: an empty handler, and model composition as Serve's docs teach.

The composition is a FastAPI router that awaits the champion's deployment and sends every request to
the shadow's without waiting. Both batch with `serve.batch`, and use the product's own columnar code
for features and the network, so that only the architecture differs. It logs no rows.
"""

import itertools
from typing import Any

import pyarrow as pa
from fastapi import FastAPI, Request, Response
from pydantic import BaseModel
from ray import serve

from cl_runtime.data import rows as columns
from cl_runtime.data.clean import clean_records, clean_table
from cl_runtime.features.examples import pack_examples
from cl_runtime.store.ingestion.live_log import LiveFeatureFollower
from cl_runtime.store.model_store import ModelStore

OPTIONS = {
    "max_ongoing_requests": 1024,
    "ray_actor_options": {"num_cpus": 0},
    "logging_config": {"log_level": "WARNING", "enable_access_log": False},
}
api = FastAPI()


class Rows(BaseModel):
    rows: list[dict[str, Any]]


@serve.deployment(**OPTIONS)
class Empty:
    async def __call__(self, request: Request) -> Response:
        await request.body()
        return Response(b"{}", media_type="application/json")


@serve.deployment(**OPTIONS)
class Version:
    def __init__(self, config, number):
        import torch

        from cl_runtime.learning.factory import load_predictor

        torch.set_num_threads(1)
        store = ModelStore(config)
        snapshot = store.checkpoints.load(store.ledger.read_version(number).checkpoint)
        self.config, self.predictor = config, load_predictor(config, snapshot)
        self.live = LiveFeatureFollower(store, config)
        self.live.refresh()

    @serve.batch(max_batch_size=64, batch_wait_timeout_s=0)
    async def predict(self, requests):
        if isinstance(requests[0], list):
            rows = clean_records([row for request in requests for row in request], self.config)
        else:
            rows = clean_table(pa.concat_tables(requests), self.config)
        values = self.live.get_values(rows)
        live = pa.FixedSizeListArray.from_arrays(pa.array(values.ravel()), values.shape[1])
        answers = iter(
            self.predictor.compute_answers(
                pack_examples(rows.append_column(columns.LIVE, live), self.config)
            )
        )
        return [list(itertools.islice(answers, len(request))) for request in requests]


@serve.deployment(**OPTIONS)
@serve.ingress(api)
class Router:
    def __init__(self, config, champion, shadow):
        self.config, self.champion, self.shadow = config, champion, shadow
        self.ids, self.last = map(str, itertools.count()), None

    async def ask(self, rows):
        answer = self.champion.predict.remote(rows)
        self.shadow.predict.remote(rows)
        self.last = rows
        return await answer

    @api.get("/settle")
    async def settle(self) -> None:
        """Wait for the shadow's backlog, which would slow whatever is measured next."""
        await self.shadow.predict.remote(self.last)

    @api.post("/predict")
    async def predict(self, body: Rows) -> dict[str, Any]:
        answers = await self.ask(body.rows)
        return {
            "predictions": [{"id": next(self.ids), "prediction": a, "version": 1} for a in answers]
        }

    @api.post("/infer")
    async def infer(self, request: Request) -> Response:
        from cl_runtime.serving.http import inference, messages
        from cl_runtime.serving.models import request_batcher

        sent = messages.HttpRequest(dict(request.headers.raw), await request.body())
        asked, rows = inference.parse_inference_request(sent, self.config)
        ids = list(itertools.islice(self.ids, len(rows)))
        answers = request_batcher.PredictionResult(ids, await self.ask(rows), [1] * len(rows))
        reply = inference.build_inference_response(asked, answers, self.config)
        return Response(
            reply.body, headers={k.decode(): v.decode() for k, v in reply.headers.items()}
        )


def composition(config):
    champion = Version.options(name="Champion").bind(config, 1)
    return Router.bind(config, champion, Version.options(name="Shadow").bind(config, 2))
