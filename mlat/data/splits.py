"""Parse split names, and generate the splits that a dataset does not define."""

import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from mlat.data.dataset import MultiLabelDataset
from mlat.seeding import derive_image_seed
from mlat.typing import Rows

SPLITS = ("train", "val", "test")

SPLIT_SEED = 0  # Independent of `seed`, so that all commands use the same train split.

VAL_FRACTION, TEST_FRACTION = 0.1, 0.2


SPLIT_ALIASES = {
    **dict.fromkeys(["train", "training", "trainval", "trainset"], "train"),
    **dict.fromkeys(["val", "valid", "validation", "validate", "valset", "dev"], "val"),
    **dict.fromkeys(["test", "testing", "testset", "holdout"], "test"),
}

OVERLAP_NOTE = "image(s) in two splits are kept in the later one"
FILLER_WORDS = {"data", "dataset", "set", "split", "images", "img", "imgs", "jpg", "obj", "v"}


def _tokenize_name(name: str) -> set[str]:
    name = unicodedata.normalize("NFC", name)
    return {word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+|[^\W\d_]+", name)}


def get_mentioned_splits(name: str) -> set[str]:
    """Return every split that has an alias among the words of `name`."""
    return {SPLIT_ALIASES[word] for word in _tokenize_name(name) if word in SPLIT_ALIASES}


def find_split_in_name(name: str) -> str | None:
    """Return the split that `name` mentions, as `instances_val2017` does, if it is unique."""
    splits = get_mentioned_splits(name)
    return splits.pop() if len(splits) == 1 else None


def parse_split_name(name: str) -> str | None:
    """Return the split that `name` denotes: `test` for `test_data`, None for `train_stations`."""
    return find_split_in_name(name) if len(_tokenize_name(name) - FILLER_WORDS) == 1 else None


def infer_split_from_path(path: Path) -> str | None:
    """Infer the split of an annotation file or directory from its name or its parent's name."""
    if path.is_dir():
        return parse_split_name(path.name)
    return find_split_in_name(path.stem) or parse_split_name(path.parent.name)


def _hash_ids(ids: Sequence[str], rows: Rows, purpose: str) -> NDArray[np.float64]:
    """Hash the id of every row to a uniform value in [0, 1)."""
    return np.array(
        [derive_image_seed(SPLIT_SEED, ids[row], purpose) / 2**63 for row in rows.tolist()]
    )


def split_exact_fraction(ids: Sequence[str], rows: Rows, fraction: float) -> tuple[Rows, Rows]:
    """Partition `rows` into the remainder and exactly `fraction` of them.

    The result depends on all the `ids`, so use it only for published, immutable datasets.
    """
    ranked = rows[np.argsort(_hash_ids(ids, rows, "val"))]
    count = min(max(1, round(fraction * len(rows))), len(rows) // 2)
    return ranked[count:], ranked[:count]


def split_images_by_hash(
    ids: Sequence[str], rows: Rows, fraction: float, purpose: str
) -> tuple[Rows, Rows]:
    """Partition `rows` into the remainder and approximately `fraction` of them.

    The hash of an image's id and `purpose` determines its subset, so adding or removing other
    images does not move it, unless a subset would otherwise be empty.
    """
    if len(rows) < 2:
        return rows, rows[:0]
    hashes = _hash_ids(ids, rows, purpose)
    is_selected = hashes < fraction
    is_selected[hashes.argmin()] = True
    # Keep two rows for the next partition.
    is_selected[np.argsort(hashes)[-min(2, len(rows) - 1) :]] = False
    return rows[~is_selected], rows[is_selected]


def resolve_overlaps(members: Mapping[str, set[int]]) -> tuple[dict[str, set[int]], set[int]]:
    """Return disjoint splits, and the rows that were in two, which stay in the later split.

    `members` has the rows of train, val, test and `trainval`, which may include those of val.
    """
    train, val, test, trainval = (members.get(name, set()) for name in (*SPLITS, "trainval"))
    overlap = (train & val) | ((train | val | trainval) & test)
    return {"train": (train | trainval) - val - test, "val": val - test, "test": test}, overlap


def sort_splits(splits: Mapping[str, Rows]) -> dict[str, Rows]:
    """Order `splits` as train, val and test, sort their rows, and drop the empty splits."""
    return {name: np.sort(splits[name]) for name in SPLITS if len(splits.get(name, ()))}


def complete_splits(data: MultiLabelDataset) -> MultiLabelDataset:
    """Generate all three splits if `data` has none, or a val split if it has train but no val."""
    splits, notes = sort_splits(data.splits), list(data.notes)
    unassigned = np.ones(len(data.ids), dtype=bool)
    for rows in splits.values():
        unassigned[rows] = False
    unassigned_rows = np.flatnonzero(unassigned)
    if not splits:
        remaining_rows, splits["test"] = split_images_by_hash(
            data.ids, unassigned_rows, TEST_FRACTION, "test"
        )
        splits["train"], splits["val"] = split_images_by_hash(
            data.ids, remaining_rows, VAL_FRACTION / (1 - TEST_FRACTION), "val"
        )
        notes.append(
            f"{data.name} is split by seed: about {TEST_FRACTION:.0%} test, "
            f"{VAL_FRACTION:.0%} val, and the rest train."
        )
    else:
        if len(unassigned_rows):
            splits["train"] = np.concatenate(
                [splits.get("train", unassigned_rows[:0]), unassigned_rows]
            )
            notes.append(
                f"{len(unassigned_rows):,} image(s) of {data.name} have no split and are in train."
            )
        if "train" in splits and "val" not in splits:
            splits["train"], splits["val"] = split_images_by_hash(
                data.ids, splits["train"], VAL_FRACTION, "val"
            )
            notes.append(
                f"{data.name} has no val split, so {VAL_FRACTION:.0%} of train is used as val."
            )
    return replace(data, splits=sort_splits(splits), notes=tuple(notes))
