"""Score clean images, and append the eligible ones to targets files."""

import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from mlat.artifacts.result_reader import TargetInfo
from mlat.artifacts.result_writer import RowWriter
from mlat.data.dataset import MultiLabelDataset, UnreadableImageError
from mlat.data.images import Pixels, describe_skipped_images, load_images
from mlat.goals.selection import GoalSelector
from mlat.models.base import Model, score_pixels
from mlat.pipeline.staleness import hash_image
from mlat.seeding import derive_image_seed
from mlat.typing import BoolArray, FloatArray, GroundTruth

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _ScoredImage:
    """A clean image, its index in the seeded order, and its logits."""

    index: int
    id: str
    pixels: Pixels
    logits: FloatArray
    ground_truth: GroundTruth | None


@dataclass(frozen=True)
class TargetsSpec:
    selector: GoalSelector
    info: TargetInfo


class TargetsBuilder:
    """Appends eligible images to one targets file."""

    def __init__(
        self, spec: TargetsSpec, path: Path, writer: RowWriter, limit: int, seed: int
    ) -> None:
        self.path = path
        self.spec, self.writer, self.limit, self.seed = spec, writer, limit, seed
        self.drawn_count, self.examined_count, self.next_index = writer.progress

    @property
    def remaining_count(self) -> int:
        return self.limit - self.drawn_count

    def add_images(self, images: list[_ScoredImage]) -> None:
        rows: list[dict[str, Any]] = []
        logits, digests = [], []
        for image in images:
            if image.index < self.next_index or len(rows) == self.remaining_count:
                continue
            logits.append(image.logits)
            digests.append(hash_image(image.id, image.pixels))
            self.next_index = image.index + 1
            seed = derive_image_seed(self.seed, image.id, "labels")
            if goal := self.spec.selector.select_goal(image.logits, seed, image.ground_truth):
                rows.append(_create_row(image, goal))
        if logits:
            self.writer.write_rows(
                self.examined_count, examined_logits=logits, examined_digests=digests
            )
        if rows:
            self.writer.write_rows(
                self.drawn_count, **{name: [row[name] for row in rows] for name in rows[0]}
            )
        self.drawn_count += len(rows)
        self.examined_count += len(logits)
        self.writer.save_progress(self.drawn_count, self.examined_count, self.next_index)

    def format_summary(self) -> str:
        title, drawn_count = self.spec.info.title, self.drawn_count
        sample = f"{self.examined_count:,} {self.spec.info.split} images"
        if not drawn_count:
            requirements = self.spec.selector.describe_requirements()
            return f"None of the {sample} is eligible for {title}. {requirements}"
        if self.remaining_count and drawn_count < self.examined_count:
            return f"{title}: only {drawn_count:,} of the {sample} are eligible; taking them all."
        if self.remaining_count:
            return f"{title}: there are only {sample}; taking them all."
        return f"{title}: drew {drawn_count:,} from {sample}."


def _create_row(image: _ScoredImage, goal: dict[str, BoolArray]) -> dict[str, Any]:
    # The digest lets a report match images and goals across files without reading pixels.
    return {
        "id": image.id,
        "digest": hash_image(image.id, image.pixels, *goal.values()),
        "clean": image.pixels,
        "clean_logits": image.logits,
        **goal,
    }


def score_images(
    model: Model,
    data: MultiLabelDataset,
    order: list[int],
    builders: list[TargetsBuilder],
    read_ground_truth: Callable[[int], GroundTruth] | None,
    batch_size: int,
) -> Iterator[list[_ScoredImage]]:
    """Score images in order, in batches no larger than a builder's `remaining_count`."""
    skipped: dict[str, UnreadableImageError] = {}
    index = min((builder.next_index for builder in builders), default=len(order))
    while index < len(order) and (
        remaining_count := max(builder.remaining_count for builder in builders)
    ):
        rows = order[index : index + min(batch_size, remaining_count)]
        decoded = []
        for offset, pixels in enumerate(
            load_images(data, rows, model.card.size, model.card.preprocessing)
        ):
            if isinstance(pixels, UnreadableImageError):
                skipped[data.ids[rows[offset]]] = pixels
            else:
                decoded.append((index + offset, rows[offset], pixels))
        index += len(rows)
        if decoded:
            logits = score_pixels(model, np.stack([pixels for *_, pixels in decoded]))
            yield [
                _ScoredImage(
                    image_index,
                    data.ids[row],
                    pixels,
                    image_logits,
                    read_ground_truth(row) if read_ground_truth else None,
                )
                for (image_index, row, pixels), image_logits in zip(decoded, logits, strict=True)
            ]
    if skipped:
        logger.warning(describe_skipped_images(list(skipped), next(iter(skipped.values()))))
