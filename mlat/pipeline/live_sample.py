"""Compare a targets file with the current images of its data set."""

from collections.abc import Sequence
from contextlib import closing
from itertools import islice

import numpy as np
from numpy.typing import NDArray

from mlat.artifacts.result_reader import ResultFile
from mlat.data.dataset import MultiLabelDataset, UnreadableImageError
from mlat.data.images import Pixels, iterate_images
from mlat.models.base import Model, score_pixels
from mlat.pipeline.staleness import are_logits_close, hash_image, select_checked_rows


class LiveSample:
    """The current pixel hashes and logits of a prefix of `order`, each computed once."""

    def __init__(
        self, model: Model, data: MultiLabelDataset, order: Sequence[int], batch_size: int
    ) -> None:
        self._model, self._data, self._order, self._batch_size = model, data, order, batch_size
        self._visited_count = 0
        self._indices: list[int] = []  # In `order`, of the readable images.
        self._hashes: list[np.uint64] = []
        self._logits: list[NDArray[np.float32]] = []

    def _extend_prefix(self, visited_count: int) -> None:
        indices = range(self._visited_count, visited_count)
        rows = [self._order[index] for index in indices]
        card = self._model.card
        with closing(iterate_images(self._data, rows, card.size, card.preprocessing)) as images:
            indexed_images = zip(indices, images, strict=True)
            while batch := list(islice(indexed_images, self._batch_size)):
                readable: list[Pixels] = []
                for index, pixels in batch:
                    if not isinstance(pixels, UnreadableImageError):
                        readable.append(pixels)
                        self._indices.append(index)
                        self._hashes.append(hash_image(self._data.ids[self._order[index]], pixels))
                scored_count = len(select_checked_rows(self._model, np.arange(len(self._hashes))))
                if missing_count := scored_count - len(self._logits):
                    self._logits.extend(
                        score_pixels(self._model, np.stack(readable[:missing_count]))
                    )
        self._visited_count = max(self._visited_count, visited_count)

    def reproduces_targets(self, targets: ResultFile) -> bool:
        """Whether every image that `targets` visited is unchanged, and so are its logits."""
        _, examined_count, visited_count = targets.progress
        if sample := targets.sample:
            visited_count = sample.examined + sample.unreadable
        if not targets.has_dataset("examined_digests"):
            return False
        self._extend_prefix(visited_count)
        hashes = self._hashes[: np.searchsorted(self._indices, visited_count)]
        if not np.array_equal(targets.read_array("examined_digests")[:examined_count], hashes):
            return False
        live = np.array(self._logits[:examined_count])
        return are_logits_close(targets.read_array("examined_logits")[: len(live)], live)
