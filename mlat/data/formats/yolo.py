"""YOLO: one text file per image, with one line per box or polygon that starts with the class index.

Ultralytics stores the files in `labels/`, which mirrors `images/`. Other tools store them in the
image directory.
"""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache
from itertools import islice
from pathlib import Path

from mlat.data.concatenation import merge_datasets
from mlat.data.dataset import MultiLabelDataset, NoLabelsError
from mlat.data.formats.common import create_dataset, create_matrix_from_columns, format_count_note
from mlat.data.formats.filesystem import (
    find_files,
    is_image,
    list_directory,
    read_file_head,
    read_text,
    walk_files,
)
from mlat.data.formats.image_resolver import ImageResolver, normalize_image_name
from mlat.data.formats.label_names import LABEL_NAME_FILES, generate_label_names, read_label_names
from mlat.data.formats.yolo_config import (
    find_configs,
    find_label_directory,
    read_config,
    read_image_list,
)
from mlat.data.source import DataSource
from mlat.data.splits import parse_split_name
from mlat.errors import MlatError

SHAPE_LINE = re.compile(rb"(\xef\xbb\xbf)?\s*+(?=.*\.\d)\d+(\.0*)?([ \t]+-?[\d.]+(e-?\d+)?){4}")

NON_LABEL_FILE = re.compile(r"(readme|licen[cs]e).*|(train|val|valid|test|labels)\.txt")


@dataclass(frozen=True)
class Sample:
    """An image and its label file. Either may be missing, but not both."""

    name: str
    image: str
    label_file: str | None


def _has_shapes(directory: Path, files: Iterable[str]) -> bool:
    heads = (read_file_head(directory / file) for file in files if file.lower().endswith(".txt"))
    # A background image has an empty file.
    return any(map(SHAPE_LINE.match, islice(filter(bytes.strip, heads), 20)))


def find_annotations(path: Path) -> list[Path]:
    """Return the YOLO configuration files at `path`, or else the dataset directory."""
    if configs := find_configs(path):
        return configs
    if not path.is_dir():
        return [path.parent] if path.name in ("obj.data", "obj.names") else []
    if path.name == "labels" and (path.parent / "images").is_dir():
        path = path.parent
    directories, files = list_directory(path)
    is_yolo = (
        "obj.names" in files
        or _has_shapes(path, files)
        or ("labels" in directories and _has_shapes(path / "labels", walk_files(path / "labels")))
    )
    return [path] if is_yolo else []


def _is_label_file(directory: Path, file: str, has_image: bool) -> bool:
    """Exclude a name such as `license_plate.txt` only if the file has no image and no shapes."""
    name = file.rpartition("/")[2]
    if name not in LABEL_NAME_FILES and (has_image or not NON_LABEL_FILE.fullmatch(name.lower())):
        return True
    return bool(SHAPE_LINE.match(read_file_head(directory / file)))


def _find_samples(directory: Path) -> list[Sample]:
    """Pair the images and label files under a directory."""
    labels = find_label_directory(directory)
    images = list(filter(is_image, walk_files(directory)))
    image_keys = set(map(normalize_image_name, images))
    label_files = {}
    for text_file in walk_files(labels):
        key = normalize_image_name(re.sub(r"(^|/)labels/", r"\1images/", text_file[:-4]))
        is_text = text_file.lower().endswith(".txt")
        if is_text and _is_label_file(labels, text_file, key in image_keys):
            label_files[key] = text_file
    prefix = directory.as_posix()
    samples = []
    for image in images:
        file = label_files.get(normalize_image_name(image))
        samples.append(Sample(image, f"{prefix}/{image}", file and f"{labels}/{file}"))
    return samples + [
        Sample(file[:-4], f"{prefix}/{file[:-4]}", f"{labels}/{file}")
        for key, file in label_files.items()
        if key not in image_keys
    ]


def _read_listed_samples(path: Path, root: Path) -> list[Sample]:
    samples = []
    get_label_directory = cache(find_label_directory)
    for name, image in read_image_list(path, root).items():
        file = get_label_directory(image.parent) / f"{image.stem}.txt"
        samples.append(Sample(name, image.as_posix(), str(file) if file.is_file() else None))
    return samples


