"""Statistics of the values around each pixel. Vectors have shape (N, values), channels last."""

import torch.nn.functional as F
from torch import Size, Tensor

TILE_SIZE = 2  # In pixels. A neighbourhood is 3 by 3 tiles.
COSINE_EPSILON = 0.05  # Of the image's mean denominator, so that nearly idle regions score 0.


def _compute_tile_means(vectors: Tensor, image_shape: Size) -> Tensor:
    """Return the mean of `vectors` around each tile, (N, 1, rows, columns)."""
    channel_count, height, width = image_shape
    # A matrix product is several times faster than a sum over a few innermost values.
    pixels = vectors.reshape(-1, channel_count) @ vectors.new_ones(channel_count)
    tiles = F.avg_pool2d(pixels.view(-1, 1, height, width), TILE_SIZE, ceil_mode=True)
    return F.avg_pool2d(tiles, 3, stride=1, padding=1, count_include_pad=False)


def compute_local_cosine(first: Tensor, second: Tensor, image_shape: Size) -> Tensor:
    """Return the cosine of `first` and `second` in each value's neighbourhood, (N, values).

    `image_shape` is an image's channels, height and width. Where a vector is 0, so is the cosine.
    """
    channel_count, height, width = image_shape
    product, first_square, second_square = (
        _compute_tile_means(terms, image_shape)
        for terms in (first * second, first.square(), second.square())
    )
    norms = first_square.sqrt_() * second_square.sqrt_()
    cosine = (product / (norms + COSINE_EPSILON * norms.mean((2, 3), keepdim=True))).nan_to_num(
        0, 0, 0
    )
    pixels = F.interpolate(cosine, scale_factor=TILE_SIZE)[:, 0, :height, :width]
    return pixels[..., None].expand(-1, -1, -1, channel_count).flatten(1)
