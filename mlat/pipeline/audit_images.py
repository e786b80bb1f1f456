"""Draw the seeded sample of an audit, from a dataset or from a data loader."""

import heapq
import logging
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlat.artifacts.model_file import ModelCard
from mlat.attacks.attack import convert_to_pixel_units
from mlat.data.dataset import MultiLabelDataset, UnreadableImageError
from mlat.data.fingerprints import compute_data_fingerprint
from mlat.data.images import describe_skipped_images, iterate_images, require_images
from mlat.data.loading import align_ground_truth, choose_split, shuffle_split
from mlat.errors import MlatError, format_list
from mlat.hashing import compute_digest
from mlat.labels import match_labels
from mlat.pipeline.staleness import hash_image
from mlat.seeding import derive_image_seed
from mlat.training.datasets import cache_to_disk
from mlat.typing import Array, GroundTruth

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class AuditImages:
    """A sample of images.

    Attributes:
        pixels: (N, C, H, W) in 0-255 units.
        ground_truth: (N, labels) in the model's order, or None for unlabelled images.
        digests: A hash of each image's id and annotation, the same for every model.
        data_name: What reports call the data.
        data_hash: Tells datasets apart.
    """

    ids: Sequence[str]
    pixels: Array
    ground_truth: GroundTruth | None
    digests: Sequence[np.uint64]
    data_name: str
    data_hash: str
    split: str
    unreadable_count: int = 0


def sample_dataset(
    data: MultiLabelDataset, card: ModelCard, split: str | None, limit: int, seed: int
) -> AuditImages:
    """Return the first `limit` readable images of the seeded order that `targets` uses too."""
    split = choose_split(data, split)
    require_images(data, data.splits[split])
    order = shuffle_split(data, split, seed)
    errors: dict[str, UnreadableImageError] = {}

    def iterate_readable_examples() -> Iterator[tuple[Array, Array]]:
        with closing(iterate_images(data, order, card.size, card.preprocessing)) as images:
            for index, (row, pixels) in enumerate(zip(order, images, strict=True)):
                if isinstance(pixels, UnreadableImageError):
                    errors[data.ids[row]] = pixels
                else:
                    yield np.array([row]), pixels[None]
                if index + 1 - len(errors) == limit:
                    return
        if len(errors) == len(order):
            raise MlatError(f"No {split} image can be read. {next(iter(errors.values()))}")

    cached = cache_to_disk(iterate_readable_examples(), Path(tempfile.gettempdir()), lambda _: None)
    if errors:
        logger.warning(describe_skipped_images(list(errors), next(iter(errors.values()))))
    ground_truth = None
    if any(index is not None for index in match_labels(card.labels, data.labels)):
        ground_truth = align_ground_truth(data, card.labels)[0][cached.rows]
    elif data.labels:
        logger.warning(
            f"{data.name} has none of the model's labels ({format_list(card.labels, 4)}), so the "
            "audit is against the clean prediction."
        )
    return AuditImages(
        ids=[data.ids[row] for row in cached.rows],
        pixels=cached.inputs,
        ground_truth=ground_truth,
        digests=[hash_image(data.ids[row], data.label_matrix[row]) for row in cached.rows.tolist()],
        data_name=data.name,
        data_hash=compute_data_fingerprint(data, [split]),
        split=split,
        unreadable_count=len(errors),
    )


def _iterate_examples(loader: Iterable[Any]) -> Iterator[tuple[Array, Array | None]]:
    for batch in loader:
        images, *others = batch if isinstance(batch, tuple | list) else [batch]
        if not isinstance(images, torch.Tensor | np.ndarray):
            raise MlatError(
                "A data loader must yield images, or (images, ground_truth), "
                f"not {type(images).__name__}."
            )
        if images.ndim != 4:
            raise MlatError(
                f"A data loader must yield batches of shape (N, C, H, W), not {tuple(images.shape)}"
                ". Wrap a Dataset in a DataLoader, or a batch in a list: [(images, ground_truth)]."
            )
        pixels = convert_to_pixel_units(torch.as_tensor(images)).cpu().numpy()
        if not others:
            yield from ((image, None) for image in pixels)
            continue
        labels = torch.as_tensor(others[0]).detach().cpu().double().numpy()
        if labels.ndim != 2 or len(labels) != len(pixels) or not np.isin(labels, (-1, 0, 1)).all():
            raise MlatError(
                "A data loader's ground truth must be (N, labels), with 1 for present, 0 for "
                f"absent and -1 for unknown. It has shape {labels.shape} for {len(pixels)} images, "
                f"and the values {format_list(np.unique(labels), 4)}."
            )
        yield from zip(pixels, labels.astype(np.int8), strict=True)


def sample_loader(loader: Iterable[Any], limit: int, seed: int) -> AuditImages:
    """Return a seeded sample of all that `loader` yields. An image's id is its index."""
    examples = (
        (str(index), pixels.copy(), labels)
        for index, (pixels, labels) in zip(count(), _iterate_examples(loader))
    )
    sample = heapq.nsmallest(
        limit, examples, lambda item: derive_image_seed(seed, item[0], "order")
    )
    if not sample:
        raise MlatError("The data loader yields no image.")
    ids, images, labels = zip(*sample, strict=True)
    if len({image.shape for image in images}) > 1:
        raise MlatError("The data loader's images differ in size. Resize them to the model's.")
    ground_truth = None if labels[0] is None else np.stack(labels)
    if ground_truth is not None and (ground_truth == -1).any() and not (ground_truth == 0).any():
        raise MlatError("The ground truth has -1 but no 0. Use 0 for absent, since -1 is unknown.")
    digests = [hash_image(*pair) for pair in zip(ids, images, strict=True)]
    return AuditImages(
        ids=ids,
        pixels=np.stack(images),
        ground_truth=ground_truth,
        digests=digests,
        data_name="data loader",
        data_hash=compute_digest(digests),
        split="all",
    )
