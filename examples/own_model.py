"""A model of your own: its network, preprocessing and loss. See configs/own-model.yaml."""

import torch
from torch import nn

from cl_runtime.learning.model import Head, Model


class Net(Model):
    def __init__(self, config, numbers, width=64):
        super().__init__(config)
        self.body = nn.Sequential(nn.Linear(numbers, width), nn.GELU(), nn.Dropout(0.1))
        self.head = Head(config, width)

    def inputs(self, examples):
        numbers = torch.tensor(examples.inputs["numbers"]).nan_to_num()
        return {"numbers": numbers.asinh()}

    def forward(self, inputs):
        return self.head(self.body(inputs["numbers"]))

    def loss(self, outputs, label):
        return super().loss(outputs, label) + 1e-4 * outputs.square().mean(1)
