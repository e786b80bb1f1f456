"""The success rate within each budget, using the best result of all attacks on each image."""

from collections.abc import Iterator, Sequence

import numpy as np

from mlat.report.analysis.curves import compute_label_rates, compute_lower_median
from mlat.report.analysis.grouping import TASK_FIELDS, get_field_values, group_by
from mlat.report.analysis.metadata import extract_task
from mlat.report.analysis.rates import compute_rate
from mlat.report.analysis.runs import Run
from mlat.report.ordering import NORM_ORDER
from mlat.report.schema import WorstCase
from mlat.typing import Array


def _covers_budget(run: Run, eps: float | None) -> bool:
    """Return whether `run` searched the budget `eps`, so that its failures count at `eps`."""
    run_eps = run.metadata["eps"]
    if run_eps is None or run_eps == eps:
        return True
    return run.metadata["minimises"] and eps is not None and eps < run_eps


def _is_within_budget(norms: Array, eps: float | None) -> Array:
    return np.asarray(np.isfinite(norms) if eps is None else norms <= eps)


def _combine_runs(runs: Sequence[Run]) -> Iterator[WorstCase]:
    """Yield a worst case for each budget of `runs`, which have the same task and norm."""
    digests = np.concatenate([run.columns["digest"] for run in runs])
    _, first_rows, image_indices = np.unique(digests, return_index=True, return_inverse=True)
    image_count = len(first_rows)
    boundaries = np.cumsum([len(run.success_norms) for run in runs])[:-1]
    indexed_runs = list(zip(runs, np.split(image_indices, boundaries), strict=True))
    attacked, target = (
        np.concatenate([run.columns[name] for run in runs])[first_rows]
        for name in ("attacked", "target")
    )
    min_norms = np.full(image_count, np.inf)
    is_unreachable = np.zeros(image_count, bool)
    for run, indices in indexed_runs:
        min_norms[indices] = np.minimum(min_norms[indices], run.success_norms)
        is_unreachable[indices] |= run.columns["unreachable"]

    budgets = {run.metadata["eps"] for run in runs}
    for eps in sorted(budgets, key=lambda eps: np.inf if eps is None else eps):
        is_tested, is_masked, is_doubtful, is_minimized = np.zeros((4, image_count), bool)
        for run, indices in indexed_runs:
            if _covers_budget(run, eps):
                is_tested[indices] = True
                is_masked[indices] |= run.columns["masked"]
                is_doubtful[indices] |= run.columns["doubtful"]
                is_minimized[indices] |= run.metadata["minimises"]
        success = _is_within_budget(min_norms[is_tested], eps)
        norms = np.where(success, min_norms[is_tested], np.inf)
        # A fixed-budget attack gives no estimate of the minimum norm.
        with_medians = eps is None or bool(is_minimized[is_tested].all())
        methods = [
            run.metadata["method"]
            for run, indices in indexed_runs
            if _covers_budget(run, eps)
            or _is_within_budget(run.success_norms[is_tested[indices]], eps).any()
        ]
        yield {
            **extract_task(runs[0].metadata),
            "title": runs[0].metadata["title"],
            "norm": runs[0].metadata["norm"],
            "eps": eps,
            **compute_rate(success),
            "unreachable": int(is_unreachable[is_tested].sum()),
            "masked": int((is_masked[is_tested] & ~success).sum()),
            "doubtful": int((is_doubtful[is_tested] & ~success).sum()),
            "median": compute_lower_median(norms) if with_medians else None,
            "methods": list(dict.fromkeys(methods)),
            "labels": compute_label_rates(
                runs[0].labels,
                attacked[is_tested],
                target[is_tested],
                norms,
                with_medians=with_medians,
            ),
        }


def compute_worst_cases(runs: Sequence[Run]) -> list[WorstCase]:
    """Return one worst case for each task, norm and budget of `runs`."""
    return [
        case
        for same_task in group_by(runs, lambda run: get_field_values(run.metadata, TASK_FIELDS))
        for norm in NORM_ORDER
        if (same_norm := [run for run in same_task if run.metadata["norm"] == norm])
        for case in _combine_runs(same_norm)
    ]
