from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mlat.errors import MlatError
from mlat.hierarchy.consistency import Hierarchy
from mlat.hierarchy.graph import Graph, Node
from mlat.hierarchy.ground_truth import derive_abstract_ground_truth

PETS = Graph(
    [
        Node("cat", parents=("carnivore",)),
        Node("dog", parents=("carnivore",)),
        Node("bird", parents=("vertebrate",)),
        Node("car", parents=("vehicle",)),
        Node("bus", parents=("vehicle",)),
        Node("carnivore", abstract=True, parents=("vertebrate",)),
        Node("vertebrate", abstract=True),
        Node("vehicle", abstract=True),
    ]
)

NAMES = [node.name for node in PETS.nodes]


def create_row(*names, outputs=NAMES):
    return np.isin(outputs, names)


def get_names(mask):
    return {name for name, marked in zip(NAMES, mask, strict=True) if marked}


@st.composite
def generate_graphs(draw):
    """Up to 7 shuffled nodes: forests or several parents, and labels above labels."""
    names = "abcdefg"[: draw(st.integers(2, 7))]
    max_parent_count = draw(st.sampled_from([1, 3]))
    parents = {"a": ()}
    for index, name in enumerate(names[1:], 1):
        choices = st.lists(st.sampled_from(names[:index]), max_size=max_parent_count, unique=True)
        parents[name] = tuple(draw(choices))
    parent_names = {parent for group in parents.values() for parent in group}
    nodes = [
        Node(name, None, name in parent_names and draw(st.integers(0, 3)) < 3, parents[name])
        for name in names
    ]
    return Graph(draw(st.permutations(nodes)))


def enumerate_states(count):
    return np.array(list(product([False, True], repeat=count)))


def satisfies_rules(graph, state, scope=None):
    """Return whether `state` satisfies the rules: a direct reference implementation."""
    predictions = {node.name: value for node, value in zip(graph.nodes, state, strict=True)}
    for node in graph.nodes:
        if scope is not None and node.name not in scope:
            continue
        has_positive_child = any(
            predictions[other.name] for other in graph.nodes if node.name in other.parents
        )
        if node.abstract and predictions[node.name] != has_positive_child:
            return False
        if has_positive_child and not predictions[node.name]:
            return False
        if predictions[node.name] and not all(predictions[parent] for parent in node.parents):
            return False
    return True


def find_ancestors(graph, name):
    (node,) = (node for node in graph.nodes if node.name == name)
    return {name}.union(*(find_ancestors(graph, parent) for parent in node.parents))


def create_hierarchy(graph):
    return Hierarchy(graph, [node.name for node in graph.nodes])


@given(generate_graphs(), st.data())
def test_consistency_checks_match_reference(graph, data):
    hierarchy, states = create_hierarchy(graph), enumerate_states(len(graph.nodes))
    attacked = data.draw(st.sets(st.sampled_from(hierarchy.outputs), max_size=2))
    scope = {name for name in hierarchy.outputs if find_ancestors(graph, name) & attacked}
    scope = scope.union(*(find_ancestors(graph, name) for name in attacked))
    mask = np.tile(create_row(*attacked, outputs=hierarchy.outputs), (len(states), 1))

    expected = [satisfies_rules(graph, state) for state in states]
    assert hierarchy.is_consistent(states).tolist() == expected
    assert [not hierarchy.list_violations(state) for state in states] == expected
    local = [satisfies_rules(graph, state, scope) for state in states]
    assert hierarchy.is_locally_consistent(states, mask).tolist() == local

    margins = np.where(states, 1, -1) * np.random.default_rng(0).uniform(0.1, 9, states.shape)
    assert (hierarchy.compute_scores(margins) < 0).tolist() == expected


@given(generate_graphs(), st.data())
def test_hierarchy_preserves_rules_with_missing_outputs(graph, data):
    names = [node.name for node in graph.nodes]
    outputs = data.draw(st.lists(st.sampled_from(names), min_size=1, unique=True))
    hierarchy = Hierarchy(graph, outputs)
    columns = [names.index(name) for name in outputs]
    possible = {
        tuple(predictions[columns])
        for predictions in enumerate_states(len(names))
        if satisfies_rules(graph, predictions)
    }
    states = enumerate_states(len(outputs))
    passed = set(map(tuple, states[hierarchy.is_consistent(states)]))

    assert set(hierarchy.missing_nodes) == set(names) - set(outputs)
    assert passed >= possible
    missing_labels = set(graph.labels) - set(outputs)
    if not missing_labels or all(len(node.parents) < 2 for node in graph.nodes):
        assert passed == possible
    assert (hierarchy.rule_count == 0) == (len(passed) == len(states))


