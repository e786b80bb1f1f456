"""Resolve image names in annotations to files, including paths written on another machine."""

import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import NoReturn

from mlat.data.dataset import ImageSource, UnreadableImageError
from mlat.data.formats.filesystem import is_image, list_directory, remove_image_suffix, walk_files
from mlat.data.splits import parse_split_name
from mlat.errors import format_list

SAMPLE_SIZE = 64

SEARCH_DEPTH = 4

# Label Studio stores an uploaded `a.jpg` as `/data/upload/3/1a2b3c4d-a.jpg`.
UPLOAD_PREFIX = re.compile(r"^/data/upload/(\d+/)?[0-9a-f]{8}-")


def normalize_path(name: str) -> str:
    """Strip `name`, convert backslashes to forward slashes, and remove a leading `./`."""
    name = name.strip()
    if "\\" in name:
        name = re.sub(r"\\+", "/", name)
    return name.removeprefix("./")


def normalize_image_name(name: str) -> str:
    """Return a key for `name` that ignores case, Unicode normalization form and image extension."""
    return unicodedata.normalize("NFC", remove_image_suffix(name).lower())


def list_path_suffixes(name: str) -> list[str]:
    """Return `a/b/c`, `b/c` and `c`, as normalized by `normalize_image_name`, for `a/b/c.jpg`."""
    parts = normalize_image_name(name).split("/")
    return ["/".join(parts[start:]) for start in range(len(parts))]


def _list_searched_suffixes(name: str) -> list[str]:
    return list_path_suffixes(name)[-SEARCH_DEPTH - 1 :]


def _filter_files_by_extension(name: str, files: list[str]) -> list[str]:
    """Return the `files` with the extension of `name`, or all of them if none has it."""
    if len(files) < 2:
        return files
    suffix = "." + name.rpartition(".")[2].lower()
    return [file for file in files if file.lower().endswith(suffix)] or files


def _raise_ambiguous_name(name: str, files: list[str]) -> NoReturn:
    raise UnreadableImageError(
        f"{name} matches several files: {format_list(files, 3)}; choose with `images`."
    )


class DirectoryIndex:
    """A cached listing of the files in one directory."""

    def __init__(self, path: str) -> None:
        self.files = set(list_directory(path)[1])

    @cached_property
    def _files_by_normalized_name(self) -> dict[str, list[str]]:
        files_by_key = defaultdict(list)
        for file in sorted(filter(is_image, self.files)):
            files_by_key[normalize_image_name(file)].append(file)
        return files_by_key

    def find_matches(self, name: str) -> list[str]:
        """Return the file called `name`, or else the images with the same normalized name."""
        if name in self.files:
            return [name]
        return _filter_files_by_extension(
            name, self._files_by_normalized_name.get(normalize_image_name(name), [])
        )


