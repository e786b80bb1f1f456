"""Attack the images of targets files, and stream each run into its own file."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlat.artifacts.default_paths import RUNS_DIRECTORY
from mlat.artifacts.derived_files import copy_sample, hash_run
from mlat.artifacts.filesystem import create_filename
from mlat.artifacts.header import create_header
from mlat.artifacts.result_reader import (
    TARGET_COLUMNS,
    AttackInfo,
    ResultFile,
    TargetInfo,
    read_result,
)
from mlat.artifacts.result_writer import Output, write_result
from mlat.artifacts.stale_files import STALE_SUFFIX, mark_derived_files_stale
from mlat.attacks.context import Batch
from mlat.attacks.gradient_check import describe_masked_failures
from mlat.attacks.planning import AttackPlan
from mlat.attacks.runner import AttackRunner, BatchResult
from mlat.attacks.sensitivity import SENSITIVITY_REVISION
from mlat.errors import MlatError
from mlat.goals.criteria import DisjunctiveCriterion
from mlat.goals.stored import read_criterion
from mlat.hashing import compute_digest
from mlat.metrics import compute_distortions, convert_thresholds_to_logits
from mlat.models.base import Model
from mlat.models.stochastic_model import get_stochastic_model
from mlat.pipeline.inputs import create_model_provenance
from mlat.pipeline.jobs import Job, run_jobs, schedule_jobs
from mlat.pipeline.run_staleness import RunSpec, is_run_current, mark_stale_runs
from mlat.pipeline.staleness import (
    fingerprint_gradients,
    read_first_images,
)
from mlat.pipeline.workers import create_attack_workers
from mlat.progress import Watcher
from mlat.runtime.distributed import DistributedContext
from mlat.seeding import derive_image_seed
from mlat.typing import Array, PathLike, Rows

logger = logging.getLogger(__name__)


def read_batch(targets: ResultFile, rows: Rows) -> Batch:
    clean, logits = (
        torch.from_numpy(targets.read_column(name, rows)) for name in ("clean", "clean_logits")
    )
    seeds = [
        derive_image_seed(targets.seed, name, "attack") for name in targets.read_column("id", rows)
    ]
    return Batch(clean, logits, read_criterion(targets, rows), seeds)


def _get_provenance(model: Model, targets: ResultFile, path: Path) -> dict[str, Any]:
    """Return the attributes that are not in a run's identity, and are updated on reuse."""
    return (
        copy_sample(targets, path)
        | {"requested": targets.requested, "preprocessing": asdict(model.card.preprocessing)}
        | create_model_provenance(model, path)
    )


def _get_result_columns(result: BatchResult) -> dict[str, Array]:
    """The keys are dataset names in the file format."""
    return {
        "delta": result.delta.numpy(),
        "logits": result.logits.numpy(),
        "success": result.success.numpy(),
        "flipped": result.flipped.numpy(),
        "gradients": result.gradients.numpy(),
        "stalled": result.stalled.numpy(),
        "masked": result.masked.numpy(),
        "unreachable": result.unreachable.numpy(),
        "queries": result.queries.numpy(),
    }


def _write_run(
    spec: RunSpec,
    targets: ResultFile,
    output: Output,
    watch: Watcher,
    distributed: DistributedContext,
) -> None:
    info, model = targets.read_record("targets", TargetInfo), spec.runner.model
    surrogates = spec.runner.gradients.get_surrogates(spec.plan)
    first_image = read_batch(targets, np.arange(1))
    backend = spec.runner.gradients.get_backend(spec.plan, first_image)
    settings = spec.plan.config.to_json() | {
        "precision": backend.precision if backend else "fp32",
        "surrogates": [surrogate.name for surrogate in surrogates],
    }
    inputs = {"model": model.fingerprint, "targets": targets.identity}
    inputs |= {
        f"surrogate {index + 1}": surrogate.fingerprint
        for index, surrogate in enumerate(surrogates)
    }
    fields = create_header("run", targets.seed, inputs) | {
        "targets": asdict(info),
        "attack": asdict(AttackInfo(spec.plan.spec.name, settings)),
        "backend": backend.name if backend else "none",
        "adaptations": spec.runner.gradients.describe_adaptations(spec.plan, first_image),
        "method_properties": {
            "is_minimum_norm": spec.plan.spec.is_minimum_norm,
            "has_default_steps": spec.plan.has_default_steps,
            "has_default_step_size": spec.plan.has_default_step_size,
            "is_query_attack": spec.plan.spec.is_query_attack,
        },
    }
    is_current = partial(is_run_current, spec.runner, targets=targets)
    with write_result(output, fields, is_current) as writer:
        writer.write_attributes(**_get_provenance(model, targets, output.path))
        pending_rows = writer.get_unwritten_rows(row_count := targets.row_count)
        if written_count := row_count - len(pending_rows):
            logger.info(f"Resuming {output.path} after {written_count:,} of {row_count:,} images.")
        if not any(writer.progress):
            gradient_sources = (
                surrogates if spec.plan.spec.is_query_attack else [model, *surrogates]
            )
            fingerprints = fingerprint_gradients(gradient_sources, read_first_images(targets))
            writer.write_attributes(gradient_fingerprints=fingerprints)
            copied_names = ("id", "labels", "thresholds", "examined_logits")
            writer.write_rows(0, **{name: targets.read_array(name) for name in copied_names})
        batches = spec.runner.iterate_results(
            spec.plan,
            pending_rows,
            row_count,
            partial(read_batch, targets),
            remote_workers=create_attack_workers(distributed, spec.runner, spec.plan),
            overlap_io=True,
        )
        with (
            watch.task(f"{info.title}, {spec.plan.spec.name}", len(pending_rows)) as advance,
            closing(batches),
        ):
            for rows, result in batches:
                columns = {name: targets.read_column(name, rows) for name in TARGET_COLUMNS}
                columns |= _get_result_columns(result)
                if get_stochastic_model(model):
                    columns["hold_rate"] = result.hold_rate.numpy()
                writer.write_batch(
                    row_count, rows, **columns, **compute_distortions(columns["delta"])
                )
                advance(len(rows))


