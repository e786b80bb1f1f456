"""Score an import's candidate models, select one, and check it against the dataset."""

import logging
import math
from dataclasses import dataclass, replace

import numpy as np

from mlat.data.dataset import MultiLabelDataset
from mlat.data.label_matrix import ABSENT, PRESENT
from mlat.data.loading import align_ground_truth, choose_split
from mlat.data.preprocessing import describe_preprocessing
from mlat.errors import MlatError, format_list
from mlat.models.loaders.importers import ImportedNetwork
from mlat.models.torch_model import TorchModel
from mlat.pipeline.evaluate import predict_split, score_logits
from mlat.progress import Watcher
from mlat.typing import FloatArray, GroundTruth

logger = logging.getLogger(__name__)

# The minimum score margin over all other candidates that selects an activation or a pooling.
MIN_MAP_LEAD = 0.01
# Another output replaces a label's own if it has this AUROC, and leads by this much.
MIN_AUROC = 0.85
MIN_AUROC_LEAD = 0.2
# The order check takes time proportional to images times labels squared.
MAX_ORDER_IMAGES = 5000
MAX_ORDER_LABELS = 1000


@dataclass(frozen=True)
class ScoredModel:
    """A candidate whose card has its metrics. `logits` and `ground_truth` are a sample."""

    note: str
    model: TorchModel
    chance_map: float
    logits: FloatArray
    ground_truth: GroundTruth

    @property
    def map(self) -> float:
        return float(self.model.card.metrics["map"] or 0)

    @property
    def is_near_chance(self) -> bool:
        limit = self.chance_map + (1 - self.chance_map) / 3
        return self.model.card.metrics["map"] is not None and self.map < limit


def _score_candidate(
    note: str, model: TorchModel, dataset: MultiLabelDataset, watch: Watcher
) -> ScoredModel:
    split = choose_split(dataset, None if {"test", "val"} & set(dataset.splits) else "train")
    matrix, _ = align_ground_truth(dataset, model.card.labels)
    rows, logits = predict_split(model, dataset, split, watch)
    metrics = score_logits(model, dataset, split, rows, logits)
    matrix = matrix.select_rows(rows)
    positive_counts, negative_counts = map(matrix.count_by_label, (PRESENT, ABSENT))
    is_scored = (positive_counts > 0) & (negative_counts > 0)
    prevalences = positive_counts[is_scored] / (positive_counts + negative_counts)[is_scored]
    sample = np.arange(0, len(rows), math.ceil(len(rows) / MAX_ORDER_IMAGES))
    return ScoredModel(
        note,
        replace(model, card=replace(model.card, metrics=metrics)),
        float(prevalences.mean()) if is_scored.any() else 1.0,
        logits[sample],
        matrix[sample],
    )


def find_misplaced_labels(logits: FloatArray, ground_truth: GroundTruth) -> dict[int, int]:
    """Map each label that another output predicts clearly better than its own to that output.

    Both arrays are (images, labels). Outputs are assigned to labels one to one, by the z score of
    their AUROC, so that a frequent label takes precedence.
    """
    from scipy.optimize import linear_sum_assignment
    from scipy.stats import rankdata

    image_count, label_count = logits.shape
    is_positive = ground_truth == PRESENT
    positive_counts = is_positive.sum(0)[:, None]
    pair_counts = np.maximum(positive_counts * (image_count - positive_counts), 1)
    centered_ranks = rankdata(logits, axis=0) - (image_count + 1) / 2
    aurocs = 0.5 + is_positive.T @ centered_ranks / pair_counts  # (labels, outputs)
    # Mann-Whitney's z score, against the largest that chance gives among all the pairs.
    z_scores = (aurocs - 0.5) * np.sqrt(12 * pair_counts / (image_count + 1))
    is_significant = z_scores > 2 + math.sqrt(4 * math.log(label_count))
    leads = aurocs - aurocs.diagonal()[:, None]
    is_better = is_significant & (aurocs >= MIN_AUROC) & (leads >= MIN_AUROC_LEAD)
    # A weak label is often predicted best by the output of one that it occurs with, which needs it.
    is_forbidden = is_significant.diagonal()[:, None] & (leads < 0)
    labels, outputs = linear_sum_assignment(np.where(is_forbidden, np.inf, -z_scores))
    return {
        label: output
        for label, output in zip(labels.tolist(), outputs.tolist(), strict=True)
        if is_better[label, output]
    }


