"""Success as a function of the budget, from a minimum-norm run or from a sweep of runs."""

from collections.abc import Iterator, Sequence
from typing import cast

import numpy as np

from mlat.report.analysis.grouping import TASK_FIELDS, get_field_values, group_by
from mlat.report.analysis.metadata import extract_curve_metadata
from mlat.report.analysis.rates import compute_rate, create_rate, get_fraction
from mlat.report.analysis.runs import Run
from mlat.report.analysis.variants import rename_runs_without_budget
from mlat.report.schema import (
    SWEEP_PARAMETERS,
    Curve,
    LabelRate,
    Rate,
    RunSummary,
    Sweep,
    SweepKind,
    Verification,
)
from mlat.typing import Array

MIN_LABEL_IMAGE_COUNT = 3  # A label with fewer attacked images is never reported as weak.
SWEEP_FIELDS = (*TASK_FIELDS, "method", "name", "norm", "eps")

_SweepInput = tuple[RunSummary | Verification, dict[str, Rate]]


def compute_lower_median(costs: Array) -> float | None:
    """Return the lower median of `costs`, of shape (N,), or None if under half are finite."""
    median = float(np.sort(costs)[(len(costs) - 1) // 2])
    return median if np.isfinite(median) else None


def get_robustness_key(label: LabelRate) -> tuple[float, float]:
    """Return a sort key that puts the weakest label first."""
    return np.inf if label["median"] is None else label["median"], -get_fraction(label)


def compute_label_rates(
    labels: Sequence[str], attacked: Array, target: Array, norms: Array, *, with_medians: bool
) -> list[LabelRate]:
    """Return the success rate of each label and direction of change, weakest first.

    Args:
        labels: The L label names.
        attacked: Shape (N, L). Whether an image's goal changes a label.
        target: Shape (N, L). The required predictions.
        norms: Shape (N,). The norm of each success, and infinity for a failure.
        with_medians: Whether `norms` are minimal, so that their median is meaningful.
    """
    rates: list[LabelRate] = []
    for change, mask in (("hide", attacked & ~target), ("forge", attacked & target)):
        success_counts = mask[np.isfinite(norms)].sum(0).tolist()
        rates += [
            {
                "label": labels[index],
                "change": change,
                **create_rate(success_counts[index], image_count),
                "median": compute_lower_median(norms[mask[:, index]]) if with_medians else None,
            }
            for index, image_count in enumerate(mask.sum(0).tolist())
            if image_count
        ]
    return sorted(
        rates,
        key=lambda rate: (
            rate["images"] < MIN_LABEL_IMAGE_COUNT,
            get_robustness_key(rate),
            -rate["images"],
        ),
    )


def compute_budget_curve(run: Run) -> Curve:
    """Return the empirical distribution function of the norms of a minimum-norm `run`."""
    norms = run.success_norms
    budgets, counts = np.unique(norms[np.isfinite(norms)], return_counts=True)
    return {
        **extract_curve_metadata(run.metadata),
        **compute_rate(run.columns["success"]),
        "unreachable": run.metrics["unreachable"],
        "median": compute_lower_median(norms),
        "budgets": budgets.tolist(),
        "within": counts.cumsum().tolist(),
        "labels": compute_label_rates(
            run.labels, run.columns["attacked"], run.columns["target"], norms, with_medians=True
        ),
    }


def evaluate_curve(curve: Curve, budget: float) -> Rate:
    """Return the success rate of `curve` within `budget`."""
    step_count = int(np.searchsorted(curve["budgets"], budget, "right"))
    return create_rate(curve["within"][step_count - 1] if step_count else 0, curve["images"])


def _create_sweeps(results: Sequence[_SweepInput], kind: SweepKind) -> Iterator[Sweep]:
    for parameter in SWEEP_PARAMETERS:
        fields = [field for field in SWEEP_FIELDS if field != parameter]
        rows = [
            (get_field_values(record, fields), value, record, rates)
            for record, rates in results
            if (value := record[parameter]) is not None
        ]
        for group in group_by(rows, lambda row: row[0]):
            # Of several results at one value, the one with the most images is kept.
            ordered = sorted(group, key=lambda row: (row[1], row[2]["images"]))
            points = {
                value: {parameter: value, "file": record["file"], "rates": rates}
                for _, value, record, rates in ordered
            }
            # For top-k, `nodes` stores k, which is not a number of attacked outputs.
            if len(points) > 1 and (parameter, ordered[0][2]["type"]) != ("nodes", "top-k"):
                sweep = dict(zip(fields, group[0][0], strict=True))
                sweep |= {parameter: None, "kind": kind, "against": parameter}
                yield cast(Sweep, sweep | {"points": list(points.values())})


def find_sweeps(runs: Sequence[RunSummary], verifications: Sequence[Verification]) -> list[Sweep]:
    """Return the series of results that differ only in `eps`, or only in `nodes`."""
    run_rates = [
        (run, {"success": create_rate(run["successes"], run["images"])})
        for run in rename_runs_without_budget(runs)
    ]
    verification_rates = [
        (record, record["counts"]) for record in rename_runs_without_budget(verifications, "graph")
    ]
    return [*_create_sweeps(run_rates, "run"), *_create_sweeps(verification_rates, "verify")]
