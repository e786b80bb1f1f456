"""The graph stage: build a graph file from labels and WordNet."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlat.artifacts.default_paths import DEFAULT_GRAPH, DEFAULT_MODEL
from mlat.artifacts.filesystem import check_output_not_input
from mlat.artifacts.graph_file import write_graph
from mlat.artifacts.model_file import read_card
from mlat.data.source import DataSource
from mlat.errors import MlatError
from mlat.hashing import compute_digest
from mlat.hierarchy.graph import Graph
from mlat.hierarchy.wordnet.builder import build_graph_from_senses, check_senses_found
from mlat.hierarchy.wordnet.disambiguation import Sense, choose_senses
from mlat.limits import MAX_LABELS
from mlat.progress import Watcher, forward_notes
from mlat.typing import PathLike

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BuiltGraph:
    path: Path
    graph: Graph
    senses: Sequence[Sense]


def build_graph(
    *,
    labels: Sequence[str] | None = None,
    data: PathLike | DataSource | None = None,
    model: PathLike | None = None,
    senses: Mapping[str, str] | None = None,
    output: PathLike = DEFAULT_GRAPH,
    force: bool = False,
    watch: Watcher | None = None,
) -> BuiltGraph:
    """Build and write the graph of `labels`, or of a dataset's or a model's labels.

    With none of the three, it takes the default model's if there is one, else those of shapes.
    `senses` maps a label to a synset's name, another word, or `none`.
    """
    if sum(source is not None for source in (labels, data, model)) > 1:
        raise MlatError("Pass only one of `labels`, `data` and `model`.")
    if labels is None:
        source = data if isinstance(data, DataSource | None) else DataSource(str(data))
        with forward_notes(watch):
            labels = _read_labels(source, model)
        input_path = source.path if source else model or DEFAULT_MODEL
        check_output_not_input(Path(output), [Path(input_path)])
    _check_labels(labels)
    selected_senses = choose_senses(labels, senses)
    check_senses_found(selected_senses)
    graph = build_graph_from_senses(selected_senses)
    write_graph(Path(output), graph, inputs={"labels": compute_digest(list(labels))}, force=force)
    return BuiltGraph(Path(output), graph, selected_senses)


def _read_labels(data: DataSource | None, model: PathLike | None) -> Sequence[str]:
    if data is None and (model is not None or Path(DEFAULT_MODEL).exists()):
        if model is None:
            logger.info(f"Using the labels of {DEFAULT_MODEL}.")
        return read_card(Path(model or DEFAULT_MODEL)).labels

    from mlat.data.loading import open_data

    if data is None:
        logger.info("Using the labels of shapes, the built-in dataset.")
    return open_data(data or DataSource()).labels


def _check_labels(labels: Sequence[str]) -> None:
    if not labels:
        raise MlatError("There are no labels to build a graph from. Pass them as `labels`.")
    if len(labels) > MAX_LABELS:
        raise MlatError(
            f"There are {len(labels):,} labels. Reduce them to {MAX_LABELS:,} or fewer."
        )
    label, count = Counter(labels).most_common(1)[0]
    if count > 1:
        raise MlatError(f"The label {label!r} is given {count} times. Give each label once.")