def _check_label_order(scored: ScoredModel) -> None:
    labels = scored.model.card.labels
    outputs_by_label = find_misplaced_labels(scored.logits, scored.ground_truth)
    if len(outputs_by_label) < 2:  # Any other order moves two labels or more.
        return
    names = ["?" if index in outputs_by_label else name for index, name in enumerate(labels)]
    for label, output in outputs_by_label.items():
        names[output] = labels[label]
    label, output = next(iter(outputs_by_label.items()))
    order = ",".join(names[:20]) + ("..." if len(names) > 20 else "")
    raise MlatError(
        f"The outputs are not in the order of the data's labels: output {output} predicts "
        f"{labels[label]!r}, not {labels[output]!r}. Give their order with `labels`, which "
        f"seems to be {order}"
    )


def _select_scored_model(scored: list[ScoredModel], imported: ImportedNetwork) -> ScoredModel:
    best, *others = sorted(
        scored, key=lambda item: (-item.map, -(item.model.card.metrics["exact_match"] or 0))
    )
    if imported.ambiguity_message:
        scores = " ".join(f"{item.note}mAP {item.map:.3f}." for item in (best, others[0]))
        if best.map - others[0].map < MIN_MAP_LEAD or best.is_near_chance:
            raise MlatError(
                f"{imported.ambiguity_message} The scores on `data` don't decide it. {scores}"
            )
        logger.warning(f"The head was selected by its score on `data`. {scores}")
    if imported.min_map_gain and (
        best.map - scored[0].map < imported.min_map_gain or best.is_near_chance
    ):
        return scored[0]
    return best


def _log_settings(note: str, model: TorchModel) -> None:
    card = model.card
    logger.info(
        f"{note}Input: {describe_preprocessing(card.size, card.preprocessing)}, "
        f"mean {format_list(card.mean)}, deviation {format_list(card.std)}. "
        f"Outputs in order: {format_list(card.labels, 5)}."
    )


def select_model(
    candidates: dict[str, TorchModel],
    imported: ImportedNetwork,
    dataset: MultiLabelDataset | None,
    watch: Watcher,
    *,
    is_order_known: bool,
) -> TorchModel:
    """Return the candidate that scores best on `dataset`, or the first if it has no labels.

    Args:
        candidates: A model for each of `imported.cards`, by the same keys.
        imported: The importer's result, which has the rules of the selection.
        dataset: The images to score on.
        watch: Receives progress.
        is_order_known: If False, outputs that have the labels of `dataset` are checked for
            another order.
    """
    if dataset is None or not dataset.labels:
        if imported.ambiguity_message:
            raise MlatError(imported.ambiguity_message)
        note, model = next(iter(candidates.items()))
        _log_settings(note, model)
        logger.warning(
            "Without labelled `data` the model isn't scored, so wrong preprocessing is undetected."
        )
        return model
    scored = [_score_candidate(note, model, dataset, watch) for note, model in candidates.items()]
    best = _select_scored_model(scored, imported)
    labels = best.model.card.labels
    if not is_order_known and labels == dataset.labels and len(labels) <= MAX_ORDER_LABELS:
        _check_label_order(best)
    _log_settings(best.note, best.model)
    if best.is_near_chance:
        logger.warning(
            f"The mAP is near the chance level of {best.chance_map:.2f}. Check the order of "
            "`labels`, and `size`, `resize`, `channels`, `mean` and `std`."
        )
    return best.model
