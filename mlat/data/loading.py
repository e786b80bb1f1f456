"""Open data sources, select a split and align its labels with a model's."""

import logging
import posixpath
import unicodedata
from collections.abc import Sequence
from dataclasses import replace

from mlat.data.bit_depth import parse_pixel_range
from mlat.data.concatenation import concatenate_datasets
from mlat.data.dataset import MultiLabelDataset
from mlat.data.formats.discovery import discover_dataset
from mlat.data.formats.registry import FORMATS
from mlat.data.label_matrix import IGNORED, LabelMatrix
from mlat.data.paths import is_absolute_path
from mlat.data.source import SEEDED, SHAPES, DataSource
from mlat.data.splits import SPLIT_ALIASES, complete_splits
from mlat.data.synthetic import generate_shapes
from mlat.errors import MlatError, format_list
from mlat.labels import align_labels
from mlat.seeding import derive_image_seed
from mlat.typing import BoolArray

logger = logging.getLogger(__name__)


def open_data(source: DataSource) -> MultiLabelDataset:
    """Read the labels and splits of `source`, without opening any image."""
    pixel_range = parse_pixel_range(source.pixel_range) if source.pixel_range else None
    try:
        data = (
            generate_shapes()
            if source.path == SHAPES
            else discover_dataset(source.to_absolute_paths())
        )
    except OSError as error:
        raise MlatError(f"Can't read {error.filename or source.path}: {error.strerror}.") from error
    if source.split_by == SEEDED:
        data = replace(data, splits={})
    elif source.split_by and not (data.layout in FORMATS and FORMATS[data.layout].has_columns):
        raise MlatError(f"{data.name} has no columns, so `split_by` can only be {SEEDED!r}.")
    return complete_splits(replace(data, get_pixel_range=lambda row: pixel_range))


def _make_ids_relative(data: MultiLabelDataset) -> MultiLabelDataset:
    """Remove the common directory from absolute ids, because result files store the ids."""
    paths = {
        image_id: image_id.replace("\\", "/").replace(":/", "/").lstrip("/")
        for image_id in data.ids
        if is_absolute_path(image_id)
    }
    if not paths:
        return data
    prefix = posixpath.commonprefix(
        [unicodedata.normalize("NFC", posixpath.dirname(path)) + "/" for path in paths.values()]
    )
    depth = prefix.count("/") if prefix != "/" else 0
    relative_ids = {image_id: path.split("/", depth)[-1] for image_id, path in paths.items()}
    return replace(data, ids=[relative_ids.get(image_id, image_id) for image_id in data.ids])


def open_sources(sources: Sequence[DataSource]) -> MultiLabelDataset:
    """Open and concatenate `sources`, or `shapes` if there are none, and log their notes."""
    datasets = [_make_ids_relative(open_data(source)) for source in sources or [DataSource()]]
    data = datasets[0] if len(datasets) == 1 else concatenate_datasets(datasets)
    for note in data.notes:
        logger.warning(note)
    return data


def choose_split(data: MultiLabelDataset, name: str | None) -> str:
    """Resolve the split `name` or its alias. None selects test, or else val."""
    if name is None:
        name = next((split for split in ("test", "val") if split in data.splits), "test")
    name = name.lower()
    if name != "trainval":  # It includes val, so train alone would be a different selection.
        name = SPLIT_ALIASES.get(name, name)
    if name not in data.splits:
        raise MlatError(
            f"{data.name} has no images in a {name} split. Give `split` one of: "
            f"{format_list(data.splits)}."
        )
    return name


def shuffle_split(data: MultiLabelDataset, split: str, seed: int) -> list[int]:
    """Return the rows of `split` in an order that depends only on `seed` and the image ids."""
    rows: list[int] = data.splits[split].tolist()
    return sorted(rows, key=lambda row: derive_image_seed(seed, data.ids[row], "order"))


def align_ground_truth(
    data: MultiLabelDataset,
    labels: Sequence[str],
    *,
    difficult_as_absent: bool = False,
    warn: bool = True,
) -> tuple[LabelMatrix, BoolArray]:
    """Return the ground truth of `data` with the columns `labels`, and a bool[labels] mask.

    The mask is False, and the column is IGNORED, for a label that `data` does not have. VOC's
    `difficult` objects are IGNORED too, unless `difficult_as_absent`. `warn` logs unmatched labels.
    """
    alignment = align_labels(labels, data.labels)
    if not alignment.mask.any():
        data_labels = format_list(data.labels, 4) if data.labels else "no labels"
        raise MlatError(
            f"The model has {format_list(labels, 4)}, but {data.name} has {data_labels}. Labels "
            'are matched by name; to attack images without ground truth, use `eligible="all"`.'
        )
    if warn and alignment.missing:
        logger.warning(
            "%s has no ground truth for the model's %s.", data.name, format_list(alignment.missing)
        )
    if warn and alignment.unused:
        logger.warning("The model has no output for %s.", format_list(alignment.unused))
    matrix = data.get_matrix(difficult_as_absent)
    return matrix.select_columns(alignment.columns, IGNORED), alignment.mask
