"""Success as a function of the number of queries."""

import numpy as np

from mlat.report.analysis.curves import compute_lower_median
from mlat.report.analysis.metadata import extract_curve_metadata
from mlat.report.analysis.rates import compute_rate, create_rate
from mlat.report.analysis.runs import Run
from mlat.report.schema import QueryCurve, Rate


def compute_query_curve(run: Run) -> QueryCurve:
    """Return the empirical distribution function of the queries to success in `run`."""
    metadata, success = run.metadata, run.columns["success"]
    query_counts, image_counts = np.unique(run.columns["queries"][success], return_counts=True)
    return {
        **extract_curve_metadata(metadata),
        **compute_rate(success),
        "limit": metadata["settings"]["queries"],
        "median": compute_lower_median(np.where(success, run.columns["queries"], np.inf)),
        "queries": query_counts.tolist(),
        "within": image_counts.cumsum().tolist(),
    }


def evaluate_query_curve(curve: QueryCurve, query_count: int) -> Rate:
    """Return the success rate of `curve` within `query_count` queries."""
    step_count = int(np.searchsorted(curve["queries"], query_count, "right"))
    return create_rate(curve["within"][step_count - 1] if step_count else 0, curve["images"])
