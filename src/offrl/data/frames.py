"""Image observations: bytes that are stored once, and never copied whole."""

import io
import math

import numpy as np
from PIL import Image

from offrl.runtime.errors import OffrlError

SMALLEST_SIDE = 36
"""What the encoder's three convolutions need. Smaller grids count as vectors."""
MOST_CHANNELS = 16
ATARI_SHAPE = (84, 84)


def is_frame(shape: tuple[int, ...], dtype: object) -> bool:
    """Bytes of shape (height, width), with or without channels before or after."""
    if dtype != np.uint8 or len(shape) not in (2, 3):
        return False
    has_channels = len(shape) == 2 or min(shape[0], shape[2]) <= MOST_CHANNELS
    return has_channels and sorted(shape)[-2] >= SMALLEST_SIDE


def is_atari_screen(shape: tuple[int, ...]) -> bool:
    return len(shape) == 3 and shape[0] >= 210 and shape[1:] == (160, 3)


def shrunk(screen: np.ndarray) -> np.ndarray:
    """An Atari screen in grey, averaged down to 84 × 84."""
    return np.asarray(
        Image.fromarray(screen).convert("L").resize(ATARI_SHAPE, Image.Resampling.BOX)
    )


def decoded(jpeg: bytes, shape: tuple[int, ...]) -> np.ndarray:
    try:
        with Image.open(io.BytesIO(jpeg), formats=["JPEG"]) as image:
            if image.size[::-1] != shape[:2] or len(image.getbands()) != math.prod(shape[2:]):
                raise OffrlError(f"a frame is {image.mode} {image.size}; its space says {shape}.")
            return np.asarray(image)
    except (OSError, Image.DecompressionBombError) as error:
        raise OffrlError(f"a frame is not a whole JPEG image ({error}).") from error
