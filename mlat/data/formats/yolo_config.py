"""YOLO configuration files and image lists, whose paths often come from another machine.

Only the names and the paths are read. A `download` key is never executed or fetched.
"""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path, PurePath

from mlat.data.formats.common import check_size
from mlat.data.formats.filesystem import (
    find_files,
    list_directory,
    read_file_head,
    read_lines,
    read_text,
)
from mlat.data.formats.image_resolver import normalize_path
from mlat.data.formats.label_names import check_distinct_labels
from mlat.data.splits import SPLIT_ALIASES, parse_split_name
from mlat.errors import MlatError


def find_configs(path: Path) -> list[Path]:
    """Return the YAML files at `path` that have a `names` key."""
    files = find_files(path, ".yaml", ".yml")
    return [file for file in files if re.search(rb"\bnames[\"']? *:", read_file_head(file))]


def get_label_directory(images: PurePath) -> PurePath:
    """Replace the last `images` component of the path `images` with `labels`."""
    for directory in (images, *images.parents):
        if directory.name == "images":
            return directory.with_name("labels") / images.relative_to(directory)
    return images


def find_label_directory(images: Path) -> Path:
    """Return the `labels` directory that mirrors `images` if it exists, else `images`."""
    label_directory = Path(get_label_directory(images))
    return label_directory if label_directory != images and label_directory.is_dir() else images


def _has_images_or_labels(location: Path) -> bool:
    exists = os.path.exists(location)  # noqa: PTH110 (unlike Path.exists, it never raises)
    return exists or find_label_directory(location) != location


def _iterate_candidate_paths(root: Path, declared: str) -> Iterator[Path]:
    """Yield the possible locations of `declared`. A copy under `root` precedes the original."""
    parts = [part for part in declared.split("/") if part not in ("", ".", "..")]
    yield from (root.joinpath(*parts[start:]) for start in range(len(parts) - 1))
    yield Path(os.path.normpath(root / declared))
    yield from (root / part for part in parts[-1:])


def read_image_list(path: Path, root: Path) -> dict[str, Path]:
    """Map every name in the list file `path` to its image path."""

    @cache
    def resolve_directory(declared: str) -> Path:
        locations = [
            *_iterate_candidate_paths(path.parent, declared),
            *_iterate_candidate_paths(root, declared),
        ]
        return next(filter(_has_images_or_labels, locations), root / declared)

    names = map(normalize_path, read_lines(path))
    return {
        name: resolve_directory(name.rpartition("/")[0]) / name.rpartition("/")[2] for name in names
    }


@dataclass
class YoloConfig:
    root: Path
    names: list[str]
    base: str
    declared: dict[str, list[str]]
    notes: list[str] = field(default_factory=list)

    def _resolve_path(self, declared: str) -> Path | None:
        locations = [
            *_iterate_candidate_paths(self.root, Path(self.base, declared).as_posix()),
            *_iterate_candidate_paths(self.root, declared),
            *_iterate_candidate_paths(self.root.parent, declared),
        ]
        return next(filter(_has_images_or_labels, locations), None)

    def _find_split_directories(self, split: str, sibling_paths: list[Path]) -> list[Path]:
        """Find the directories of `split` that the configuration omits or misnames."""
        parents = {self.root, self.root / "images"} | {
            location.parent for location in sibling_paths
        }
        directories = [
            parent / name for parent in sorted(parents) for name in list_directory(parent)[0]
        ]
        return [directory for directory in directories if parse_split_name(directory.name) == split]

    def find_split_paths(self) -> dict[str | None, list[Path]]:
        """Return the image directories or list files of every split."""
        paths_by_split: dict[str | None, list[Path]] = {}
        assigned_paths: list[Path] = []
        for split in ("train", "val", "test"):
            located = {entry: self._resolve_path(entry) for entry in self.declared.get(split, [])}
            locations = [location for location in located.values() if location]
            if not locations:
                candidates = self._find_split_directories(split, assigned_paths)
                locations = [
                    entry
                    for entry in candidates
                    if not any(map(entry.__eq__, _collect_ancestors(assigned_paths)))
                ]
                self.notes += [
                    f"The directory {entry.name} is used as {split}." for entry in locations
                ]
            if not locations or any(located.values()):
                missing_paths = [entry for entry, location in located.items() if not location]
                self.notes += [
                    f"The {split} path {entry} does not exist." for entry in missing_paths
                ]
            if duplicates := [location for location in locations if location in assigned_paths]:
                self.notes.append(
                    f"The {split} path {duplicates[0].name} is also in another split."
                )
            if locations := [location for location in locations if location not in assigned_paths]:
                paths_by_split[split] = [_get_image_directory(location) for location in locations]
                assigned_paths += locations
        return paths_by_split


def _collect_ancestors(locations: list[Path]) -> set[Path]:
    return {entry for location in locations for entry in (location, *location.parents)}


def _get_image_directory(location: Path) -> Path:
    return location / "images" if _has_images_or_labels(location / "images") else location


def _parse_label_names(path: Path, names: object) -> list[str]:
    if isinstance(names, dict) and set(names) == {str(number) for number in range(len(names))}:
        names = [names[str(number)] for number in range(len(names))]
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise MlatError(f"In {path}, `names` must be a list, or map 0, 1, 2 and so on to names.")
    check_size(path, 0, len(names))
    labels = [name.strip() for name in names]
    check_distinct_labels(path, labels)
    return labels


def read_config(path: Path) -> YoloConfig:
    """Parse the label names and split paths in the YAML file `path`."""
    import yaml

    try:
        # BaseLoader builds only strings, lists and maps, so a class named `no` stays a name.
        content = yaml.load(read_text(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        cause = " ".join(str(error).replace('in "<unicode string>",', "at").split())[:120]
        raise MlatError(f"{path} is not valid YAML: {cause}") from None
    fields = content if isinstance(content, dict) else {}
    declared = {
        SPLIT_ALIASES[key.lower()]: [
            normalize_path(entry)
            for entry in (value if isinstance(value, list) else [value])
            if isinstance(entry, str) and entry not in ("", "null", "~")
        ]
        for key, value in fields.items()
        if key.lower() in SPLIT_ALIASES
    }
    base = normalize_path(fields["path"]) if isinstance(fields.get("path"), str) else ""
    return YoloConfig(path.parent, _parse_label_names(path, fields.get("names")), base, declared)
