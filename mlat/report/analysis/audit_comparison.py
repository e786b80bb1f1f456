"""Compare audits on the images, budgets and labels that they share, with paired intervals."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from mlat.labels import match_labels
from mlat.report.analysis.audit import Audit
from mlat.report.analysis.audit_scores import (
    MIN_IMAGE_COUNT,
    AuditArrays,
    Resampled,
    compute_overall_scores,
    resample_audit,
)
from mlat.report.analysis.bootstrap import compute_intervals
from mlat.report.schema import AuditComparison, Difference
from mlat.typing import Array

COMPARED_METRICS = ("map", "recall")
BUDGET_TOLERANCE = 1e-4  # Relative, so that 0.007843 matches 2/255.


def find_budget_index(budgets: Sequence[float], eps: float) -> int | None:
    """Return the index of `eps` in `budgets`, or None."""
    matches = [math.isclose(budget, eps, rel_tol=BUDGET_TOLERANCE) for budget in budgets]
    return matches.index(True) if any(matches) else None


def _find_shared_digests(audits: Sequence[Audit]) -> Array:
    """Keep the first audit's order, so that equal samples get the resamples of their audits."""
    digests = audits[0].digests
    return digests[np.all([np.isin(digests, audit.digests) for audit in audits], 0)]


def _find_shared_budgets(audits: Sequence[Audit]) -> list[float]:
    return [
        eps
        for eps in audits[0].arrays.eps
        if all(find_budget_index(audit.arrays.eps, eps) is not None for audit in audits)
    ]


def _find_shared_columns(audits: Sequence[Audit]) -> list[list[int]]:
    """Return each audit's columns of the labels that all have, whatever their case or spacing."""
    labels = audits[0].arrays.labels
    columns = np.array([match_labels(labels, audit.arrays.labels) for audit in audits], float)
    shared_columns: list[list[int]] = columns[:, ~np.isnan(columns).any(0)].astype(int).tolist()
    return shared_columns


def find_mismatch(audits: Sequence[Audit]) -> str | None:
    """Return why `audits` can't be compared, or None if they can."""
    data_keys = {
        (audit.data_hash or audit.summary["data"], audit.summary["split"]) for audit in audits
    }
    if len(data_keys) > 1 or len({audit.summary["is_labelled"] for audit in audits}) > 1:
        return "they used different data"
    if len({audit.summary["norm"] for audit in audits}) > 1:
        return "they used different norms"
    if not _find_shared_budgets(audits):
        return "they share no budget"
    if not _find_shared_columns(audits)[0]:
        return "they share no label"
    if 2 * len(_find_shared_digests(audits)) < min(len(audit.digests) for audit in audits):
        return "they share under half of their images"
    return None


def _align_arrays(audits: Sequence[Audit]) -> list[AuditArrays]:
    """Return the shared images, budgets and labels of each of `audits`, in the same order."""
    digests = _find_shared_digests(audits)
    budgets = _find_shared_budgets(audits)
    aligned = []
    for audit, columns in zip(audits, _find_shared_columns(audits), strict=True):
        order = np.argsort(audit.digests)
        rows = order[np.searchsorted(audit.digests, digests, sorter=order)]
        budget_indices = [find_budget_index(audit.arrays.eps, eps) or 0 for eps in budgets]
        aligned.append(audit.arrays.select_subset(rows, budget_indices, columns))
    audited_labels = np.all([arrays.audited_labels for arrays in aligned], 0)
    return [replace(arrays, audited_labels=audited_labels) for arrays in aligned]


def _compute_differences(
    resampled: Resampled, reference: Resampled, budgets: list[float]
) -> list[Difference]:
    differences: list[Difference] = []
    for metric in COMPARED_METRICS:
        samples = resampled.samples[metric] - reference.samples[metric]
        rows = zip(samples[:, 0].tolist(), compute_intervals(samples).tolist(), strict=True)
        differences += [
            {
                "metric": metric,
                "eps": eps,
                "value": value,
                "interval": (max(lower, -1.0), min(upper, 1.0)),
            }
            for eps, (value, (lower, upper)) in zip([None, *budgets], rows, strict=True)
            if not math.isnan(lower)
        ]
    return differences


def compare_audits(audits: Sequence[Audit]) -> AuditComparison:
    """Compare each of `audits` with the first. `find_mismatch(audits)` must be None."""
    aligned = _align_arrays(audits)
    bootstraps = [resample_audit(arrays) for arrays in aligned]
    first = audits[0].summary
    image_count = len(aligned[0].ground_truth)
    return {
        "data": first["data"],
        "split": first["split"],
        "norm": first["norm"],
        "shared_images": image_count,
        "shared_labels": len(aligned[0].labels),
        "has_enough_data": image_count >= MIN_IMAGE_COUNT,
        "models": [
            {
                "model": audit.summary["model"],
                "file": audit.summary["file"],
                "is_doubtful": bool(audit.summary["doubts"]),
                **compute_overall_scores(arrays, resampled),
                "differences": []
                if audit is audits[0]
                else _compute_differences(resampled, bootstraps[0], aligned[0].eps),
            }
            for audit, arrays, resampled in zip(audits, aligned, bootstraps, strict=True)
        ],
    }


def compute_audit_comparisons(audits: Sequence[Audit]) -> list[AuditComparison]:
    """Return a comparison for each group of different models that were audited on the same images.

    A model with several audits is represented by its largest. Groups keep the order of `audits`.
    """
    groups: list[list[int]] = []
    for index in sorted(range(len(audits)), key=lambda index: -len(audits[index].digests)):
        for group in groups:
            members = [audits[member] for member in (*group, index)]
            model_count = len({member.summary["model_hash"] for member in members})
            if model_count == len(members) and not find_mismatch(members):
                group.append(index)
                break
        else:
            groups.append([index])
    return [
        compare_audits([audits[index] for index in sorted(group)])
        for group in groups
        if len(group) > 1
    ]
