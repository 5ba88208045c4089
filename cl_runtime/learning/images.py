"""Preprocessing for `features.images`."""

import numpy as np
import torch
from torch import Tensor

from cl_runtime.data.parsing.payloads import decoder_threads, open_image
from cl_runtime.extras import make_missing_extra_error
from cl_runtime.features.examples import Examples

try:
    from PIL import ImageOps
except ImportError:
    raise make_missing_extra_error("features.images", "images") from None


def pixels(examples: Examples, size: int, column: int = 0) -> Tensor:
    """(n, 3, size, size) uint8: each image resized and centre-cropped. A missing one is black."""
    images = np.zeros((len(examples), size, size, 3), np.uint8)

    def decode(row: int) -> None:
        if data := examples.inputs["images"][row, column]:
            images[row] = np.asarray(ImageOps.fit(open_image(data, size), (size, size)))

    list(decoder_threads.map(decode, range(len(examples))))
    return torch.from_numpy(images).permute(0, 3, 1, 2)
