"""The dataset type that every format reader returns, and the readers' exceptions."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from mlat.data.label_matrix import LabelMatrix
from mlat.errors import MlatError
from mlat.typing import Rows


@dataclass(frozen=True)
class EmbeddedImage:
    """The encoded image in `row` of the file `path`. `reader(path, row)` must be thread-safe."""

    path: Path
    row: int
    reader: Callable[[Path, int], bytes] = field(compare=False)

    def __str__(self) -> str:
        return f"row {self.row} of {self.path}"

    def read_bytes(self) -> bytes:
        return self.reader(self.path, self.row)


ImageSource = Path | EmbeddedImage | Callable[[], Image.Image]

PixelRange = tuple[float, float]  # The sample values of black and white.


@dataclass(frozen=True)
class MultiLabelDataset:
    """Image ids, labels and splits. Constructing a dataset opens no image.

    `label_matrix` is [images, labels], with no columns for unlabeled data. IGNORED entries are
    unknown, or VOC's `difficult` objects. `decision_matrix` is the ground truth for thresholded
    predictions, in which the latter are ABSENT; it is None if it would equal `label_matrix`.
    `splits` maps `train`, `val` and `test` to row indices, and omits empty splits.
    `notes` are messages for the user about how the annotations were read.

    `get_image_source(row)` returns a path, an `EmbeddedImage`, or an image's factory function.
    `has_image(row)` checks that the file exists without opening it. `get_pixel_range(row)` returns
    the `pixel_range` of the image's data source. `label_columns` are the headings of the table
    columns from which the labels were read.
    """

    name: str
    layout: str
    labels: tuple[str, ...]
    ids: Sequence[str]
    label_matrix: LabelMatrix
    splits: Mapping[str, Rows]
    get_image_source: Callable[[int], ImageSource]
    notes: tuple[str, ...] = ()
    has_image: Callable[[int], bool] = field(default=lambda row: True)
    get_pixel_range: Callable[[int], PixelRange | None] = field(default=lambda row: None)
    decision_matrix: LabelMatrix | None = None
    label_columns: tuple[str, ...] = ()

    @cached_property
    def ground_truth(self) -> NDArray[np.int8]:
        """`label_matrix` as a dense int8[images, labels] array."""
        return self.label_matrix.to_dense()

    @property
    def has_column_per_label(self) -> bool:
        """Whether the labels are the headings of a table's binary columns."""
        return self.label_columns == self.labels

    def get_matrix(self, difficult_as_absent: bool) -> LabelMatrix:
        """Return the ground truth, with `difficult` objects either ABSENT or IGNORED."""
        if difficult_as_absent and self.decision_matrix is not None:
            return self.decision_matrix
        return self.label_matrix


class UnreadableImageError(MlatError):
    """One image is missing, corrupt or too large. Callers may skip it."""


class NoLabelsError(MlatError):
    """A candidate annotation file contains no labels. Discovery continues with other files."""
