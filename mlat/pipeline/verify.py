"""Check a run's predictions against a label hierarchy (paper 2). Reads no pixels."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from mlat.arguments import to_list
from mlat.artifacts.default_paths import DEFAULT_GRAPH, RUNS_DIRECTORY
from mlat.artifacts.derived_files import create_derived_header, hash_run
from mlat.artifacts.filesystem import create_filename
from mlat.artifacts.graph_file import read_graph
from mlat.artifacts.result_reader import AttackInfo, ResultFile, TargetInfo, read_result
from mlat.artifacts.result_search import find_result_files
from mlat.artifacts.result_writer import Output, write_result
from mlat.errors import MlatError, format_list
from mlat.goals.selection import ADD_GRAPH_ADVICE
from mlat.hashing import compute_digest
from mlat.hierarchy.consistency import Hierarchy
from mlat.hierarchy.graph import Graph
from mlat.metrics import convert_thresholds_to_logits
from mlat.pipeline.jobs import Job, read_run_provenance, run_jobs, schedule_jobs
from mlat.progress import Watcher, forward_notes
from mlat.typing import BoolArray, PathLike

logger = logging.getLogger(__name__)

MAX_LOCAL_PAIRS = 20_000


@dataclass(frozen=True)
class _VerificationSpec:
    run_path: Path
    hierarchy: Hierarchy
    graph_hash: str


def _plan_job(run: ResultFile, graph: Graph | None) -> Job[_VerificationSpec]:
    info = run.read_record("targets", TargetInfo)
    if graph is None and info.graph:
        graph = Graph.from_json(info.graph)
        logger.info(f"Checking {run.path} against its model's own graph; `graph` names another.")
    graph = graph or read_graph(DEFAULT_GRAPH)
    labels = run.read_array("labels")
    hierarchy = Hierarchy(graph, labels.tolist())
    if not hierarchy.rule_count:
        raise MlatError(
            f"No rule can be checked: the model of {run.path} has no outputs for the graph's "
            f"{format_list(hierarchy.missing_nodes, 3) or 'inner nodes'}. {ADD_GRAPH_ADVICE}"
        )
    if hierarchy.missing_nodes:
        logger.warning(
            f"The model has no output for {format_list(hierarchy.missing_nodes)}; checking the "
            f"{hierarchy.rule_count} rules that remain."
        )
    if len(uncovered_labels := labels[run.read_column("attacked").any(0) & ~hierarchy.is_checked]):
        logger.warning(
            f"No rule covers {format_list(uncovered_labels)}, so the local check misses them."
        )
    graph_hash = compute_digest(graph.to_json())
    identity = compute_digest("verify", hash_run(run), graph_hash)
    name = create_filename(
        info.model,
        info.type,
        run.read_record("attack", AttackInfo).method,
        "verify",
        identity=identity,
    )
    return Job(_VerificationSpec(run.path, hierarchy, graph_hash), identity, name)


def _compute_local_false_alarm_rate(
    hierarchy: Hierarchy, clean: BoolArray, attacked: BoolArray
) -> float:
    """Return the fraction of `clean` predictions that fail the local check.

    Clean images have no attacked outputs, so they are paired with the rows of `attacked`: with
    all rows, or cyclically with a subset where that would exceed MAX_LOCAL_PAIRS.
    """
    pairs_per_image = min(len(attacked), max(1, MAX_LOCAL_PAIRS // len(clean)))
    images = np.repeat(np.arange(len(clean)), pairs_per_image)
    attack_indices = np.arange(len(images)) % len(attacked)
    return float(
        1 - hierarchy.is_locally_consistent(clean[images], attacked[attack_indices]).mean()
    )


def _write_verification(run: ResultFile, spec: _VerificationSpec, output: Output) -> None:
    hierarchy = spec.hierarchy
    thresholds = convert_thresholds_to_logits(run.read_array("thresholds"))
    margins = run.read_column("logits") - thresholds
    clean = run.read_array("examined_logits") - thresholds
    predictions = margins >= 0
    attacked = run.read_column("attacked")
    consistent = hierarchy.is_consistent(predictions)
    fields = create_derived_header("verify", run, output.path, {"graph": spec.graph_hash})
    fields["verify"] = {
        "rules": hierarchy.rule_count,
        "graph_hash": spec.graph_hash,
        "local_false_alarms": _compute_local_false_alarm_rate(hierarchy, clean >= 0, attacked),
    }
    with write_result(output, fields) as writer:
        writer.write_rows(
            0,
            id=run.read_column("id"),
            flipped=run.read_column("flipped"),
            local_consistent=hierarchy.is_locally_consistent(predictions, attacked),
            global_consistent=consistent,
            score=hierarchy.compute_scores(margins),
            broken_rules=[
                "" if is_consistent else "\n".join(hierarchy.list_violations(row))
                for row, is_consistent in zip(predictions, consistent, strict=True)
            ],
            examined_consistent=hierarchy.is_consistent(clean >= 0),
            examined_score=hierarchy.compute_scores(clean),
        )


def verify(
    runs: PathLike | Sequence[PathLike],
    graph: PathLike | None = None,
    output: PathLike | None = None,
    *,
    force: bool = False,
    watch: Watcher | None = None,
) -> list[Path]:
    """Write one verification file per run in `runs`, and return the paths.

    `graph` defaults to the model's graph, else `wordnet.json`. `force` overwrites `output`.
    """
    explicit_graph = read_graph(graph) if graph else None
    jobs = []
    with forward_notes(watch) as watch:
        files = find_result_files(to_list(runs), ["run"])
        for path in files:
            with read_result(path, "run") as run:
                jobs.append(_plan_job(run, explicit_graph))
    scheduled = schedule_jobs(jobs, output, RUNS_DIRECTORY, files, force=force)

    def write_verification(spec: _VerificationSpec, job_output: Output) -> None:
        with read_result(spec.run_path, "run") as run:
            _write_verification(run, spec, job_output)

    return run_jobs(
        scheduled, write_verification, lambda spec, path: read_run_provenance(spec.run_path, path)
    )
