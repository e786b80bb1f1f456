"""A label hierarchy: a directed acyclic graph that is validated on construction."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, fields
from graphlib import CycleError, TopologicalSorter
from typing import Any

from mlat.errors import MlatError, format_list
from mlat.limits import MAX_GRAPH_NODES


@dataclass(frozen=True)
class Node:
    """A label, or an `abstract` node: one that is present exactly when one of its children is."""

    name: str
    synset: str | None = None
    abstract: bool = False
    parents: tuple[str, ...] = ()


class Graph:
    """Nodes in the order given. `top_down` has the same nodes, in topological order."""

    def __init__(self, nodes: Iterable[Node]) -> None:
        self.nodes = tuple(nodes)
        _check_node_count(len(self.nodes))
        for node in self.nodes:
            _check_field_types(node)
        self.children = _collect_children(self.nodes)
        self.top_down = _sort_nodes_topologically(self.nodes)
        self.labels = tuple(node.name for node in self.nodes if not node.abstract)
        self.abstract = tuple(node.name for node in self.nodes if node.abstract)
        for name in self.abstract:
            if not self.children[name]:
                raise MlatError(
                    f"Node {name!r} is abstract but has no child. "
                    'Remove it, list it in a node\'s "parents", or set "abstract" to false.'
                )

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Graph) and self.nodes == other.nodes

    def __hash__(self) -> int:
        return hash(self.nodes)

    def __repr__(self) -> str:
        return f"Graph({list(self.nodes)!r})"

    def to_json(self) -> list[dict[str, Any]]:
        return [asdict(node) | {"parents": list(node.parents)} for node in self.nodes]

    @classmethod
    def from_json(cls, nodes: object) -> "Graph":
        """The inverse of `to_json`. Only a node's name is required."""
        if not isinstance(nodes, list):
            raise MlatError('"nodes" must be a list, such as [{"name": "cat", "parents": []}].')
        _check_node_count(len(nodes))
        return cls(_parse_node(entry, number) for number, entry in enumerate(nodes, 1))


_FIELDS = tuple(field.name for field in fields(Node))


def _parse_node(entry: object, number: int) -> Node:
    if not isinstance(entry, dict) or "name" not in entry:
        raise MlatError(f'Node {number} has no name. Write it as {{"name": "cat", "parents": []}}.')
    for key in entry:
        if key not in _FIELDS:
            raise MlatError(
                f"Node {entry['name']!r:.80} has the unknown field {key!r:.80}. "
                f"The fields are {format_list(_FIELDS)}."
            )
    if isinstance(entry.get("parents"), list):
        entry = entry | {"parents": tuple(entry["parents"])}
    return Node(**entry)


def _check_node_count(node_count: int) -> None:
    if node_count == 0:
        raise MlatError("The graph has no nodes. Add some, or make one with `mlat graph build`.")
    if node_count > MAX_GRAPH_NODES:
        raise MlatError(
            f"The graph has {node_count:,} nodes. Reduce it to {MAX_GRAPH_NODES:,} or fewer."
        )


def _check_field_types(node: Node) -> None:
    has_valid_parents = isinstance(node.parents, tuple) and all(
        isinstance(name, str) for name in node.parents
    )
    for field, is_valid, expected in [
        ("name", isinstance(node.name, str) and node.name.strip(), "text that is not blank"),
        ("synset", isinstance(node.synset, str | None), 'text such as "cat.n.01", or null'),
        ("abstract", isinstance(node.abstract, bool), "true or false"),
        ("parents", has_valid_parents, 'a list of names, such as ["animal"]'),
    ]:
        if not is_valid:
            raise MlatError(
                f'Node {node.name!r:.80} has "{field}": {getattr(node, field)!r:.80}. '
                f"Make it {expected}."
            )


def _collect_children(nodes: Sequence[Node]) -> dict[str, tuple[str, ...]]:
    children: dict[str, list[str]] = {}
    for node in nodes:
        if node.name in children:
            raise MlatError(f"Node {node.name!r} is a duplicate. Remove or rename one of the two.")
        children[node.name] = []
    for node in nodes:
        for parent in dict.fromkeys(node.parents):
            if parent not in children:
                raise MlatError(
                    f"Node {node.name!r} has the unknown parent {parent!r}. "
                    "Add a node of that name, or correct the spelling."
                )
            children[parent].append(node.name)
    return {name: tuple(names) for name, names in children.items()}


def _sort_nodes_topologically(nodes: Sequence[Node]) -> tuple[Node, ...]:
    by_name = {node.name: node for node in nodes}
    sorter = TopologicalSorter({node.name: node.parents for node in nodes})
    try:
        return tuple(by_name[name] for name in sorter.static_order())
    except CycleError as error:
        cycle = error.args[1][:-1]
        raise MlatError(
            f"Node {cycle[0]!r} is its own ancestor, in the cycle {format_list(cycle)}. "
            "Remove one of those parent links."
        ) from None
