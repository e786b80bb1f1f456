"""Build a label graph from WordNet, as in section 2.3 of the graph-consistency paper."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise

from mlat.errors import MlatError, format_list
from mlat.hierarchy.graph import Graph, Node
from mlat.hierarchy.wordnet.corpus import Synset, find_hypernym_path
from mlat.hierarchy.wordnet.disambiguation import ALL_UNKNOWN, NO_SENSE, Sense
from mlat.labels import normalize_label


def check_senses_found(senses: Sequence[Sense]) -> None:
    if unknown_labels := [sense.label for sense in senses if sense.is_unknown]:
        raise MlatError(
            f"WordNet has no noun for {format_list(map(repr, unknown_labels), 30)}.\n"
            "Set a synset or another word, as in "
            f"`senses` '{unknown_labels[0]}=dog.n.01', or leave "
            f"it unconnected with `senses` '{unknown_labels[0]}={NO_SENSE}' "
            f"(all of them: `senses` '{ALL_UNKNOWN}={NO_SENSE}')."
        )


def build_graph_from_senses(senses: Sequence[Sense]) -> Graph:
    """Build a forest of the labels and their branching hypernyms, except those common to all.

    A label replaces the node of its synset, so it can have children. Labels with the same synset,
    and partial matches, become children of that synset's node.
    """
    exact_match_counts = Counter(sense.synset for sense in senses if not sense.partial)
    label_by_synset = {
        sense.synset: sense.label
        for sense in senses
        if sense.synset and not sense.partial and exact_match_counts[sense.synset] == 1
    }
    paths = {sense.label: _list_hypernyms(sense, label_by_synset) for sense in senses}

    branches: defaultdict[Synset, set[str | int]] = defaultdict(set)
    for label, path in paths.items():
        for synset in path[:1]:
            branches[synset].add(label)
        for child, parent in pairwise(path):
            branches[parent].add(label_by_synset.get(child, child.offset()))
    label_counts = Counter(synset for path in paths.values() for synset in path)
    branch_points = [
        synset
        for synset, children in branches.items()
        if len(children) > 1
        and label_counts[synset] < len(senses)
        and synset not in label_by_synset
    ]
    names = label_by_synset | _name_branch_points(branch_points, list(paths))

    def find_nearest_parent(path: Sequence[Synset]) -> tuple[str, ...]:
        return tuple(names[synset] for synset in path if synset in names)[:1]

    labels = [
        Node(
            sense.label,
            sense.synset and sense.synset.name(),
            False,
            find_nearest_parent(paths[sense.label]),
        )
        for sense in senses
    ]
    abstract = [
        Node(
            names[synset], synset.name(), True, find_nearest_parent(find_hypernym_path(synset)[1:])
        )
        for synset in branch_points
    ]
    return Graph(labels + abstract)


def _list_hypernyms(sense: Sense, label_by_synset: Mapping[Synset, str]) -> tuple[Synset, ...]:
    if sense.synset is None:
        return ()
    path = find_hypernym_path(sense.synset)
    return path[1:] if label_by_synset.get(sense.synset) == sense.label else path


def _name_branch_points(
    branch_points: Sequence[Synset], labels: Sequence[str]
) -> dict[Synset, str]:
    """Name the nodes by their first lemma, or by the full synset name after a collision."""
    words = {synset: synset.name().rpartition(".n.")[0] for synset in branch_points}
    name_counts = Counter(map(normalize_label, [*labels, *words.values()]))
    names = {
        synset: synset.name() if name_counts[normalize_label(word)] > 1 else word
        for synset, word in words.items()
    }
    label_keys = set(map(normalize_label, labels))
    return {
        synset: f"any {name}" if normalize_label(name) in label_keys else name
        for synset, name in names.items()
    }
