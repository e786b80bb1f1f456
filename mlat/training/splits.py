"""Validate and shard the training splits, and build their ground truth."""

import logging
from collections.abc import Sequence

import numpy as np

from mlat.artifacts.model_file import ModelCard
from mlat.data.dataset import MultiLabelDataset
from mlat.data.images import require_images
from mlat.data.loading import choose_split
from mlat.errors import MlatError, format_list
from mlat.hierarchy.graph import Graph
from mlat.hierarchy.ground_truth import derive_abstract_ground_truth
from mlat.labels import match_labels
from mlat.progress import Watcher
from mlat.runtime.distributed import DistributedContext
from mlat.training.datasets import StreamingDataset
from mlat.typing import GroundTruth

logger = logging.getLogger(__name__)


def require_labels(data: MultiLabelDataset) -> None:
    if not data.labels:
        raise MlatError(f"{data.name} has no labels to train on. Set `data` to labelled images.")


def check_training_data(
    data: MultiLabelDataset,
    ground_truth: GroundTruth,
    outputs: Sequence[str],
    distributed: DistributedContext,
) -> None:
    """Raise unless `data` can train `outputs`, the columns of `ground_truth`."""
    require_labels(data)
    for split in ("train", "val"):
        if split not in data.splits:
            raise MlatError(
                f"{data.name} has no images in its {split} split, only in "
                f'{format_list(data.splits)}. Pass `split_by="seed"` to create new splits.'
            )
        if (image_count := len(data.splits[split])) < distributed.world_size:
            raise MlatError(
                f"{image_count} {split} image(s) are too few for "
                f"{distributed.world_size} processes."
            )
        require_images(data, data.splits[split])
    require_images(data, data.splits[choose_split(data, None)])  # It is scored after training.
    has_positive = np.asarray((ground_truth[data.splits["train"]] > 0).any(0))
    if not has_positive.any():
        raise MlatError(f"No training image of {data.name} has a label. Check `mlat data info`.")
    has_positive |= (ground_truth < 0).all(0)  # An output that the caller excludes.
    if not has_positive.all():
        absent_labels = [
            name for name, is_present in zip(outputs, has_positive, strict=True) if not is_present
        ]
        logger.warning(
            f"No training image has {format_list(absent_labels)}, so they cannot be learned."
        )
    val_ground_truth = ground_truth[data.splits["val"]]
    if not ((val_ground_truth > 0).any(0) & (val_ground_truth == 0).any(0)).any():
        logger.warning(
            "No label has both a positive and a negative validation image. Validation mAP is "
            "undefined and shown as 0, so the loss selects the best epoch."
        )


def append_abstract_ground_truth(
    ground_truth: GroundTruth, labels: Sequence[str], graph: Graph | None
) -> GroundTruth:
    """Append a column per abstract node to `ground_truth`, whose columns are `labels`."""
    if graph is None:
        return ground_truth
    indices = match_labels(graph.labels, labels)
    if unknown_labels := [
        name for name, index in zip(graph.labels, indices, strict=True) if index is None
    ]:
        raise MlatError(
            f"The graph has labels that the model would lack: {format_list(unknown_labels)}. "
            "Build one for the same labels with `mlat graph build --data` or `--model`."
        )
    return np.hstack([ground_truth, derive_abstract_ground_truth(graph, labels, ground_truth)])


def shard_splits(
    data: MultiLabelDataset,
    card: ModelCard,
    watch: Watcher,
    distributed: DistributedContext,
    validation_limit: int | None = None,
) -> tuple[StreamingDataset, StreamingDataset]:
    """Return this process's shards of the training split and of a sample of the validation one."""
    val = data.splits["val"]
    val = val[np.sort(np.random.default_rng(0).permutation(len(val))[:validation_limit])]
    train, val = (
        rows[distributed.rank :: distributed.world_size] for rows in (data.splits["train"], val)
    )
    return StreamingDataset(train, data, card, watch), StreamingDataset(val, data, card, watch)