def _read_class_indices(path: str) -> set[int]:
    classes = set()
    for number, line in enumerate(read_text(path).splitlines(), 1):
        if words := line.split(maxsplit=1):
            if not (match := re.fullmatch(r"(\d{1,9})(\.0*(e\+00)?)?", words[0])):
                raise MlatError(f"{path}, line {number}: {words[0][:40]!r} is not a class number.")
            classes.add(int(match[1]))
    return classes


def _group_by_split_directory(root: Path) -> dict[str | None, list[Sample]]:
    """Group the samples under `root` by the split that their directory or list file names."""
    lists = {parse_split_name(file.stem): file for file in find_files(root, ".txt")}
    if (root / "obj.names").exists() and "train" in lists:
        return {split: _read_listed_samples(file, root) for split, file in lists.items() if split}
    directory = (
        root / "images" if (root / "labels").is_dir() and (root / "images").is_dir() else root
    )
    groups = defaultdict(list)
    for sample in _find_samples(directory):
        splits = map(parse_split_name, [*sample.name.split("/")[:-1], root.name])
        groups[next(filter(None, splits), None)].append(sample)
    return groups


def read_dataset(path: Path, source: DataSource) -> MultiLabelDataset:
    """Read the YOLO dataset of the configuration file or directory `path`."""
    groups: dict[str | None, list[Sample]]
    if path.is_dir():
        root, groups, notes = path, _group_by_split_directory(path), []
        parent_configs = [
            config for directory in path.parents[:2] for config in find_configs(directory)
        ]
        labels = read_label_names(source, path, path / "labels", path.parent)
        if labels is None and parent_configs:
            labels = read_config(parent_configs[0]).names
    else:
        config = read_config(path)
        root, labels, notes = config.root, read_label_names(source) or config.names, config.notes
        groups = {
            split: [
                sample
                for location in locations
                for sample in (
                    _read_listed_samples(location, root)
                    if location.is_file()
                    else _find_samples(location)
                )
            ]
            for split, locations in config.find_split_paths().items()
        } or _group_by_split_directory(root)

    for split, samples in list(groups.items()):
        unlabeled = [sample.name for sample in samples if not sample.label_file]
        if len(unlabeled) == len(samples):
            del groups[split]
            notes += format_count_note(
                unlabeled, f"{split or 'other'} image(s) have no labels and are left out"
            )
        else:
            notes += format_count_note(
                unlabeled, "image(s) have no label file, so they count as background"
            )
    if not groups:
        raise NoLabelsError(
            f"{root} has no YOLO label files. They belong in labels/, beside images/."
        )
    classes = {
        sample.label_file: _read_class_indices(sample.label_file) if sample.label_file else set()
        for samples in groups.values()
        for sample in samples
    }
    file, max_class = max(
        (
            (label_file, max(class_indices, default=-1))
            for label_file, class_indices in classes.items()
        ),
        key=lambda pair: pair[1],
    )
    if labels is None:
        labels, note = generate_label_names(root, max_class + 1)
        notes.append(note)
    if max_class >= len(labels):
        raise MlatError(
            f"{file} uses class {max_class}, but the {len(labels)} names end at {len(labels) - 1}. "
            "Give the right list with `label_names`."
        )

    parts = []
    for split, samples in groups.items():
        samples = list({sample.image: sample for sample in samples}.values())
        ids = [sample.name for sample in samples]
        if len(set(ids)) < len(ids):  # Directories of one split may repeat file names.
            ids = [sample.image.removeprefix(f"{root.as_posix()}/") for sample in samples]
        image_directory = Path(source.images or root)
        names = ids if source.images else [sample.image for sample in samples]
        resolver = ImageResolver(names, image_directory, [image_directory], split)
        ground_truth = create_matrix_from_columns(
            path, [classes[sample.label_file] for sample in samples], len(labels)
        )
        parts.append(create_dataset(labels, ground_truth, resolver, notes, ids))
    return merge_datasets(parts)
