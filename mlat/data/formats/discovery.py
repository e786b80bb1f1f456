"""Detect the format of the annotations at a path, and read them as one dataset."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from pathlib import Path

from mlat.data.concatenation import check_same_annotations, merge_datasets
from mlat.data.dataset import MultiLabelDataset, NoLabelsError
from mlat.data.formats.common import format_count_note
from mlat.data.formats.filesystem import list_directory
from mlat.data.formats.registry import FORMATS, FormatReader, load_reader
from mlat.data.formats.split_files import apply_split_files
from mlat.data.source import SHAPES, DataSource
from mlat.data.splits import SPLITS, infer_split_from_path, parse_split_name
from mlat.errors import MlatError, format_list, get_choice
from mlat.labels import normalize_label

SEARCH_DEPTH = 3

MAX_SUBDIRECTORIES = 200  # Larger counts indicate per-class or per-video directories.

UNSUPPORTED_TABLE_SUFFIXES = (".numbers", ".xlsb", ".arrow", ".feather")

ARCHIVE_SUFFIXES = (".zip", ".tar", ".gz", ".tgz", ".7z", ".rar")


Candidates = dict[str, list[Path]]  # The annotation paths that every format detected.


def _search_files_by_depth(path: Path, layouts: list[str]) -> Iterator[Candidates]:
    """Yield the candidates of `layouts` at `path`, and then at every subdirectory depth."""
    level = [path]
    for _ in range(SEARCH_DEPTH + 1):
        candidates = {
            layout: list(
                dict.fromkeys(chain.from_iterable(map(load_reader(layout).find_annotations, level)))
            )
            for layout in layouts
        }
        if any(candidates.values()):
            yield {layout: locations for layout, locations in candidates.items() if locations}
        level = [
            location / name
            for location in level
            for name in list_directory(location)[0][:MAX_SUBDIRECTORIES]
        ]


def _get_fallback_format(path: Path, layout: str | None) -> Candidates:
    """Select a format for a `path` that no reader detects, or raise MlatError."""
    if not layout and load_reader("images").find_annotations(path):
        return {"images": [path]}
    if path.is_dir() or (layout and not FORMATS[layout].accepts_any_file):
        expected = f"{layout} data" if layout else "images, and no annotations that mlat reads"
        raise MlatError(f"{path} has no {expected}. The layouts are {format_list(FORMATS)}.")
    if path.suffix.lower() in UNSUPPORTED_TABLE_SUFFIXES:
        raise MlatError(f"mlat doesn't read {path.suffix} files. Save {path.name} as CSV UTF-8.")
    if path.suffix.lower() in ARCHIVE_SUFFIXES:
        raise MlatError(f"{path} is an archive. Unpack it, and give its directory.")
    return {layout or "csv": [path]}


def _get_relative_path(path: Path, location: Path) -> Path:
    return location.relative_to(path) if location.is_relative_to(path) else location


def _create_ambiguity_error(path: Path, locations: Iterable[Path]) -> MlatError:
    choices = format_list(_get_relative_path(path, location) for location in locations)
    return MlatError(f"{path} holds more than one dataset: {choices}. Give the path of one.")


def _is_same_dataset(first: MultiLabelDataset, other: MultiLabelDataset) -> bool:
    return (
        (first.ids, first.labels, first.splits.keys())
        == (other.ids, other.labels, other.splits.keys())
        and first.label_matrix.compute_digest() == other.label_matrix.compute_digest()
        and first.get_image_source(0) == other.get_image_source(0)
    )


def _read_parts(
    path: Path, locations: list[Path], reader: FormatReader, source: DataSource
) -> MultiLabelDataset:
    """Read `locations` as one dataset, which requires that they are different splits."""
    parts: dict[str | None, MultiLabelDataset] = {}
    errors: dict[Path, NoLabelsError] = {}
    unread = []
    splits = {location: infer_split_from_path(location) for location in locations}
    for location in sorted(locations, key=lambda location: (*SPLITS, None).index(splits[location])):
        split = splits[location]
        if split is None and "train" in parts:
            unread.append(location)
            continue
        try:
            data = reader.read_dataset(location, source)
            if "train" in parts and split != "train":
                check_same_annotations(location, data, parts["train"])
        except NoLabelsError as error:
            errors[location] = error
            continue
        if split in parts and _is_same_dataset(parts[split], data):
            unread.append(location)
        elif split in parts or (parts and split is None):
            raise _create_ambiguity_error(
                path, [entry for entry in locations if entry not in errors]
            )
        else:
            parts[split] = data
    if not parts:
        raise next(iter(errors.values()))
    data = merge_datasets(list(parts.values()))
    if not data.splits and source.split_by is None:
        annotations = next(
            entry for entry in locations if entry not in errors and entry not in unread
        )
        data = apply_split_files(data, annotations)
    notes = [f"Not read as labels: {error}" for error in list(errors.values())[:5]]
    notes += format_count_note(
        [str(_get_relative_path(path, location)) for location in unread],
        "other file(s) are not read",
    )
    return replace(data, notes=(*data.notes, *notes))


def _derive_dataset_name(path: Path, locations: list[Path]) -> str:
    """Return the directory name, or `directory/file`, since `train.csv` alone is ambiguous."""
    location = locations[0] if len(locations) == 1 and locations[0].is_dir() else path
    is_part = not location.is_dir() or parse_split_name(location.name)
    return f"{location.parent.name}/{location.name}" if is_part else location.name


def _check_labels(path: Path, labels: tuple[str, ...]) -> list[str]:
    """Reject unprintable `labels`, and return a note about those that differ only in spelling."""
    spellings = defaultdict(list)
    for label in labels:
        if not label or re.search(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", label):
            raise MlatError(f"{path} has the label {label!r}, which can't be printed. Rename it.")
        spellings[normalize_label(unicodedata.normalize("NFKC", label)).strip(".*'\"")].append(
            label
        )
    similar_labels = [
        " and ".join(map(repr, entry)) for entry in spellings.values() if len(entry) > 1
    ]
    return format_count_note(
        similar_labels, "label(s) are spelled in several ways, which count as different labels"
    )


def _read_candidates(path: Path, candidates: Candidates, source: DataSource) -> MultiLabelDataset:
    (layout, locations), *other_candidates = candidates.items()
    # Formats in one directory describe the same images; otherwise they are separate datasets.
    parent_sets = [
        {(location if location.is_dir() else location.parent) for location in entry}
        for entry in candidates.values()
    ]
    if path not in set().union(*parent_sets) and not all(
        parent_sets[0] & entry for entry in parent_sets
    ):
        raise _create_ambiguity_error(path, chain.from_iterable(candidates.values()))
    data = _read_parts(path, locations, load_reader(layout), source)
    if not data.ids:
        raise MlatError(f"{path} looks like {layout} data, but has no image with annotations.")
    name = _derive_dataset_name(path, locations)
    notes = [*data.notes, *_check_labels(path, data.labels)] + [
        f"{name} is read as {layout}. To read {other_locations[0].name} instead, "
        f'pass `layout="{other}"`.'
        for other, other_locations in other_candidates
    ]
    # Ids must be valid UTF-8, which file names from old archives may not be.
    ids = [
        image_id if image_id.isascii() else image_id.encode(errors="backslashreplace").decode()
        for image_id in data.ids
    ]
    return replace(data, name=name, layout=layout, ids=ids, notes=tuple(notes))


def discover_dataset(source: DataSource) -> MultiLabelDataset:
    """Read the dataset at `source.path`, in `source.layout` or else in the detected format."""
    path = Path(source.path)
    if not (path.is_file() or path.is_dir()):
        cause = "is not a file or a directory" if path.exists() else "does not exist"
        raise MlatError(f"The data {path} {cause}. Give a file, a directory or {SHAPES!r}.")
    if source.images and not Path(source.images).is_dir():
        raise MlatError(f"`images` {source.images} is not a directory.")
    if source.layout:
        get_choice("layout", source.layout, FORMATS)
    labeled = [name for name in FORMATS if FORMATS[name].has_labels]
    primary = [name for name in labeled if not FORMATS[name].is_secondary]
    secondary = [name for name in labeled if FORMATS[name].is_secondary]
    searches = [[source.layout]] if source.layout else [primary, secondary]
    errors = []
    for candidates in chain.from_iterable(
        _search_files_by_depth(path, layouts) for layouts in searches
    ):
        try:
            return _read_candidates(path, candidates, source)
        except NoLabelsError as error:
            errors.append(error)  # The annotations may be in a subdirectory.
    if errors:
        hint = (
            '\nTo use the images without labels, pass `layout="images"`.' if path.is_dir() else ""
        )
        raise MlatError(f"{errors[0]}{hint}")
    return _read_candidates(path, _get_fallback_format(path, source.layout), source)
