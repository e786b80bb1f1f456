"""The text that the training log and `mlat model info` share."""

from collections.abc import Mapping


def format_validation_scores(scores: Mapping[str, float]) -> str:
    """Return the text of one epoch's `map` and estimated `robust_map`."""
    return f"validation mAP {scores['map']:.3f} clean, about {scores['robust_map']:.3f} robust"
