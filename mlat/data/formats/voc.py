"""PASCAL VOC, and the per-image XML files that labelImg, CVAT and Roboflow write."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from unicodedata import normalize

import numpy as np

from mlat.data.dataset import MultiLabelDataset
from mlat.data.formats.common import create_dataset, create_matrix_from_names, format_count_note
from mlat.data.formats.filesystem import (
    find_child_path,
    find_files,
    is_image,
    list_directory,
    read_file_head,
    read_lines,
    read_xml,
    remove_image_suffix,
    walk_files,
)
from mlat.data.formats.image_resolver import ImageResolver, normalize_image_name, normalize_path
from mlat.data.formats.label_names import merge_spellings
from mlat.data.label_matrix import IGNORED, LabelMatrix
from mlat.data.source import DataSource
from mlat.data.splits import (
    OVERLAP_NOTE,
    SPLIT_ALIASES,
    parse_split_name,
    resolve_overlaps,
    split_exact_fraction,
)
from mlat.errors import MlatError
from mlat.typing import Rows

VOC_LABELS = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow"),
    *("diningtable", "dog", "horse", "motorbike", "person", "pottedplant", "sheep", "sofa"),
    *("train", "tvmonitor"),
)

XML_DIRECTORIES = ("annotations", "annotation", "annots", "xmls", "xml", "labels")

IMAGE_DIRECTORIES = ("JPEGImages", "images", "imgs", "img")


@dataclass(frozen=True)
class Annotation:
    image: str
    directory: str  # The text of VOC's <folder> element, such as VOC2007.
    database: str  # labelImg writes Unknown.
    present: set[str]
    difficult: set[str]


def _is_annotation(path: Path) -> bool:
    return bool(re.search(rb"<annotation[\s>]", read_file_head(path)))


def _find_xml_directory(root: Path) -> Path | None:
    """Return the directory with the XML files of `root`, which may be `root` itself."""
    for name in list_directory(root)[0]:
        if name.lower() in XML_DIRECTORIES:
            first = next(
                (file for file in walk_files(root / name) if file.lower().endswith(".xml")), ""
            )
            if first and _is_annotation(root / name / first):
                return root / name
    return root if any(map(_is_annotation, find_files(root, ".xml")[:5])) else None


def find_annotations(path: Path) -> list[Path]:
    """Return the dataset root, given the root, its XML directory or one XML file."""
    if not path.is_dir():
        if path.suffix.lower() != ".xml" or not _is_annotation(path):
            return []
        path = path.parent
    if path.name.lower() in XML_DIRECTORIES and _find_xml_directory(path.parent) == path:
        return [path.parent]
    return [path] if _find_xml_directory(path) else []


def _parse_annotation(path: str) -> Annotation:
    root = read_xml(path)
    if root.tag != "annotation":
        raise MlatError(
            f"{path} is XML, but not a VOC <annotation>. Move it out of that directory."
        )
    annotation = Annotation(
        root.findtext("filename", ""),
        root.findtext("folder", ""),
        root.findtext("source/database", "").strip(),
        set(),
        set(),
    )
    # Direct children only: a person's parts and CVAT's attributes have names too.
    for element in root.findall("object"):
        name = element.findtext("name", "").strip()
        if not name:
            raise MlatError(f"{path} has an <object> with no <name>. Name it or remove it.")
        difficult = element.findtext("difficult", "").strip().lower() in ("1", "1.0", "true")
        (annotation.difficult if difficult else annotation.present).add(name)
    return annotation


def _read_split_lists(root: Path, annotated_ids: Collection[str]) -> dict[str, list[str]]:
    """Read the ids in every split list of ImageSets, skipping class lists like `cat_train.txt`."""
    ids_by_nfc = {normalize("NFC", image_id): image_id for image_id in annotated_ids}

    def parse_image_id(line: str) -> str:
        name = remove_image_suffix(normalize_path(line))
        if normalize("NFC", name) not in ids_by_nfc:
            name = name.rpartition("/")[2]
        return name if name in annotated_ids else ids_by_nfc.get(normalize("NFC", name), name)

    directory = find_child_path(root, "ImageSets/Main", "ImageSets")
    return {
        path.stem.lower(): list(map(parse_image_id, read_lines(path)))
        for path in (find_files(directory, ".txt") if directory else [])
        if path.stem.lower() in SPLIT_ALIASES
    }


def _assign_listed_splits(
    lists: dict[str, list[str]], ids: list[str]
) -> tuple[dict[str, Rows], list[str]]:
    """Return the listed splits and notes. In overlaps, test overrides val, and val train."""
    rows_by_id = {image_id: row for row, image_id in enumerate(ids)}
    members: dict[str, set[int]] = defaultdict(set)
    for name, listed_ids in lists.items():
        split = name if name == "trainval" else SPLIT_ALIASES[name]
        members[split] |= {rows_by_id[image_id] for image_id in rows_by_id.keys() & listed_ids}
    disjoint, overlap = resolve_overlaps(members)
    splits = {split: np.array(sorted(rows), dtype=np.intp) for split, rows in disjoint.items()}
    return splits, format_count_note([ids[row] for row in sorted(overlap)], OVERLAP_NOTE)


def _find_official_year(root: Path, annotations: list[Annotation], labels: list[str]) -> str | None:
    """Return 2007 or 2012 for PASCAL VOC itself. Custom datasets often reuse its directory name."""
    if not annotations or not set(labels) <= set(VOC_LABELS):
        return None
    first = annotations[0]
    if first.database and "VOC" not in first.database:
        return None
    match = re.search(r"VOC(2007|2012)", f"{root.name} {first.directory}")
    return match[1] if match else None


def _assign_paper_splits(year: str, splits: dict[str, Rows], ids: list[str]) -> dict[str, Rows]:
    """Return the papers' splits. VOC 2012 has no public test labels, so val is used as test."""
    if year == "2007":
        train, val = split_exact_fraction(
            ids, np.concatenate([splits["train"], splits["val"]]), 0.1
        )
        return {"train": train, "val": val, "test": splits["test"]}
    train, val = split_exact_fraction(ids, splits["train"], 0.2)
    return {"train": train, "val": val, "test": np.concatenate([splits["val"], splits["test"]])}


