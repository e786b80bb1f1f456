"""Convert pixel arrays to images."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def convert_to_image(pixels: NDArray[np.uint8]) -> Image.Image:
    """Return `pixels`, (C, H, W), as a grey or RGB image."""
    return Image.fromarray(pixels[0] if len(pixels) == 1 else pixels.transpose(1, 2, 0))
