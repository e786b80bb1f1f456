"""Rename stale result files, so that directory scans skip them."""

import logging
from pathlib import Path

from mlat.artifacts.result_reader import read_result
from mlat.artifacts.result_search import filter_result_files

logger = logging.getLogger(__name__)

STALE_SUFFIX = ".stale"


def _append_stale_suffix(path: Path) -> None:
    path.replace(path.with_name(path.name + STALE_SUFFIX))


def mark_derived_files_stale(path: Path) -> list[Path]:
    """Append `.stale` to the files beside `path` that derive from it, and return their paths."""
    with read_result(path) as file:
        identity = file.identity
    derived_paths = filter_result_files(
        [path.parent],
        lambda file: file.read_json("inputs").get("run") == identity,
        "transfer",
        "verify",
    )
    for derived_path in derived_paths:
        _append_stale_suffix(derived_path)
    return derived_paths


def mark_file_stale(path: Path) -> None:
    """Append `.stale` to `path`, and to the files in its directory that derive from it."""
    mark_derived_files_stale(path)
    _append_stale_suffix(path)
    logger.warning(
        f"The model or the images have changed since {path} was written; "
        f"it is now {path.name}{STALE_SUFFIX}."
    )