def _create_resolver(
    root: Path, source: DataSource, ids: list[str], annotations: list[Annotation]
) -> ImageResolver:
    """Resolve images by XML file name, else by `<filename>`, which is stale after a rename."""
    image_directory = (
        Path(source.images) if source.images else find_child_path(root, *IMAGE_DIRECTORIES) or root
    )
    resolver = ImageResolver(ids, image_directory, [image_directory], parse_split_name(root.name))
    if any(map(resolver.has_image, range(len(ids)))):
        return resolver
    names = [
        normalize_path(annotation.image) or image_id
        for image_id, annotation in zip(ids, annotations, strict=True)
    ]
    return (
        ImageResolver(names, image_directory, [image_directory], resolver.split)
        if len({*names}) == len(ids)
        else resolver
    )


def _find_unannotated_images(resolver: ImageResolver) -> list[str]:
    annotated = {normalize_image_name(name.rpartition("/")[2]) for name in resolver.names}
    images = filter(is_image, walk_files(resolver.root))
    return [
        name for name in images if normalize_image_name(name.rpartition("/")[2]) not in annotated
    ]


def _group_by_split_directory(ids: list[str]) -> dict[str, list[str]]:
    """Group `ids` by split directory, such as `Annotations/train`. Return {} if any is in none."""
    lists: dict[str, list[str]] = {}
    for image_id in ids:
        if not (split := parse_split_name(image_id.rpartition("/")[0])):
            return {}
        lists.setdefault(split, []).append(image_id)
    return lists


def read_dataset(root: Path, source: DataSource) -> MultiLabelDataset:
    """Read the VOC dataset in `root`. A label with only `difficult` objects is IGNORED."""
    directory = _find_xml_directory(root) or root
    files = {
        remove_image_suffix(file[:-4]): file
        for file in walk_files(directory)
        if file.lower().endswith(".xml")
    }
    lists = _read_split_lists(root, files)
    listed = {image_id for ids in lists.values() for image_id in ids}
    ids = sorted(listed & files.keys() if listed else files)
    annotations = [_parse_annotation(f"{directory}/{files[image_id]}") for image_id in ids]
    resolver = _create_resolver(root, source, ids, annotations)

    labels_by_name, notes = merge_spellings(
        name for annotation in annotations for name in annotation.present | annotation.difficult
    )
    labels = sorted(set(labels_by_name.values()))
    if year := _find_official_year(root, annotations, labels):
        labels = list(VOC_LABELS)

    def create_matrix(name_sets: Iterable[set[str]]) -> LabelMatrix:
        label_lists = [[labels_by_name[name] for name in names] for names in name_sets]
        return create_matrix_from_names(root, label_lists, labels)

    present = create_matrix(annotation.present for annotation in annotations)
    difficult = create_matrix(annotation.difficult for annotation in annotations)
    ground_truth = LabelMatrix.from_entries(
        present.shape,
        np.concatenate([present.rows, difficult.rows]),
        np.concatenate([present.columns, difficult.columns]),
        np.concatenate([present.values, np.full_like(difficult.values, IGNORED)]),
    )

    unannotated = sorted(listed - files.keys()) if listed else _find_unannotated_images(resolver)
    notes += format_count_note(unannotated, "image(s) have no XML file and are left out")
    if listed and not year:
        notes += format_count_note(
            sorted(files.keys() - listed), "XML file(s) in no split are left out"
        )
    lists = lists if listed else _group_by_split_directory(ids)
    data = replace(
        create_dataset(labels, ground_truth, resolver, notes, ids), decision_matrix=present
    )
    if not lists:
        return data
    splits, overlaps = _assign_listed_splits(lists, ids)
    data = replace(data, notes=(*notes, *overlaps))
    return replace(data, splits=_assign_paper_splits(year, splits, ids) if year else splits)
