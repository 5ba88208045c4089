"""A table with 10 million ids, against a plain PyTorch loop over the same Parquet files."""

from argparse import Namespace
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.nn import functional

from benchmarks.gpu.product import read_clock, run_backlog, write_config

NUMERIC = [f"x{index}" for index in range(8)]
BATCH_SIZE, EMBEDDING_WIDTH = 2048, 8


def write_files(directory: Path, ids: np.ndarray) -> None:
    random = np.random.default_rng(len(ids))
    for index, part in enumerate(np.array_split(ids, len(ids) // 262_144 + 1)):
        numbers = random.standard_normal((len(part), len(NUMERIC)), np.float32)
        rows = pd.DataFrame(numbers, columns=NUMERIC).assign(item=part)
        rows["y"] = numbers[:, 0] + part % 2 > random.logistic(size=len(part))
        rows.to_parquet(directory / f"{index:03}.parquet")


def compare(options: Namespace, directory: Path) -> None:
    """The history has each id once, and the backlog draws from them uniformly."""
    id_count, random = 20_000 if options.tiny else 10_000_000, np.random.default_rng(0)
    sections = {
        "label": {"column": "y", "task": "binary"},
        "features": {"numeric": NUMERIC, "categorical": ["item"]},
        "model": {"buckets": 1 << 26, "embedding_width": EMBEDDING_WIDTH},
        "training": {"batch_size": BATCH_SIZE},
        "workers": {"device": options.device},
    }
    config_path = write_config(directory, sections)
    write_files(directory / "history", random.permutation(id_count))
    backlog_rows = int(id_count * options.scale)
    write_files(directory / "stream", random.integers(id_count, size=backlog_rows))
    result = run_backlog(config_path)
    peer_rate = train(directory / "stream", id_count, options.device) if options.peers else None
    result.print_summary("10 million ids", "plain loop", peer_rate)


def train(directory: Path, id_count: int, device: str) -> float:
    embedding = nn.Embedding(id_count, EMBEDDING_WIDTH, sparse=True, device=device)
    layers = [nn.Linear(len(NUMERIC) + EMBEDDING_WIDTH, 128), nn.SiLU(), nn.Linear(128, 64)]
    network = nn.Sequential(*layers, nn.SiLU(), nn.Linear(64, 1)).to(device)
    optimizers = [
        torch.optim.Adagrad(embedding.parameters()),
        torch.optim.AdamW(network.parameters(), fused=True),
    ]
    paths, row_count = sorted(directory.iterdir()), 0
    for index, path in enumerate([paths[0], *paths]):
        if index == 1:  # The first file was a warm-up.
            start, row_count = read_clock(), 0
        rows = pd.read_parquet(path)
        numbers, ids, labels = (
            torch.tensor(rows[columns].to_numpy(), device=device)
            for columns in (NUMERIC, "item", "y")
        )
        for batch in torch.randperm(len(rows), device=device).split(BATCH_SIZE):
            logits = network(torch.cat([numbers[batch], embedding(ids[batch])], 1))[:, 0]
            functional.binary_cross_entropy_with_logits(logits, labels[batch].float()).backward()
            for optimizer in optimizers:
                optimizer.step()
                optimizer.zero_grad()
        row_count += len(rows)
    return row_count / (read_clock() - start)
