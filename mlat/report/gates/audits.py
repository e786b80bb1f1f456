"""The CI gate on audits. It passes only on evidence that the robust scores are within limits."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlat.artifacts.result_reader import read_result
from mlat.errors import MlatError, create_unknown_error, format_list
from mlat.labels import align_labels
from mlat.report.analysis.audit import Audit, read_audit
from mlat.report.analysis.audit_comparison import compare_audits, find_budget_index, find_mismatch
from mlat.report.analysis.audit_scores import MIN_IMAGE_COUNT
from mlat.report.analysis.staleness import StaleResult, find_stale_results
from mlat.report.gates.common import (
    GateViolationError,
    check_unreadable_images,
    check_unreadable_inputs,
    format_removal_command,
    parse_rate_limit,
)
from mlat.report.schema import AuditSummary, Interval, Summary
from mlat.report.views.formatting import (
    ScoreCell,
    format_audit_budget,
    format_count,
    format_subject,
)
from mlat.typing import PathLike

logger = logging.getLogger(__name__)

ROUNDING_TOLERANCE = 1e-9  # A score equal to its limit is no violation.


@dataclass(frozen=True)
class AuditLimits:
    """The validated gate parameters of `write_report`."""

    min_map: float | None
    min_recall: dict[str, float]
    baseline: Audit | None
    max_drop: float
    eps: float | None


@dataclass(frozen=True)
class _Measurement:
    """A score and its limit, which is a maximum if `is_maximum` is set, or else a minimum."""

    description: str
    value: float
    interval: Interval
    limit: float
    is_maximum: bool = False

    def is_within_limit(self, value: float) -> bool:
        return (value - self.limit if self.is_maximum else self.limit - value) <= ROUNDING_TOLERANCE

    def __str__(self) -> str:
        kind = "maximum" if self.is_maximum else "minimum"
        score = ScoreCell(self.value, self.interval, is_signed=self.is_maximum)
        return f"{self.description} is {score}; the {kind} is {self.limit:g}."


def parse_audit_limits(
    *,
    min_map: float | str | None = None,
    min_recall: Mapping[str, float | str] | None = None,
    baseline: PathLike | None = None,
    max_drop: float | str | None = None,
    eps: float | None = None,
) -> AuditLimits | None:
    """Validate the gate parameters of `write_report`. Return None if they set no limit."""
    if (baseline is None) != (max_drop is None):
        raise MlatError("`baseline` and `max_drop` need each other. Give both, or neither.")
    if min_map is None and not min_recall and baseline is None:
        if eps is not None:
            raise MlatError(
                "`eps` selects the budget of a gate. Add `min_map`, `min_recall` or `baseline`."
            )
        return None
    return AuditLimits(
        None if min_map is None else parse_rate_limit(min_map, "min_map"),
        {name: parse_rate_limit(rate, "min_recall") for name, rate in (min_recall or {}).items()},
        None if baseline is None else _read_audit_file(Path(baseline)),
        parse_rate_limit(0 if max_drop is None else max_drop, "max_drop"),
        eps,
    )


def _read_audit_file(path: Path) -> Audit:
    with read_result(path, "audit") as file:
        return read_audit(file)


def _select_budgets(audit: AuditSummary, eps: float | None) -> dict[int, float]:
    """Return the budgets to check, keyed by their index."""
    budgets = [scores["eps"] for scores in audit["robust"]]
    if eps is None:
        return dict(enumerate(budgets))
    if (index := find_budget_index(budgets, eps)) is None:
        names = format_list(format_audit_budget(audit["norm"], budget) for budget in budgets)
        raise MlatError(
            f"{audit['file']} has no budget `eps` {format_audit_budget(audit['norm'], eps)}. "
            f"Choose from: {names}."
        )
    return {index: budgets[index]}


def _describe_score(name: str, audit: AuditSummary, eps: float) -> str:
    return f"{name} at {format_audit_budget(audit['norm'], eps)} ({format_subject(audit)})"


def _measure_map(audit: AuditSummary, limits: AuditLimits) -> Iterator[_Measurement]:
    if limits.min_map is None:
        return
    for index, eps in _select_budgets(audit, limits.eps).items():
        scores = audit["robust"][index]
        if scores["map"] is None or not (interval := scores["intervals"]["map"]):
            raise MlatError(
                f"{audit['file']} has no mAP, since no label has both a positive and a negative "
                "image. Audit more images; see `limit`."
            )
        description = _describe_score("robust mAP", audit, eps)
        yield _Measurement(description, scores["map"], interval, limits.min_map)


def _measure_recall(audit: AuditSummary, name: str, limits: AuditLimits) -> Iterator[_Measurement]:
    labels = {label["label"]: label for label in audit["labels"]}
    if name not in labels:
        raise create_unknown_error("label", name, sorted(labels))
    for index, eps in _select_budgets(audit, limits.eps).items():
        scores = labels[name]["robust"][index]
        if scores["recall"] is None or not (interval := scores["intervals"]["recall"]):
            raise MlatError(
                f"no image of {audit['file']} has the label {name}. Audit more images; see `limit`."
            )
        description = _describe_score(f"robust recall of {name}", audit, eps)
        yield _Measurement(description, scores["recall"], interval, limits.min_recall[name])


def _measure_drop(audit: AuditSummary, limits: AuditLimits) -> Iterator[_Measurement]:
    if (baseline := limits.baseline) is None:
        return
    pair = [baseline, _read_audit_file(audit["file"].path)]
    subject = f"{audit['file']} and `baseline` {baseline.summary['file']}"
    if mismatch := find_mismatch(pair):
        raise MlatError(
            f"{subject} can't be compared: {mismatch}.\nAudit both models with the same options."
        )
    comparison = compare_audits(pair)
    differences = {
        item["eps"]: item
        for item in comparison["models"][1]["differences"]
        if item["metric"] == "map" and item["eps"] is not None
    }
    budgets = _select_budgets(audit, limits.eps).values()
    indices = {eps: find_budget_index(list(differences), eps) for eps in budgets}
    for eps, index in indices.items():
        if index is not None:
            difference = list(differences.values())[index]
            lower, upper = difference["interval"]
            description = _describe_score("the drop in robust mAP", audit, eps)
            drop = -difference["value"]
            yield _Measurement(description, drop, (-upper, -lower), limits.max_drop, True)
    if missing := [
        format_audit_budget(audit["norm"], eps) for eps in budgets if indices[eps] is None
    ]:
        raise MlatError(
            f"{subject} don't both have an mAP at {format_list(missing)}.\n"
            "Audit both models at the same budgets, or select one with `eps`."
        )
    scored_labels = [
        label["label"] for label in baseline.summary["labels"] if label["clean"]["ap"] is not None
    ]
    if missing := align_labels(scored_labels, pair[1].arrays.labels).missing:
        raise MlatError(
            f"{audit['file']} lacks the baseline's {format_list(missing)}, whose drop is unknown.\n"
            "If the model is meant to lack them, choose a `baseline` without them."
        )
    if not comparison["has_enough_data"]:
        raise MlatError(
            f"{subject} share {format_count(comparison['shared_images'], 'image')}, which is too "
            f"little data. Audit at least {MIN_IMAGE_COUNT}; see `limit`."
        )


def _collect_measurements(
    audits: Sequence[AuditSummary], limits: AuditLimits
) -> tuple[list[_Measurement], list[str]]:
    """Return the measurements, and why the others are unavailable, which hides no violation."""
    measurements = []
    errors = []
    for audit in audits:
        recalls = (_measure_recall(audit, name, limits) for name in limits.min_recall)
        for source in (_measure_map(audit, limits), *recalls, _measure_drop(audit, limits)):
            try:
                for measurement in source:
                    measurements.append(measurement)
            except MlatError as error:
                errors.append(str(error))
    return measurements, errors


def _check_stale_audits(stale: Sequence[StaleResult[AuditSummary]]) -> Iterator[str]:
    if stale:
        command = format_removal_command(item.record for item in stale)
        yield (
            f"{stale[0].record['file']} is stale: {stale[0].reason}.\n"
            f"Run `mlat audit` on the current model, and delete the stale files: {command}"
        )


def _check_doubts(audits: Sequence[AuditSummary]) -> Iterator[str]:
    for audit in audits:
        if audit["doubts"]:
            yield f"{audit['file']} is doubtful. {' '.join(audit['doubts'])}"


def _check_image_counts(audits: Sequence[AuditSummary]) -> Iterator[str]:
    """On few images AP stays high even if every prediction is wrong: at least 0.5 on two."""
    for audit in audits:
        if not audit["has_enough_data"]:
            yield (
                f"{audit['file']} has {format_count(audit['images'], 'image')}, which is too "
                f"little data. Audit at least {MIN_IMAGE_COUNT}; see `limit`."
            )


def _check_intervals(measurements: Sequence[_Measurement]) -> Iterator[str]:
    for measurement in measurements:
        if not all(map(measurement.is_within_limit, measurement.interval)):
            yield (
                f"{measurement}\nThe limit is inside that 95% interval. Audit more images to "
                "narrow it; see `limit`."
            )


def check_audit_gate(summary: Summary, limits: AuditLimits) -> None:
    """Return only if the 95% interval of each robust score of each audit is within `limits`.

    Raises:
        GateViolationError: A measured score violates its limit.
        MlatError: An audit is missing, stale, doubtful or too small to support a pass.
    """
    baselines = [limits.baseline.summary] if limits.baseline else []
    identities = {baseline["identity"] for baseline in baselines}
    audits = [audit for audit in summary["audits"] if audit["identity"] not in identities]
    audits = audits or summary["audits"]  # An unchanged model has the baseline's audit.
    if not audits:
        raise MlatError("The gate can't pass: no audit file was given. `mlat audit` makes one.")
    stale = find_stale_results(audits)
    # A score that was measured on an earlier model does not apply to the current one.
    outdated = {item.record["identity"] for item in stale if item.has_changed}
    current = [audit for audit in audits if audit["identity"] not in outdated]
    measurements, errors = _collect_measurements(current, limits)
    if violations := [str(item) for item in measurements if not item.is_within_limit(item.value)]:
        raise GateViolationError("The audit violates its limits:", violations)
    reasons = [
        *_check_stale_audits(stale),
        *check_unreadable_inputs(summary),
        *_check_doubts([*audits, *baselines]),
        *check_unreadable_images([*audits, *baselines]),
        *errors,
        *_check_intervals(measurements),
        *_check_image_counts(audits),
    ]
    if reasons:
        raise MlatError(f"The gate can't pass: {reasons[0]}")
    logger.info(
        f"Passed: {format_count(len(measurements), 'check')} on "
        f"{format_count(len(audits), 'audit')}."
    )
