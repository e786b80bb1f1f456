"""The CI gate on runs. It passes only on evidence that the success rate is within a limit."""

import logging
import math
from collections.abc import Iterator, Sequence

from mlat.errors import MlatError, format_list
from mlat.report.analysis.grouping import group_by_fields
from mlat.report.analysis.rates import Z_95, compute_wilson_interval, get_fraction
from mlat.report.analysis.staleness import StaleResult, find_stale_results
from mlat.report.gates.common import (
    GateViolationError,
    check_unreadable_images,
    check_unreadable_inputs,
    format_removal_command,
    parse_rate_limit,
)
from mlat.report.schema import RunSummary, Summary, WorstCase, list_results
from mlat.report.views.formatting import RateCell, format_budget, format_subject

logger = logging.getLogger(__name__)


class RateExceededError(GateViolationError):
    """The success rate of a worst case or a run is above `limit`, the value of `fail_above`."""

    def __init__(self, limit: float, violations: list[str]) -> None:
        super().__init__(f"Attacks succeed more often than {100 * limit:g}%:", violations)
        self.args = (limit, violations)  # Unpickling passes these to `__init__`.
        self.limit = limit


def count_required_images(rate: float, limit: float) -> int:
    """Return the minimum sample size at which the 95% upper bound of `rate` is within `limit`."""
    return math.ceil(Z_95**2 * limit * (1 - limit) / (limit - rate) ** 2)


def _describe_case(case: WorstCase | RunSummary) -> str:
    return f"{case['title']}, {format_budget(case)}, {format_subject(case)}"


def _compute_upper_bound(success_count: int, image_count: int) -> float:
    interval = compute_wilson_interval(success_count, image_count)
    return interval[1] if interval else 1.0


def _is_within_limit(success_count: int, image_count: int, limit: float) -> bool:
    """The upper bound is never 0, so a limit of 0 requires only that there is no success."""
    if limit == 0:
        return success_count == 0
    return _compute_upper_bound(success_count, image_count) <= limit


def _check_stale_runs(
    summary: Summary, stale_runs: Sequence[StaleResult[RunSummary]]
) -> Iterator[str]:
    if not stale_runs:
        return
    identities = {stale.record["run"] for stale in stale_runs}
    records = [record for record in list_results(summary) if record["run"] in identities]
    action = (
        "The other runs are current. To check only those, delete the stale files"
        if len(stale_runs) < len(summary["runs"])
        else "Run `mlat attack` on the current model, after deleting the stale files"
    )
    yield (
        f"{stale_runs[0].record['file']} is stale: {stale_runs[0].reason}.\n"
        f"{action}: {format_removal_command(records)}"
    )


def _check_completeness(summary: Summary) -> Iterator[str]:
    yield from check_unreadable_inputs(summary)
    identities = {run["run"] for run in summary["runs"]}
    orphans = [item["file"] for item in list_results(summary) if item["run"] not in identities]
    if orphans:
        yield f"the source run of {format_list(orphans, 3)} is missing. Name that run too."
    for runs in group_by_fields(summary["runs"], "model", "data", "split"):
        requested = {title for run in runs for title in run["requested"]}
        if missing := sorted(requested - {run["title"] for run in runs}):
            yield (
                f"{'; '.join(missing)} was requested for {format_subject(runs[0])}, but has no "
                "run.\nName its run too. If no image was eligible, attack other data, or run "
                "`mlat attack` again without it."
            )
    if not summary["runs"]:
        yield "it checks runs, and none was given. For an audit, use `min_map` or `min_recall`."
    yield from check_unreadable_images(summary["runs"])


def _check_gradients(summary: Summary, limit: float) -> Iterator[str]:
    """Count failures on unusable gradients as successes, so that a pass can't depend on them."""
    affected: list[WorstCase | RunSummary] = [
        case
        for case in summary["worst_case"]
        if case["doubtful"]
        and not _is_within_limit(case["successes"] + case["doubtful"], case["images"], limit)
    ]
    affected += [
        run
        for run in summary["runs"]
        if (run["successes"] + run["doubtful"]) / run["images"] > limit
    ]
    for case in affected:
        yield (
            f"{case['doubtful']:,} of {case['images']:,} images ({_describe_case(case)}) failed "
            "on masked, zero or non-finite gradients. Attack a differentiable model."
        )


def _check_sample_sizes(summary: Summary, limit: float) -> Iterator[str]:
    for case in sorted(summary["worst_case"], key=get_fraction, reverse=True):
        if _is_within_limit(case["successes"], case["images"], limit):
            continue
        advice = "The rate equals the limit, so no number of images would pass at this rate."
        if get_fraction(case) < limit:
            image_count = count_required_images(get_fraction(case), limit)
            advice = f"At this rate, {image_count:,} eligible images would pass; see `limit`."
        upper_bound = _compute_upper_bound(case["successes"], case["images"])
        yield (
            f"{RateCell(case)} ({_describe_case(case)}) has a 95% upper bound of "
            f"{upper_bound:.2%}, above {100 * limit:g}%.\n{advice}"
        )


def _find_violations(
    summary: Summary, stale_runs: Sequence[StaleResult[RunSummary]], limit: float
) -> list[str]:
    # A rate that was measured on an earlier model does not apply to the current one.
    outdated = {stale.record["run"] for stale in stale_runs if stale.has_changed}
    runs = [run for run in summary["runs"] if run["run"] not in outdated]
    models = {run["model"] for run in runs}
    violations = [
        f"Worst case: {RateCell(case)} ({_describe_case(case)})"
        for case in summary["worst_case"]
        if case["model"] in models and get_fraction(case) > limit
    ]
    # Runs are checked too: a weak run on many images lowers the rate of the worst case.
    return violations + [
        f"{run['file']}: {RateCell(run)} ({run['title']}, {run['method']}, {format_budget(run)})"
        for run in runs
        if get_fraction(run) > limit
    ]


def check_gate(summary: Summary, fail_above: float | str) -> None:
    """Return only if the 95% upper bound of every worst case is within `fail_above`.

    Args:
        summary: The return value of `summarise`, or `Report.summary`.
        fail_above: A rate such as 0.1 or "10%".

    Raises:
        RateExceededError: The success rate of a worst case or a run is above the limit.
        MlatError: The results are stale, incomplete or too few to support a pass.
    """
    limit = parse_rate_limit(fail_above)
    stale_runs = find_stale_results(summary["runs"])
    if violations := _find_violations(summary, stale_runs, limit):
        raise RateExceededError(limit, violations)
    for reasons in (
        _check_stale_runs(summary, stale_runs),
        _check_completeness(summary),
        _check_gradients(summary, limit),
        _check_sample_sizes(summary, limit),
    ):
        if reason := next(reasons, None):
            raise MlatError(f"`fail_above` can't pass: {reason}")
    logger.info(
        f"Passed: the worst case over {len(summary['runs'])} run(s) is within {100 * limit:g}%."
    )
