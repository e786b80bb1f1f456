"""Exact search for the consistent output state of minimum cost."""

from collections.abc import Sequence

import numpy as np

from mlat.hierarchy.rules import ParentChildRule
from mlat.typing import BoolArray, FloatArray


def find_min_cost_state(rules: Sequence[ParentChildRule], positive_cost: FloatArray) -> BoolArray:
    """Return the boolean state (K,) that satisfies `rules` at minimum cost.

    `positive_cost[i]` is the cost of output i being positive minus that of it being negative.
    """
    children = [child for rule in rules for child in rule.children]
    solve = _solve_forest if len(set(children)) == len(children) else _solve_integer_program
    return solve(rules, positive_cost)


def _solve_forest(rules: Sequence[ParentChildRule], positive_cost: FloatArray) -> BoolArray:
    """Dynamic programming, in linear time. Descendants of a negative node are negative."""
    subtree_cost: list[float] = positive_cost.tolist()
    positive_children: dict[int, list[int]] = {}
    for parent, children, needs_child in reversed(rules):
        positive_children[parent] = [child for child in children if subtree_cost[child] < 0]
        if needs_child and not positive_children[parent]:
            positive_children[parent] = [min(children, key=subtree_cost.__getitem__)]
        subtree_cost[parent] += sum(subtree_cost[child] for child in positive_children[parent])

    state = np.array(subtree_cost) < 0
    for parent, children, _ in rules:
        state[children] = False
        state[positive_children[parent]] = state[parent]
    return state


def _solve_integer_program(
    rules: Sequence[ParentChildRule], positive_cost: FloatArray
) -> BoolArray:
    """Solve an integer program, since with several parents the problem contains set cover."""
    from scipy.optimize import Bounds, LinearConstraint, milp
    from scipy.sparse import coo_array

    # One row per implication: sum(conclusions) - premise >= 0.
    implications = [(child, [parent]) for parent, children, _ in rules for child in children]
    implications += [(parent, children) for parent, children, needs_child in rules if needs_child]
    entries = [(row, premise, -1) for row, (premise, _) in enumerate(implications)]
    entries += [
        (row, conclusion, 1)
        for row, (_, conclusions) in enumerate(implications)
        for conclusion in conclusions
    ]
    rows, columns, signs = np.array(entries, dtype=np.int32).T
    matrix = coo_array((signs, (rows, columns)), shape=(len(implications), len(positive_cost)))
    result = milp(
        positive_cost,
        integrality=1,
        bounds=Bounds(0, 1),
        constraints=LinearConstraint(matrix, lb=0),
        options={"mip_rel_gap": 0},
    )
    return np.asarray(result.x) > 0.5
