"""Text, images and bytes: values that a model preprocesses itself."""

import base64
import io
import os
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cl_runtime.config.sections.features import FeaturesConfig
from cl_runtime.data.parsing.columns import ColumnConverter, FastPathResult
from cl_runtime.data.parsing.values import to_text
from cl_runtime.extras import make_missing_extra_error

if TYPE_CHECKING:
    from PIL.Image import Image

_IMAGE_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP")
_MAX_PIXELS = 50_000_000
decoder_threads = ThreadPoolExecutor(min(os.cpu_count() or 1, 32), "decode")


def build_payload_converters(features: FeaturesConfig) -> dict[str, ColumnConverter]:
    if features.images and not find_spec("PIL"):
        raise make_missing_extra_error("features.images", "images")
    max_length, max_bytes = features.max_text_length, features.max_bytes
    return {
        "text": ColumnConverter(
            pa.string(),
            lambda value: to_text(value)[:max_length],
            partial(_convert_texts, max_length),
        ),
        "images": ColumnConverter(
            pa.large_binary(),
            partial(_parse_image, max_bytes),
            partial(_validate_images, max_bytes),
        ),
        "binary": ColumnConverter(pa.large_binary(), partial(_parse_binary, max_bytes)),
    }


def open_image(data: bytes, min_side: int) -> "Image":
    """Decode an image. A JPEG is downscaled as far as leaves `min_side` pixels on each side."""
    from PIL import Image

    image = Image.open(io.BytesIO(data), formats=_IMAGE_FORMATS)
    if image.width * image.height > _MAX_PIXELS:
        raise Image.DecompressionBombError
    image.draft("RGB", (min_side, min_side))
    return image.convert("RGB")


def _convert_texts(max_length: int, array: pa.Array) -> FastPathResult:
    if array.type != pa.string():
        return None
    truncated = pc.utf8_slice_codeunits(pc.utf8_trim_whitespace(array), 0, max_length)
    return truncated, np.ones(len(array), bool)


def _validate_images(max_bytes: int, array: pa.Array) -> FastPathResult:
    """Decode in parallel. Only the failures are parsed again, for their messages."""

    def is_valid(value: pa.Scalar) -> bool:
        try:
            return _parse_image(max_bytes, value.as_py()) is not None
        except ValueError:
            return False

    if array.type not in (pa.binary(), pa.large_binary()):
        return None
    return array.cast(pa.large_binary()), np.fromiter(decoder_threads.map(is_valid, array), bool)


def _parse_binary(max_bytes: int, value: Any) -> bytes | None:
    if isinstance(value, str):
        try:
            value = base64.b64decode("".join(value.split()), validate=True)
        except ValueError:
            raise ValueError("is not base64") from None
    if not isinstance(value, bytes | None):
        raise ValueError("is neither bytes nor base64 text")
    if value and len(value) > max_bytes:
        raise ValueError(f"has more than features.max_bytes ({max_bytes:,})")
    return value or None


def _parse_image(max_bytes: int, value: Any) -> bytes | None:
    from PIL import Image

    if data := _parse_binary(max_bytes, value):
        try:
            open_image(data, 1)
        except Image.DecompressionBombError:
            raise ValueError(f"has more than {_MAX_PIXELS:,} pixels") from None
        except (OSError, ValueError, SyntaxError, EOFError):
            raise ValueError(f"is not a valid {', '.join(_IMAGE_FORMATS)} image") from None
    return data
