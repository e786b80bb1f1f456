"""Detect targets and runs that the current model no longer reproduces."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from mlat.artifacts.result_reader import (
    ResultFile,
    read_result,
)
from mlat.artifacts.result_search import filter_result_files
from mlat.artifacts.result_writer import Output
from mlat.artifacts.stale_files import mark_file_stale
from mlat.attacks.planning import AttackPlan
from mlat.attacks.runner import AttackRunner
from mlat.errors import MlatError
from mlat.pipeline.staleness import (
    SPOT_CHECK_ROW_COUNT,
    are_logits_close,
    read_first_images,
    reproduces_gradients,
    reproduces_logits,
    select_checked_rows,
)


@dataclass(frozen=True)
class RunSpec:
    """The inputs of one run."""

    targets_path: Path
    runner: AttackRunner
    plan: AttackPlan


def _matches_targets(run: ResultFile, targets: ResultFile) -> bool:
    """Whether both files examined the same images, with the same logits. It runs no model."""
    return are_logits_close(
        run.read_array("examined_logits"), targets.read_array("examined_logits")
    )


def is_run_current(
    runner: AttackRunner,
    run: ResultFile,
    targets: ResultFile | None = None,
    max_row_count: int | None = None,
) -> bool:
    """Whether the live models reproduce a finished run or, given its `targets`, a partial one."""
    model = runner.model
    rows = select_checked_rows(model, run.written_rows[:max_row_count])
    return (
        (targets is None or _matches_targets(run, targets))
        and reproduces_gradients(
            [model, *runner.surrogates], run, read_first_images(targets or run)
        )
        and reproduces_logits(model, run, rows, run.read_column)
    )


def mark_stale_runs(scheduled: Sequence[tuple[RunSpec, Output]]) -> None:
    """Check the runs to be reused, and those in their directories that a report would pool."""
    stale_paths = []
    for spec, output in scheduled:
        if output.is_finished:
            with read_result(output.path) as run, read_result(spec.targets_path) as targets:
                if not is_run_current(spec.runner, run, targets):
                    stale_paths.append(output.path)
    output_paths = {output.path for _, output in scheduled}
    directories = [path.parent for path in output_paths]
    runners = {spec.runner.model.fingerprint: spec.runner for spec, _ in scheduled}

    def is_outdated(targets: ResultFile, run: ResultFile) -> bool:
        return run.read_json("inputs").get("targets") == targets.identity and not (
            _matches_targets(run, targets)
            and np.array_equal(run.read_column("digest"), targets.read_column("digest"))
        )

    for path in dict.fromkeys(spec.targets_path for spec, _ in scheduled):
        with read_result(path) as targets:
            stale_paths += filter_result_files(directories, partial(is_outdated, targets), "run")

    def is_stale(max_row_count: int | None, run: ResultFile) -> bool:
        runner = runners.get(run.read_json("inputs").get("model"))
        if runner is None or runner.model.path or run.path in output_paths:
            return False
        return not is_run_current(runner, run, max_row_count=max_row_count)

    # A change may affect only a few images, so after any mismatch every row is checked.
    if stale_paths or filter_result_files(
        directories, partial(is_stale, SPOT_CHECK_ROW_COUNT), "run"
    ):
        stale_paths += filter_result_files(directories, partial(is_stale, None), "run")
    for path in dict.fromkeys(stale_paths):
        mark_file_stale(path)


def check_targets_current(specs: Sequence[RunSpec]) -> None:
    """Raise if a model gives other logits than its targets file stores."""
    for path, model in {spec.targets_path: spec.runner.model for spec in specs}.items():
        with read_result(path) as targets:
            rows = select_checked_rows(model, targets.written_rows)
            if not reproduces_logits(model, targets, rows, targets.read_column):
                raise MlatError(
                    f"The model {model.name!r} has changed since {path} was drawn: it gives other "
                    "logits for the stored images. Draw the targets again."
                )
