"""Graph-aware goals, on a model's card and logits alone."""

from types import SimpleNamespace

import numpy as np
import pytest

from mlat.goals.selection import GoalSelector
from mlat.hierarchy.graph import Graph, Node

GRAPH = Graph(
    [Node("cat", parents=("pet",)), Node("dog", parents=("pet",)), Node("pet", abstract=True)]
)


def create_selector(type_name, constant_outputs=(), label=None):
    card = SimpleNamespace(
        labels=GRAPH.labels,
        outputs=GRAPH.labels + GRAPH.abstract,
        thresholds=(0.5,) * 3,
        graph=GRAPH.to_json(),
    )
    model = SimpleNamespace(card=card, constant_outputs=constant_outputs)
    return GoalSelector(model, type_name, "gmla-beta", "all", label, None)


@pytest.mark.parametrize(
    ("constant_outputs", "expected"),
    [((), [False, False, False]), ((2,), [True, False, True]), ((0, 2), None)],
)
def test_select_goal_expands_without_flipping_constant_outputs(constant_outputs, expected):
    selector = create_selector("reduction", constant_outputs, label="dog")
    masks = selector.select_goal(np.array([-1.0, 1.0, 1.0]), seed=0)
    assert (masks and masks["target"].tolist()) == expected


def test_describe_requirements_names_graph_rules():
    assert "It needs a target that satisfies" in create_selector("extreme").describe_requirements()