class ImageResolver:
    """Maps rows to image files, and accesses the file system lazily.

    If one of `candidate_directories` contains nearly all the images, only that one is searched, so
    that a missing image is never replaced by its mask or thumbnail. Otherwise a name resolves to
    the file under `root` with the longest common path suffix.
    """

    def __init__(
        self,
        names: Sequence[str],
        root: Path,
        candidate_directories: Sequence[Path],
        split: str | None = None,
    ) -> None:
        self.names = names
        self.root = root
        self.candidate_directories = candidate_directories or [root]
        self.split = split
        self._directory_indexes: dict[str, DirectoryIndex] = {}

    def has_image(self, row: int) -> bool:
        """Return whether the name in `row` resolves to exactly one file."""
        return len(self._find_files(self.names[row])) == 1

    def get_image_source(self, row: int) -> ImageSource:
        """Return the path for `row`, or a function that raises if the name is ambiguous."""
        name = self.names[row]
        files = self._find_files(name)
        if len(files) > 1:
            return partial(_raise_ambiguous_name, name, files)
        return (
            Path(files[0])
            if files
            else Path(self._primary_directory or self.candidate_directories[0], name)
        )

    def _find_files(self, name: str) -> list[str]:
        files = (
            self._find_in_directory(self._primary_directory, name)
            if self._primary_directory
            else self._search_files_by_suffix(name)
        )
        if not files and UPLOAD_PREFIX.match(name):
            original_name = UPLOAD_PREFIX.sub("", name)
            if self._original_name_counts[normalize_image_name(original_name)] == 1:
                return self._search_files_by_suffix(original_name)
        return files

    @cached_property
    def _original_name_counts(self) -> Counter[str]:
        return Counter(normalize_image_name(UPLOAD_PREFIX.sub("", name)) for name in self.names)

    def _find_in_directory(self, image_directory: str, name: str) -> list[str]:
        is_absolute = os.path.isabs(name)  # noqa: PTH117 (a Path per image is slow)
        directory, _, file = (name if is_absolute else f"{image_directory}/{name}").rpartition("/")
        if directory not in self._directory_indexes:
            self._directory_indexes[directory] = DirectoryIndex(directory)
        return [
            f"{directory}/{match}"
            for match in self._directory_indexes[directory].find_matches(file)
        ]

    @cached_property
    def _primary_directory(self) -> str | None:
        sample = self.names[:: max(1, len(self.names) // SAMPLE_SIZE)]
        matches_by_directory = {
            directory: [name for name in sample if self._find_in_directory(directory, name)]
            for directory in map(str, self.candidate_directories)
        }
        directory, matches = max(matches_by_directory.items(), key=lambda item: len(item[1]))
        # If many names resolve only by suffix, the images are in several directories.
        external_count = sum(
            bool(self._search_files_by_suffix(name)) for name in sample if name not in matches
        )
        return directory if matches and external_count <= len(matches) // 4 else None

    @cached_property
    def _files_by_suffix(self) -> dict[str, list[str]]:
        files_by_key = defaultdict(list)
        for file in filter(is_image, walk_files(self.root, SEARCH_DEPTH)):
            for suffix in _list_searched_suffixes(file):
                files_by_key[suffix].append(file)
        return files_by_key

    @cached_property
    def _name_counts_by_suffix(self) -> Counter[str]:
        distinct = {normalize_image_name(name): name for name in self.names}
        return Counter(
            suffix for name in distinct.values() for suffix in _list_searched_suffixes(name)
        )

    def _search_files_by_suffix(self, name: str) -> list[str]:
        if not self._files_by_suffix:
            return []
        for suffix in _list_searched_suffixes(name):
            if self._name_counts_by_suffix[suffix] > 1 and suffix != normalize_image_name(name):
                break  # `cats/1.jpg` is missing; `dogs/1.jpg` belongs to another row.
            if files := _filter_files_by_extension(name, self._files_by_suffix.get(suffix, [])):
                if len(files) > 1 and self.split:
                    files = [file for file in files if self._is_in_split(file)] or files
                return [f"{self.root}/{file}" for file in files]
        return []

    def _is_in_split(self, file: str) -> bool:
        return self.split in map(parse_split_name, file.split("/")[:-1])


def create_image_resolver(
    annotations: Path, names: Sequence[str], image_directory: str | None, split: str | None
) -> ImageResolver:
    """Create a resolver for the image `names` in the file `annotations`.

    `image_directory` overrides the search root. Directories named after `split` have priority.
    """
    annotation_directory = annotations.parent
    is_annotation_directory = re.fullmatch(
        r"annotations?|labels?|lists?|meta(data)?|splits?|csvs?", annotation_directory.name.lower()
    )
    root = (
        Path(image_directory)
        if image_directory
        else annotation_directory.parent
        if is_annotation_directory
        else annotation_directory
    )
    candidate_directories = [
        parent / name
        for parent in (root, root / "images")
        for name in list_directory(parent)[0]
        if split and parse_split_name(name) == split
    ]
    candidate_directories = [*candidate_directories, root, root / "images"]
    return ImageResolver(
        names,
        root,
        candidate_directories
        if image_directory
        else [annotation_directory, *candidate_directories],
        split,
    )
