"""Text predict over HTTP, against sentence-transformers behind Ray Serve, with batching.

Both run behind the same Ray Serve, with its speed flags, and share one GPU with a training worker.
"""

import asyncio
import itertools
import json
import os
import time
from argparse import Namespace
from pathlib import Path

import aiohttp
import numpy as np
import pandas as pd
import requests
import torch

import cl_runtime
from benchmarks.gpu.product import write_config
from benchmarks.gpu.text import make_sections, write_encoder

GPU_SHARE = 0.25


class SentenceClassifier:
    """The peer: an encoder with a linear layer on its embeddings."""

    def __init__(self, encoder: str, classes: list[str], device: str) -> None:
        from ray import serve
        from sentence_transformers import SentenceTransformer

        dtype = torch.bfloat16 if device == "cuda" else torch.float32
        self.encoder = SentenceTransformer(encoder, device=device).to(dtype)
        width = self.encoder.encode("warm-up", convert_to_tensor=True).numel()
        self.head = torch.nn.Linear(width, len(classes), device=device, dtype=dtype)
        self.classes = classes

        @serve.batch(max_batch_size=64, batch_wait_timeout_s=0)
        async def classify(batches: list[list[str]]) -> list[list[str]]:
            texts = [text for batch in batches for text in batch]
            names = iter(await asyncio.to_thread(self.predict, texts))
            return [list(itertools.islice(names, len(batch))) for batch in batches]

        self.classify = classify

    @torch.inference_mode()
    def predict(self, texts: list[str]) -> list[str]:
        vectors = self.encoder.encode(
            texts, batch_size=512, convert_to_tensor=True, show_progress_bar=False
        )
        return [self.classes[index] for index in self.head(vectors).argmax(1).tolist()]

    async def __call__(self, request) -> dict:
        names = await self.classify([row["text"] for row in (await request.json())["rows"]])
        return {"predictions": [{"prediction": name} for name in names]}


async def send_requests(url: str, bodies: list[bytes], connections: int, seconds: float):
    """Requests a second, and the median and 99th percentile of latency in milliseconds."""
    latencies, next_body, start = [], itertools.cycle(bodies), time.perf_counter()

    async def send_in_sequence(session: aiohttp.ClientSession) -> None:
        while (sent_at := time.perf_counter()) < start + seconds:
            async with session.post(url, data=next(next_body)) as response:
                await response.read()
            latencies.append(time.perf_counter() - sent_at)

    headers = {"Content-Type": "application/json"}
    async with aiohttp.ClientSession(headers=headers, raise_for_status=True) as session:
        await asyncio.gather(*(send_in_sequence(session) for _ in range(connections)))
    rate = len(latencies) / (time.perf_counter() - start)
    return rate, *(np.percentile(latencies, [50, 99]) * 1000)


def compare(options: Namespace, directory: Path) -> None:
    encoder, rows = write_encoder("MiniLM", options, directory), pd.read_csv(options.banking77)
    gpu_share = GPU_SHARE if options.device == "cuda" else 0
    config_path = write_config(directory, make_sections(encoder) | {"serving": {"gpus": gpu_share}})
    rows[:1024].to_parquet(directory / "history/rows.parquet")
    # The peer's handles take their settings from the process that builds them.
    os.environ.update(RAY_SERVE_THROUGHPUT_OPTIMIZED="1", RAY_SERVE_ENABLE_HA_PROXY="1")
    with cl_runtime.running(config_path, port=0) as runtime:
        urls = {"cl-runtime": f"{runtime.url}/v1/models/model/predict"}
        if options.peers:
            deploy_peer(encoder, sorted(set(rows["category"])), options.device)
            urls["sentence-transformers"] = f"{runtime.url}/peer"
        for url in urls.values():
            while runtime.check() and not requests.post(url, json={"rows": [{"text": "a"}]}).ok:
                time.sleep(0.5)
        for row_count, connections in ((1, 1), (1, 64), (256, 4)):
            batches = itertools.batched(rows[["text"]].to_dict("records"), row_count)
            bodies = [json.dumps({"rows": batch}).encode() for batch in batches]
            print(f"Predict, {row_count} rows a request, {connections} connections")
            rates = []
            for name, url in urls.items():
                for seconds in (1, 1) if options.tiny else (2, 4):  # The first is a warm-up.
                    rate, p50, p99 = asyncio.run(send_requests(url, bodies, connections, seconds))
                print(f"  {name}: {rate:,.0f} requests/s, p50 {p50:.1f} ms, p99 {p99:.1f} ms")
                rates.append(rate)
            print(f"  {rates[0] / rates[-1]:.2f}x" * options.peers, flush=True)


def deploy_peer(encoder: str, classes: list[str], device: str) -> None:
    from ray import serve

    # It reserves no share of the GPU, whose whole is allocated already.
    visible = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    deployment = serve.deployment(
        SentenceClassifier,
        max_ongoing_requests=1024,
        ray_actor_options={"num_cpus": 0, "runtime_env": visible},
        logging_config={"log_level": "WARNING", "enable_access_log": False},
    )
    serve.run(deployment.bind(encoder, classes, device), name="peer", route_prefix="/peer")
