"""Read an audit file and summarize it."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from mlat.artifacts.audit_file import AuditInfo
from mlat.artifacts.filesystem import strip_absolute_paths
from mlat.artifacts.result_reader import ResultFile
from mlat.errors import MlatError, format_list
from mlat.metrics import convert_thresholds_to_logits
from mlat.report.analysis.audit_scores import (
    MIN_IMAGE_COUNT,
    AuditArrays,
    compute_label_scores,
    compute_median_budget,
    compute_overall_scores,
    compute_removal_budgets,
    resample_audit,
)
from mlat.report.analysis.hardening import read_hardening_inputs
from mlat.report.paths import create_display_paths
from mlat.report.schema import AuditSummary
from mlat.report.views.formatting import format_audit_budget, format_count
from mlat.typing import Array


@dataclass(frozen=True)
class Audit:
    """An audit's summary, and the inputs of a paired comparison. `digests` is (N,)."""

    summary: AuditSummary
    arrays: AuditArrays
    digests: Array
    data_hash: str | None
    timestamp: float


def _read_arrays(file: ResultFile, eps: list[float]) -> AuditArrays:
    labels = file.read_array("labels").tolist()
    pair_shape = (file.row_count, len(labels))
    budget_shape = (file.row_count, len(eps), len(labels))

    def read_dataset(name: str, shape: tuple[int, ...]) -> Array:
        array = file.read_array(name)
        if array.shape != shape or not array.size:
            raise MlatError(
                f"{file.path} is damaged: its {name} has shape {array.shape}, expected {shape}. "
                "Run `mlat audit` again with `force=True`."
            )
        return array

    return AuditArrays(
        eps,
        labels,
        convert_thresholds_to_logits(read_dataset("thresholds", (len(labels),))),
        read_dataset("audited_labels", (len(labels),)).astype(bool),
        read_dataset("ground_truth", pair_shape),
        read_dataset("clean_logits", pair_shape),
        read_dataset("worst_logits", budget_shape),
        read_dataset("joint_logits", budget_shape),
        read_dataset("min_budgets", pair_shape),
    )


def _describe_doubts(info: AuditInfo, masked: Array) -> Iterator[str]:
    checks = info.checks
    if masked.any():
        yield (
            f"The gradient was zero, non-finite or masked for {format_count(masked.sum(), 'pair')} "
            f"of image and label, in {format_count(masked.any(1).sum(), 'image')}."
        )
    flags = zip(info.eps, checks["unconverged"], strict=False)
    if budgets := [format_audit_budget(info.norm, eps) for eps, is_set in flags if is_set]:
        yield f"The attack had not converged at {format_list(budgets)}."
    if checks["query_stronger_count"]:
        yield (
            f"A gradient-free attack moved {checks['query_stronger_count']:,} of the "
            f"{checks['query_checked_count']:,} logits that it tested farther than the gradient "
            "attack did."
        )


def _describe_omissions(arrays: AuditArrays, unreadable_count: int) -> Iterator[str]:
    is_sampled_out = ~arrays.audited_labels & (arrays.ground_truth == 0).any(0)
    if is_sampled_out.any():
        yield (
            f"Negatives were attacked for a sample of {arrays.audited_labels.sum():,} of the "
            f"{len(arrays.labels):,} labels. mAP, F1 and the false-positive rate cover only "
            "those; recall covers all labels; robust exact match is an upper bound."
        )
    if unreadable_count:
        yield f"The scores exclude {format_count(unreadable_count, 'unreadable image')}."


def read_audit(file: ResultFile) -> Audit:
    """Read and summarize `file`, which has the kind "audit"."""
    info = file.read_record("audit", AuditInfo)
    arrays = _read_arrays(file, list(info.eps))
    resampled = resample_audit(arrays)
    scores = compute_overall_scores(arrays, resampled)
    removal_budgets = compute_removal_budgets(arrays, resampled.predictions)
    thresholds = file.read_array("thresholds")
    sample = file.sample
    doubts = list(_describe_doubts(info, file.read_column("masked")))
    summary: AuditSummary = {
        "file": create_display_paths([file.path])[file.path],
        "identity": file.identity,
        "command": strip_absolute_paths(file.read_text("command")),
        "model": info.model,
        "model_hash": info.model_hash,
        "preprocessing": info.preprocessing,
        "threshold_range": (float(thresholds.min()), float(thresholds.max())),
        "data": info.data,
        "split": info.split,
        "seed": file.seed,
        "is_labelled": info.is_labelled,
        "sample": {
            "examined": sample.examined if sample else file.row_count,
            "eligible": file.row_count,
            "unreadable": sample.unreadable if sample else None,
        },
        "images": file.row_count,
        "has_enough_data": file.row_count >= MIN_IMAGE_COUNT,
        "norm": info.norm,
        "clean": scores["clean"],
        "robust": scores["robust"],
        **compute_median_budget(removal_budgets[~np.isnan(removal_budgets)]),
        "gradients": float(file.read_column("gradients").mean()),
        "doubts": doubts,
        "warnings": [*doubts, *_describe_omissions(arrays, sample.unreadable if sample else 0)],
        "notes": list(info.notes),
        "labels": compute_label_scores(arrays, resampled),
        "hardening": read_hardening_inputs(file, info.data),
    }
    timestamp = file.created.timestamp() if file.created else 0
    data_hash = sample.data_hash if sample else None
    return Audit(summary, arrays, file.read_column("digest"), data_hash, timestamp)


def summarize_audit(file: ResultFile) -> AuditSummary:
    """Return the scores of an open audit `file`, as `mlat audit --json` prints them."""
    return read_audit(file).summary
