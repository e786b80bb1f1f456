"""Score a model on labelled images."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from mlat.artifacts.default_paths import DEFAULT_MODEL
from mlat.data.dataset import MultiLabelDataset
from mlat.data.images import load_batches
from mlat.data.loading import align_ground_truth, choose_split
from mlat.data.source import DataLike, to_data_sources
from mlat.errors import MlatError
from mlat.metrics import compute_classification_scores
from mlat.models.base import Model, score_pixels
from mlat.models.loaders.arguments import Size
from mlat.models.loaders.registry import ModelLike, to_model_source
from mlat.pipeline.inputs import open_model_and_data
from mlat.progress import SILENT, Watcher, forward_notes
from mlat.runtime.batching import choose_batch_size
from mlat.typing import FloatArray, Rows


def predict_split(
    model: Model, data: MultiLabelDataset, split: str, watch: Watcher
) -> tuple[Rows, FloatArray]:
    """Return the readable rows of `split`, and their logits, (rows, outputs)."""
    rows = data.splits[split]
    size = model.card.size
    batches = load_batches(
        data, rows, size, choose_batch_size(None, size, model.device), model.card.preprocessing
    )
    row_batches = []
    logits = []
    with watch.task(f"Scoring {split}", len(rows)) as advance:
        for batch_rows, pixels in batches:
            row_batches.append(batch_rows)
            logits.append(score_pixels(model, pixels))
            advance(len(pixels))
    return np.concatenate(row_batches), np.concatenate(logits)


def score_logits(
    model: Model, data: MultiLabelDataset, split: str, rows: Rows, logits: FloatArray
) -> dict[str, Any]:
    """Return the scores of `score_model` for the `rows` and `logits` from `predict_split`."""
    labels = model.card.labels
    ground_truth, is_common = align_ground_truth(data, labels, warn=False)
    decisions, _ = align_ground_truth(data, labels, difficult_as_absent=True, warn=False)
    columns = np.flatnonzero(is_common)
    scores = compute_classification_scores(
        logits[:, columns],
        ground_truth[rows][:, columns],
        np.array(model.card.thresholds)[columns],
        [labels[column] for column in columns],
        decisions[rows][:, columns],
    )
    return {"data": data.name, "split": split, **scores}


def score_model(
    model: Model, data: MultiLabelDataset, split: str | None = None, watch: Watcher = SILENT
) -> dict[str, Any]:
    """Return AP, AUROC, F1 and exact match on the labels common to `model` and `data`."""
    if not data.labels:
        raise MlatError(f"{data.name} has no labels to score against. Give `data` labelled images.")
    split = choose_split(data, split)
    align_ground_truth(data, model.card.labels)  # It reports unmatched labels before the long work.
    return score_logits(model, data, split, *predict_split(model, data, split, watch))


def evaluate(
    model: ModelLike = DEFAULT_MODEL,
    data: DataLike | None = None,
    split: str | None = None,
    *,
    labels: Sequence[str] | None = None,
    size: Size | None = None,
    model_output: str | None = None,
    device: str = "auto",
    watch: Watcher | None = None,
) -> dict[str, Any]:
    """Return the scores that `mlat model eval --json` prints. Labels are matched by name.

    Args:
        model: A path, an import string, a module, a `ModelSource`, or a loaded `Model`.
        data: A path or a `DataSource`, or several. By default, the model file's dataset.
        split: The split to score. By default, that of `mlat model eval`.
        labels: The names of a module's outputs.
        size: A module's input size: one side, or (height, width).
        model_output: What a module returns: logits or probabilities. By default, it is detected.
        device: auto, cpu, cuda or cuda:N.
        watch: Receives notes and progress.
    """
    source = to_model_source(model, labels=labels, size=size, model_output=model_output)
    with forward_notes(watch) as watch:
        loaded_model, dataset = open_model_and_data(source, to_data_sources(data), device)
        return score_model(loaded_model, dataset, split, watch)
