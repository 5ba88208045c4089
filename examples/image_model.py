"""Fine-tune a pretrained image model. See configs/images.yaml."""

import torch

from cl_runtime.learning.images import pixels
from cl_runtime.learning.model import Head, Model
from cl_runtime.learning.pretrained import pretrained


class ImageClassifier(Model):
    def __init__(self, config, numbers, base="microsoft/resnet-50", size=224):
        super().__init__(config)
        self.size, self.base = size, pretrained(base).to(memory_format=torch.channels_last)
        self.head = Head(config, self.base.config.hidden_sizes[-1])
        self.register_buffer("mean", torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1))
        self.register_buffer("spread", torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1))

    def inputs(self, examples):
        return {"pixels": pixels(examples, self.size)}

    def forward(self, inputs):
        images = (inputs["pixels"] / 255 - self.mean) / self.spread
        if self.training:
            flipped = torch.rand(len(images), 1, 1, 1, device=images.device) < 0.5
            images = torch.where(flipped, images.flip(3), images)
        return self.head(self.base(images).pooler_output.flatten(1))
