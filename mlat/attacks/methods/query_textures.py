"""Random textures and windows, from which `query` builds its candidates."""

import math
from collections.abc import Callable

import numpy as np

from mlat.attacks.methods.query_search import SearchProblem, Window
from mlat.typing import FloatArray

TILE_PROBABILITY = 0.25
CONSTANT_PROBABILITY = 0.1
AXIS_ALIGNED_PROBABILITY = 0.4
GRAY_PROBABILITY = 0.2
TILE_PERIODS = (2, 3, 4, 6, 8)
FREQUENCY_JITTER = 0.01  # In cycles per pixel.

# Maps a height and a width to values of unit mean square that broadcast to (C, height, width).
Texture = Callable[[int, int], FloatArray]


def _sample_tile(problem: SearchProblem) -> Texture:
    random = problem.random
    channel_count = (1, len(problem.image))[random.integers(2)]
    periods = [TILE_PERIODS[random.integers(len(TILE_PERIODS))] for _ in range(2)]
    tile = random.standard_normal((channel_count, *periods), np.float32)

    def render_tile(height: int, width: int) -> FloatArray:
        top, left = map(random.integers, periods)
        columns = tile.take(np.arange(left, left + width) % periods[1], 2)
        return columns.take(np.arange(top, top + height) % periods[0], 1)

    return render_tile


def _sample_grating(problem: SearchProblem, color: FloatArray) -> Texture:
    random = problem.random
    frequencies = ((random.random(2) - 0.5) * math.sqrt(random.random())).tolist()
    if random.random() < AXIS_ALIGNED_PROBABILITY:
        frequencies[random.integers(2)] = 0

    def render_grating(height: int, width: int) -> FloatArray:
        vertical, horizontal = (random.normal(mean, FREQUENCY_JITTER) for mean in frequencies)
        rows, columns = np.arange(height, dtype=np.float32), np.arange(width, dtype=np.float32)
        cycles = (vertical * rows + random.random())[:, None] + horizontal * columns
        wave: FloatArray = np.cos(2 * math.pi * cycles)
        return math.sqrt(2) * color * wave

    return render_grating


def sample_texture(problem: SearchProblem) -> Texture:
    """Return a sine grating, a repeated tile or a constant color. Its phase is random."""
    choice = problem.random.random()
    if choice < TILE_PROBABILITY:
        return _sample_tile(problem)
    is_gray = problem.random.random() < GRAY_PROBABILITY
    color = problem.sample_signs(1 if is_gray else len(problem.image), 1, 1)
    if choice < TILE_PROBABILITY + CONSTANT_PROBABILITY:
        return lambda height, width: color
    return _sample_grating(problem, color)


def sample_window(problem: SearchProblem, side_fraction: float) -> Window:
    """Return the index of a window whose sides are `side_fraction` of the image's."""
    slices = []
    for size in problem.image.shape[1:]:
        side = min(size, math.ceil(side_fraction * size))
        # A uniform start would rarely cover the border.
        start = min(max(int(problem.random.integers(size)) - side // 2, 0), size - side)
        slices.append(slice(start, start + side))
    return slice(None), slices[0], slices[1]