def _format_summary(run: ResultFile) -> str:
    info, attack = run.read_record("targets", TargetInfo), run.read_record("attack", AttackInfo)
    is_query_attack = run.read_text("backend") == "none" and "queries" in attack.settings
    success_count = run.read_column("success").sum()
    text = f"{info.title}, {attack.method}: {success_count}/{run.row_count} succeeded"
    if is_query_attack and success_count:
        query_counts = run.read_column("queries")[run.read_column("success")]
        median = np.quantile(query_counts, 0.5, method="lower")  # As in the report.
        text += f"; the successes took a median of {median:,} queries"
    has_fallback = not is_query_attack and run.has_dataset("queries")
    if has_fallback and (queried := np.count_nonzero(run.read_column("queries"))):
        text += f"; {queried} went on to a query attack"
    if run.has_dataset("hold_rate") and success_count:
        hold_rate = run.read_column("hold_rate")[run.read_column("success")].mean()
        text += f"; the successes held on {hold_rate:.1%} of fresh draws"
    if unreachable := run.read_column("unreachable").sum():
        text += f"; no image at all can reach {unreachable} of the goals"
    if masked := run.read_column("masked").sum():
        text += f"; {describe_masked_failures(masked, is_query_attack=is_query_attack)}"
    elif stalled := np.count_nonzero(run.read_column("stalled")):
        text += f"; {stalled} met a zero or non-finite gradient, which is no sign of robustness"
    return text


def plan_runs(
    targets: ResultFile, runner: AttackRunner, plans: Sequence[AttackPlan]
) -> Iterator[Job[RunSpec]]:
    """Yield a job for each of `plans` on the images of `targets`."""
    model, info = runner.model, targets.read_record("targets", TargetInfo)
    # Everything that the run stores, except logits, whose rounding depends on the batch.
    thresholds = convert_thresholds_to_logits(model.card.thresholds)
    examined_predictions = targets.read_array("examined_logits") >= thresholds
    targets_key = (
        targets.read_column("digest").tolist(),
        targets.seed,
        asdict(replace(info, model="")),
        examined_predictions.tobytes().hex(),
        targets.sample and targets.sample.unreadable,
    )
    forced_backend = (
        "" if runner.gradients.backend_name == "auto" else runner.gradients.backend_name
    )
    first_image = read_batch(targets, np.arange(1))
    is_disjunctive = isinstance(first_image.criterion, DisjunctiveCriterion)
    for requested_plan in plans:
        plan = runner.gradients.resolve_plan(requested_plan, first_image)
        method = plan.spec.name
        execution_key = [
            runner.gradients.get_requested_precision(plan),
            *(surrogate.fingerprint for surrogate in runner.gradients.get_surrogates(plan)),
            *filter(None, [forced_backend, requested_plan.spec.compute_source_digest()]),
            *runner.gradients.describe_adaptations(plan, first_image),
        ]
        if is_disjunctive and "gradients" in plan.spec.requires:
            execution_key.append(f"sensitivity revision {SENSITIVITY_REVISION}")
        identity = compute_digest(
            model.fingerprint, targets_key, method, plan.config.to_json(), execution_key
        )
        name = create_filename(model.name, info.type, method, identity=identity)
        yield Job(RunSpec(targets.path, runner, plan), identity, name)


def _hash_existing_run(output: Output) -> str | None:
    """Return the `hash_run` of the file at `output`, if it has the same identity."""
    with suppress(MlatError), read_result(output.path, "run") as run:
        if run.identity == output.identity:
            return hash_run(run)
    return None


def write_runs(
    jobs: Sequence[Job[RunSpec]],
    output: PathLike | None,
    *,
    force: bool,
    watch: Watcher,
    distributed: DistributedContext,
    on_run_finished: Callable[[Path], object] | None,
) -> list[Path]:
    """Return a run file per job. A finished run is reused, and a partial one resumed."""

    def write_run(spec: RunSpec, run_output: Output) -> None:
        replaced_hash = _hash_existing_run(run_output)
        with read_result(spec.targets_path, "targets") as targets:
            _write_run(spec, targets, run_output, watch, distributed)
        if replaced_hash and replaced_hash != _hash_existing_run(run_output):
            for path in mark_derived_files_stale(run_output.path):
                logger.warning(
                    f"{path} describes the replaced run; it is now {path}{STALE_SUFFIX}."
                )

    def get_provenance(spec: RunSpec, path: Path) -> dict[str, Any]:
        with read_result(spec.targets_path, "targets") as targets:
            return _get_provenance(spec.runner.model, targets, path)

    def report_run(path: Path, is_reused: bool) -> None:
        with read_result(path, "run") as run:
            level = logging.WARNING if run.read_column("masked").any() else logging.INFO
            logger.log(level, _format_summary(run) + (" (finished earlier)." if is_reused else "."))
        if on_run_finished:
            on_run_finished(path)

    inputs = list({job.spec.targets_path for job in jobs})
    scheduled = schedule_jobs(jobs, output, RUNS_DIRECTORY, inputs, force=force)
    mark_stale_runs(scheduled)
    return run_jobs(scheduled, write_run, get_provenance, report_run)