@settings(max_examples=250)
@given(generate_graphs(), st.integers(0, 2**32 - 1))
def test_expand_flips_matches_brute_force_minimum(graph, seed):
    random = np.random.default_rng(seed)
    hierarchy, count = create_hierarchy(graph), len(graph.nodes)
    states = np.array([state for state in enumerate_states(count) if satisfies_rules(graph, state)])
    predictions = random.choice(states if seed % 2 else enumerate_states(count))
    attacked, margins = random.random(count) < 0.3, random.normal(0, 5, count)
    is_constant = (random.random(count) < 0.1) & ~attacked
    options = [
        flips
        for flips in states != predictions
        if flips[attacked].all() and not flips[is_constant].any()
    ]

    plain, guided = (
        hierarchy.expand_flips(predictions, attacked, constant_row=is_constant),
        hierarchy.expand_flips(predictions, attacked, margins, is_constant),
    )
    if not options:
        assert plain is guided is None
        return
    for flips in plain, guided:
        assert flips[attacked].all() and not flips[is_constant].any()
        assert satisfies_rules(graph, predictions ^ flips)
    # A flip is propagated if it is an ancestor or descendant of an attacked node of equal sign.
    names = [node.name for node in graph.nodes]
    is_ancestor = np.array([[other in node.parents for other in names] for node in graph.nodes])
    is_ancestor = np.linalg.matrix_power(is_ancestor | np.eye(count, dtype=bool), count)
    is_propagated = ((is_ancestor | is_ancestor.T) & (predictions == predictions[:, None]))[
        attacked
    ].any(0)

    def compute_cost(flips):
        return (flips & ~is_propagated).sum(), flips.sum()

    *min_cost, min_distance = min(
        (*compute_cost(flips), abs(margins[flips]).sum()) for flips in options
    )
    assert compute_cost(plain) == compute_cost(guided) == tuple(min_cost)
    assert abs(margins[guided]).sum() == pytest.approx(min_distance, abs=1e-3)


def test_expand_flips_disables_ancestors_of_last_child():
    predictions = create_row("dog", "carnivore", "vertebrate")
    assert get_names(
        create_hierarchy(PETS).expand_flips(
            predictions, create_row("dog"), np.where(predictions, 4, -0.1)
        )
    ) == get_names(predictions)


def test_expand_flips_retains_ancestor_with_positive_child():
    predictions = create_row("dog", "cat", "carnivore", "vertebrate")
    assert get_names(create_hierarchy(PETS).expand_flips(predictions, create_row("dog"))) == {"dog"}


def test_expand_flips_enables_child_and_ancestors():
    flips = create_hierarchy(PETS).expand_flips(
        create_row(), create_row("carnivore"), np.where(create_row("dog"), -1, -5)
    )
    assert get_names(flips) == {"carnivore", "dog", "vertebrate"}


def test_list_violations_uses_label_names():
    assert sorted(
        create_hierarchy(PETS).list_violations(create_row("carnivore", "vertebrate", "bus"))
    ) == [
        "bus is on but vehicle is off",
        "carnivore is on but none of cat, dog is",
    ]


def test_compute_scores_returns_distance_to_rule_boundary():
    hierarchy = Hierarchy(PETS, ["car", "bus", "vehicle"])
    scores = hierarchy.compute_scores([[3, -5, -2], [-1, -5, 4], [3, -5, 6], [-7, -5, -4]])
    assert scores.dtype == np.float32
    assert scores.tolist() == [2, 1, -3, -4]


def test_hierarchy_matches_outputs_by_name():
    hierarchy = Hierarchy(PETS, ["sky", "Vertebrate", "DOG"])
    assert hierarchy.rule_count == 1
    assert hierarchy.is_checked.tolist() == [False, True, True]
    assert hierarchy.is_consistent([[1, 1, 0], [0, 0, 1]]).tolist() == [True, False]
    assert hierarchy.expand_flips([0, 0, 0], [1, 0, 1]).tolist() == [True, True, True]
    assert Hierarchy(PETS, PETS.labels).rule_count == 0


def test_is_consistent_accepts_empty_batch_and_rejects_wrong_shape():
    assert create_hierarchy(PETS).is_consistent(np.zeros((0, len(NAMES)))).shape == (0,)
    with pytest.raises(MlatError, match="columns for the 8 outputs"):
        create_hierarchy(PETS).is_consistent(np.zeros((2, 5)))


def test_abstract_ground_truth_prefers_present_over_ignored():
    ground_truth = np.array(
        [[1, -1, 0, 0], [0, -1, 0, 1], [0, -1, 1, 0], [0, 0, 0, 0]], dtype=np.int8
    )
    result = derive_abstract_ground_truth(PETS, ["Dog", "cat", "bird", "bus"], ground_truth)
    assert result.dtype == np.int8
    assert result.tolist() == [[1, 1, 0], [-1, -1, 1], [-1, 1, 0], [0, 0, 0]]
    assert derive_abstract_ground_truth(
        Graph([Node("cat")]), ["cat"], ground_truth[:, :1]
    ).shape == (4, 0)


def test_hierarchy_supports_depth_beyond_recursion_limit():
    names = [str(depth) for depth in range(3000)]
    nodes = [
        Node(name, parents=tuple(names[index + 1 : index + 2])) for index, name in enumerate(names)
    ]
    graph = Graph(nodes)
    assert create_hierarchy(graph).expand_flips(np.zeros(3000), np.arange(3000) == 0).all()
    assert Hierarchy(graph, ["0", "2999"]).rule_count == 1
