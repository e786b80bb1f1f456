"""Convert annotation rows, in which an image may occur several times, to a dataset."""

from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from unicodedata import normalize

import numpy as np

from mlat.data.concatenation import merge_datasets
from mlat.data.dataset import MultiLabelDataset
from mlat.data.formats.common import create_dataset, format_count_note
from mlat.data.formats.image_resolver import create_image_resolver
from mlat.data.formats.label_names import generate_label_names, read_label_names
from mlat.data.label_matrix import LabelMatrix
from mlat.data.source import DataSource
from mlat.errors import MlatError
from mlat.typing import GroundTruth, Rows


@dataclass
class ImageRows:
    """The line number, image name and split of every row of the annotation file `path`."""

    path: Path
    lines: list[int] = field(default_factory=list)
    names: list[str] = field(default_factory=list)
    splits: list[str | None] = field(default_factory=list)
    _names_by_nfc: dict[str, str] = field(default_factory=dict)

    def add_row(self, line: int, name: str, split: str | None) -> None:
        """Append a row. All Unicode forms of `name` are stored as the form that occurred first."""
        if not name.isascii():
            name = self._names_by_nfc.setdefault(normalize("NFC", name), name)
        self.lines.append(line)
        self.names.append(name)
        self.splits.append(split)

    def get_positional_labels(self, source: DataSource, count: int) -> tuple[list[str], list[str]]:
        """Return label names for `count` binary columns without a header, and notes."""
        names = read_label_names(source, self.path.parent)
        if names is None:
            names, note = generate_label_names(self.path, count)
            return names, [note]
        if len(names) != count:
            raise MlatError(
                f"{self.path} has {count} values a row, but its list of labels has {len(names)} "
                "names. Give the right list with `label_names`."
            )
        return names, []

    def get_image_indices(self) -> Rows:
        """Return the index of every row's (split, name) pair, in order of first occurrence."""
        indices: dict[tuple[str | None, str], int] = {}
        keys = zip(self.splits, self.names, strict=True)
        return np.array([indices.setdefault(key, len(indices)) for key in keys], dtype=np.intp)

    def to_dataset(
        self,
        source: DataSource,
        labels: list[str],
        ground_truth: GroundTruth | LabelMatrix,
        notes: list[str],
    ) -> MultiLabelDataset:
        """Build a dataset with one row per image from `ground_truth`, [rows, labels].

        Duplicate rows are merged if `ground_truth` is sparse, and must be equal if it is dense.
        """
        indices = self.get_image_indices()
        first_rows = np.unique(indices, return_index=True)[1]
        duplicate_rows = np.flatnonzero(first_rows[indices] != np.arange(len(indices))).tolist()
        if isinstance(ground_truth, LabelMatrix):
            shape, default = (
                (len(first_rows), len(labels)),
                int(ground_truth.defaults.min(initial=0)),
            )
            matrix = LabelMatrix.from_entries(
                shape,
                indices[ground_truth.rows],
                ground_truth.columns,
                ground_truth.values,
                default,
            )
        else:
            for row in duplicate_rows:
                first_row = first_rows[indices[row]]
                if ground_truth[first_row].tobytes() != ground_truth[row].tobytes():
                    raise MlatError(
                        f"{self.path}: lines {self.lines[first_row]} and {self.lines[row]} give "
                        f"{self.names[row]} different labels. Remove one."
                    )
            matrix = LabelMatrix.from_dense(ground_truth[first_rows])
        repeated = list(dict.fromkeys(self.names[row] for row in duplicate_rows))
        notes = notes + format_count_note(
            repeated, "image(s) on several rows have the labels of all"
        )
        images_by_split: dict[str | None, dict[str, int]] = defaultdict(dict)
        for index, row in enumerate(first_rows.tolist()):
            images_by_split[self.splits[row]][self.names[row]] = index
        return merge_datasets(
            [
                create_dataset(
                    labels,
                    matrix.select_rows(list(images.values())),
                    create_image_resolver(self.path, list(images), source.images, split),
                    notes,
                )
                for split, images in images_by_split.items()
            ]
        )
