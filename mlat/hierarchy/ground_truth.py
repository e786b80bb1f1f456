"""Derive the ground truth of a graph's abstract nodes."""

from collections.abc import Sequence

import numpy as np

from mlat.hierarchy.graph import Graph
from mlat.labels import match_labels
from mlat.typing import GroundTruth


def derive_abstract_ground_truth(
    graph: Graph, labels: Sequence[str], ground_truth: GroundTruth
) -> GroundTruth:
    """Return the ground truth of `graph.abstract`, from that of `labels`.

    Values are 1 for present, 0 for absent and -1 for ignored. A node is present if a label below it
    is, else ignored if one is, else absent.
    """
    rows = {node.name: row for row, node in enumerate(graph.nodes)}
    # Here absent (0) < ignored (1) < present (2), so a node is the maximum of its children.
    ranks = np.zeros((len(rows), len(ground_truth)), dtype=np.uint8)
    for name, column in zip(graph.labels, match_labels(graph.labels, labels), strict=True):
        if column is not None:
            ranks[rows[name]] = 2 * (ground_truth[:, column] > 0) + (ground_truth[:, column] < 0)
    for node in reversed(graph.top_down):
        for parent in node.parents:
            ranks[rows[parent]] = np.maximum(ranks[rows[parent]], ranks[rows[node.name]])
    values = np.array([0, -1, 1], dtype=np.int8)
    return np.ascontiguousarray(values[ranks[[rows[name] for name in graph.abstract]]].T)
