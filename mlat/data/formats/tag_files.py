"""A text file of tags beside every image: `a.txt` or `a.jpg.txt` for `a.jpg`."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from mlat.data.dataset import MultiLabelDataset, NoLabelsError
from mlat.data.formats.common import create_dataset, format_count_note
from mlat.data.formats.csv.label_lists import split_tags
from mlat.data.formats.filesystem import is_image, read_text, walk_files
from mlat.data.formats.image_resolver import ImageResolver, normalize_image_name
from mlat.data.formats.label_names import create_tag_matrix
from mlat.data.source import DataSource
from mlat.data.splits import SPLITS, parse_split_name, sort_splits


def _pair_files(directory: Path) -> dict[str, str | None]:
    """Map every image under `directory` to its text file, or None."""
    files = sorted(walk_files(directory))
    texts = {
        normalize_image_name(file[:-4]): file for file in files if file.lower().endswith(".txt")
    }
    file_names = set(files)
    return {
        image: f"{image}.txt"
        if f"{image}.txt" in file_names
        else texts.get(normalize_image_name(image))
        for image in filter(is_image, files)
    }


def find_annotations(path: Path) -> list[Path]:
    """Return [`path`] if it is a directory in which an image has a text file of the same name."""
    return [path] if path.is_dir() and any(_pair_files(path).values()) else []


def read_dataset(path: Path, source: DataSource) -> MultiLabelDataset:
    """Read the tags under the directory `path`. Directory names give the splits."""
    pairs = _pair_files(path)
    texts = {image: read_text(path / file).strip() for image, file in pairs.items() if file}
    distinct = set(texts.values())
    if not any(distinct):
        raise NoLabelsError(f"The text files beside the images in {path} are empty.")
    # Tags such as `;)` and `|_|` contain the other separators.
    default_separator = "," if any("," in text for text in distinct) else None
    tags, notes = split_tags(path, distinct, source.label_separator, False, default_separator)
    label_lists = [tags[text] for text in texts.values()]
    labels, matrix, spelling_notes = create_tag_matrix(path, label_lists, source)
    notes += spelling_notes + format_count_note(
        [image for image in pairs if image not in texts],
        "image(s) have no text file and are left out",
    )
    splits = np.array(
        [
            next(filter(None, map(parse_split_name, [path.name, *image.split("/")[:-1]])), "")
            for image in texts
        ]
    )
    return replace(
        create_dataset(labels, matrix, ImageResolver(list(texts), path, [path]), notes),
        splits=sort_splits({split: np.flatnonzero(splits == split) for split in SPLITS}),
    )
