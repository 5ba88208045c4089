"""A linear model that runs out of memory or overflows on request."""

import torch

from cl_runtime.learning.model import Head, Model


class FaultyModel(Model):
    """A row whose first number exceeds 100 has a gradient of NaN."""

    def __init__(self, config, numbers, max_rows=1 << 30, bytes_per_row=0, batch_norm=False):
        super().__init__(config)
        self.max_rows, self.bytes_per_row, self.head = (
            max_rows,
            bytes_per_row,
            Head(config, numbers),
        )
        self.norm = torch.nn.BatchNorm1d(numbers) if batch_norm else torch.nn.Identity()

    def inputs(self, examples):
        return {"numbers": torch.tensor(examples.inputs["numbers"])}

    def forward(self, inputs):
        numbers = inputs["numbers"]
        if len(numbers) > self.max_rows:
            raise torch.OutOfMemoryError(f"{len(numbers)} rows do not fit")
        numbers.new_empty(len(numbers) * self.bytes_per_row, dtype=torch.uint8)
        return self.head(self.norm(numbers.masked_fill(numbers > 100, torch.nan)))
