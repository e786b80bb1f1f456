"""Hash a dataset's labels and images, to detect results that are out of date."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path

from mlat.data.dataset import EmbeddedImage, MultiLabelDataset
from mlat.hashing import compute_file_digest


def _hash_data(
    data: MultiLabelDataset, splits: Sequence[str], describe_file: Callable[[Path], object]
) -> str:
    describe_container = cache(describe_file)

    def describe_row(row: int) -> object:
        image_source = data.get_image_source(row)
        with suppress(OSError):  # Loading reports the image as unreadable.
            if isinstance(image_source, EmbeddedImage):
                return describe_container(image_source.path), image_source.row
            if isinstance(image_source, Path) and image_source.is_file():
                return describe_file(image_source)
        return None

    digest = sha256(json.dumps(data.labels).encode())
    for split in splits:
        rows = data.splits[split]
        digest.update(data.label_matrix.select_rows(rows).compute_digest())
        for row in rows.tolist():
            fields = [split, data.ids[row], describe_row(row), data.get_pixel_range(row)]
            digest.update(json.dumps(fields).encode())
    return digest.hexdigest()


def compute_data_fingerprint(data: MultiLabelDataset, splits: Sequence[str]) -> str:
    """Hash the labels and the content of every image file in `splits`."""
    return _hash_data(data, splits, compute_file_digest)


def hash_data_metadata(data: MultiLabelDataset, split: str) -> str:
    """Hash the labels and the status of every image file in `split`, without opening them."""

    def get_status(path: Path) -> object:
        status = path.stat()
        # On POSIX, every write changes ctime, even if mtime is restored afterwards.
        return str(path.absolute()), status.st_size, status.st_mtime_ns, status.st_ctime_ns

    return _hash_data(data, [split], get_status)
