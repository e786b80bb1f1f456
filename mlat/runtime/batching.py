"""Batch sizes: defaults, padding on a GPU, and retries when memory runs out."""

import logging
import math
from collections.abc import Callable
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mlat.arguments import to_positive_int
from mlat.errors import is_out_of_memory
from mlat.runtime.precision import choose_precision
from mlat.typing import Rows

logger = logging.getLogger(__name__)

Result = TypeVar("Result")

# On a CPU a small batch stays in the cache. In fp32, Winograd's larger weights need more images
# to amortize each load.
PIXELS_PER_THREAD = {"bf16": 2 * 224 * 224, "fp32": 4 * 224 * 224}
PIXELS_PER_GPU_GIB = 4 * 224 * 224
MAX_BATCH_SIZE = 256
MIN_PADDED_BATCH_SIZE = 8


def choose_batch_size(
    requested: int | None, size: tuple[int, int], device: torch.device, worker_count: int = 1
) -> int:
    """Return `requested`, or else a default for each of `worker_count` workers on `device`."""
    if requested is not None:
        return to_positive_int("batch_size", requested)
    if device.type == "cuda":
        pixel_count = PIXELS_PER_GPU_GIB * (torch.cuda.mem_get_info(device)[0] >> 30)
    else:
        pixels_per_thread = PIXELS_PER_THREAD[choose_precision("auto", device)]
        pixel_count = pixels_per_thread * torch.get_num_threads() // worker_count
    return max(1, min(MAX_BATCH_SIZE, pixel_count // (size[0] * size[1])))


def split_batches(rows: Rows, batch_size: int) -> list[Rows]:
    """Split at multiples of `batch_size`, so that resuming a job does not change its batches."""
    return np.split(rows, np.flatnonzero(np.diff(rows // batch_size)) + 1) if len(rows) else []


class BatchPadder:
    """Pads a GPU batch to the largest size seen, or to a half, a quarter and so on of it.

    cuDNN plans each layer for each new batch size, which costs more than a few extra images.
    """

    def __init__(self) -> None:
        self._max_size = 1

    def get_padded_size(self, image_count: int) -> int:
        self._max_size = size = max(self._max_size, image_count)
        while (half := math.ceil(size / 2)) >= max(image_count, MIN_PADDED_BATCH_SIZE):
            size = half
        return size

    def run_padded(self, network: Callable[[Tensor], Tensor], images: Tensor) -> Tensor:
        """Return `network(images)`."""
        padding_count = self.get_padded_size(len(images)) - len(images)
        if not images.is_cuda or not padding_count:
            return network(images)
        padding = images[:1].detach().expand(padding_count, -1, -1, -1)
        try:
            return network(torch.cat([images, padding]))[: len(images)]
        except torch.OutOfMemoryError:
            self._max_size = 1  # Otherwise the caller's smaller retry would be padded again.
            raise


class OutOfMemoryRetry:
    """Halves the batch size after each out-of-memory error, and keeps it for later calls."""

    def __init__(self) -> None:
        self._max_batch_size = math.inf

    def __call__(self, function: Callable[[list[slice]], Result], image_count: int) -> Result:
        """Call `function` with slices that cover `image_count` images, until it succeeds."""
        while True:
            size = int(min(self._max_batch_size, image_count))
            try:
                return function([slice(row, row + size) for row in range(0, image_count, size)])
            except (RuntimeError, MemoryError) as error:
                if size == 1 or not is_out_of_memory(error):
                    raise
            self._max_batch_size = math.ceil(size / 2)
            logger.warning(
                f"Out of memory; continuing with {self._max_batch_size} image(s) at a time."
            )
