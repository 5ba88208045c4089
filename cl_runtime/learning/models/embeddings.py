"""Embeddings for any number of ids in bounded memory."""

import numpy as np
import pandas as pd
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.nn import functional

from cl_runtime.features.examples import NO_ID
from cl_runtime.learning.model import add_rows


class Embeddings(nn.Module):
    """Ids are hashed into buckets, and a bucket gets a row when it is first trained on.

    So a model with few categories is small, and row 0, which stays zero, stands for any unseen id.
    """

    buckets: Tensor

    def __init__(self, width: int, bucket_count: int) -> None:
        super().__init__()
        self.bucket_count = bucket_count
        self.weight = nn.Parameter(torch.zeros(1, width))
        self.register_buffer("buckets", torch.full((1, 1), -1))
        self._index = pd.Index([-1])

    def observe(self, ids: NDArray[np.int64]) -> None:
        unseen = ids[(self.get_row_indices(ids) == 0) & (ids != NO_ID)]
        if unseen.size:
            new_buckets = torch.from_numpy(np.unique(unseen % self.bucket_count))[:, None]
            self.buckets = torch.cat([self.buckets, new_buckets.to(self.buckets.device)])
            add_rows(self.weight, len(self.buckets))

    def get_row_indices(self, ids: NDArray[np.int64]) -> NDArray[np.int64]:
        if len(self._index) < len(self.buckets):  # Buckets are only ever appended.
            self._index = pd.Index(self.buckets[:, 0].cpu().numpy())
        rows = self._index.get_indexer((ids % self.bucket_count).ravel()).reshape(ids.shape)
        return np.asarray(np.maximum(rows, 0) * (ids != NO_ID))

    def forward(self, rows: Tensor) -> Tensor:
        return functional.embedding(rows, self.weight, padding_idx=0, sparse=True)
