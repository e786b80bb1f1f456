"""Replay the successes of runs on other models."""

import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import torch

from mlat.arguments import to_list
from mlat.artifacts.default_paths import DEFAULT_MODEL, LATEST_RUN_LINK, RUNS_DIRECTORY
from mlat.artifacts.derived_files import create_derived_header, hash_run
from mlat.artifacts.filesystem import create_filename, resolve_path_reference
from mlat.artifacts.result_reader import AttackInfo, ResultFile, TargetInfo, read_result
from mlat.artifacts.result_search import filter_result_files, find_result_files
from mlat.artifacts.result_writer import Output, write_result
from mlat.artifacts.stale_files import mark_file_stale
from mlat.errors import MlatError, format_list
from mlat.goals.stored import read_criterion
from mlat.hashing import compute_digest
from mlat.labels import match_labels
from mlat.metrics import DISTORTIONS, convert_thresholds_to_logits
from mlat.models.base import Model, compute_finite_logits, count_model_workers
from mlat.models.loaders.arguments import Size
from mlat.models.loaders.registry import ModelLike, open_model, to_model_source
from mlat.pipeline.jobs import Job, read_run_provenance, run_jobs, schedule_jobs
from mlat.pipeline.staleness import convert_stored_images, reproduces_logits, select_checked_rows
from mlat.pipeline.workers import coordinate_ranks, create_model_workers
from mlat.progress import Watcher, forward_notes
from mlat.runtime.batching import choose_batch_size, split_batches
from mlat.runtime.devices import choose_device
from mlat.runtime.distributed import SINGLE_PROCESS, DistributedContext
from mlat.runtime.parallel import map_parallel
from mlat.typing import Array, BoolArray, PathLike

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class _TransferSpec:
    run_path: Path
    victim: Model
    shared: BoolArray  # Which of the run's outputs the victim has.
    columns: list[int]  # Their indices in the victim's outputs.
    missing: list[str]
    is_evaluable: BoolArray  # The images whose attacked outputs are all shared.


def _plan_transfer(run: ResultFile, victim: Model) -> Job[_TransferSpec]:
    info, labels = run.read_record("targets", TargetInfo), run.read_array("labels").tolist()
    matches = match_labels(labels, victim.card.outputs)
    shared = np.array([index is not None for index in matches])
    missing = [label for label, is_shared in zip(labels, shared, strict=True) if not is_shared]
    is_evaluable = (~run.read_column("attacked") | shared).all(1)
    if not is_evaluable.any():
        raise MlatError(
            f"{victim.name} lacks {format_list(missing)}, which {run.path} attacks in every image. "
            "Labels are matched by name; choose a model that has them."
        )
    identity = compute_digest("transfer", hash_run(run), victim.fingerprint)
    method = run.read_record("attack", AttackInfo).method
    name = create_filename(info.model, info.type, method, "to", victim.name, identity=identity)
    columns = [index for index in matches if index is not None]
    return Job(
        _TransferSpec(run.path, victim, shared, columns, missing, is_evaluable), identity, name
    )


def _describe_conversions(run: ResultFile, victim: Model) -> Iterator[str]:
    """Yield a note for each step in which the victim's preprocessing differs from the run's."""
    source, target = run.preprocessing, victim.card.preprocessing
    if (source.resize, source.resize_size) != (target.resize, target.resize_size):
        yield (
            f"{victim.name} crops or pads differently from the attacked model. It receives the "
            "whole adversarial image at its input size, with no second crop or padding."
        )
    if source.channel_count != target.channel_count:
        conversion = "greyscale" if target.channels == "grey" else "three equal channels"
        yield f"The images are converted to {conversion} for {victim.name}."


_Task = tuple[Array, Array, Array]


def _compute_logit_pair(victim: Model, task: _Task) -> _Task:
    """Return the logits of the clean and the perturbed images, resized without rounding."""
    indices, clean, delta = task
    clean_logits = compute_finite_logits(victim, convert_stored_images(victim, clean))
    logits = victim.compute_logits(convert_stored_images(victim, clean, delta))
    return indices, clean_logits.cpu().numpy(), logits.cpu().numpy()


def _create_columns(
    run: ResultFile, spec: _TransferSpec, rows: Array, clean_logits: Array, logits: Array
) -> dict[str, Array]:
    thresholds = convert_thresholds_to_logits(spec.victim.card.thresholds)
    criterion = read_criterion(run, rows, spec.shared, thresholds[spec.columns])

    def check_goal(logits: Array) -> Array:
        return criterion.is_satisfied(torch.from_numpy(logits[:, spec.columns])).numpy()

    return {
        "logits": logits,
        "clean_logits": clean_logits,
        "success": check_goal(logits),
        "clean_success": check_goal(clean_logits),
    }


def _is_transfer_current(victim: Model, run: ResultFile, file: ResultFile) -> bool:
    """Whether `victim` still gives the logits that the transfer `file` stored for `run`."""
    is_evaluable = _plan_transfer(run, victim).spec.is_evaluable
    run_rows = np.flatnonzero(run.read_column("success") & is_evaluable)
    return len(run_rows) == file.row_count and reproduces_logits(
        victim,
        file,
        select_checked_rows(victim, file.written_rows),
        lambda name, rows: run.read_column(name, run_rows[rows]),
    )


def _mark_stale_transfers(scheduled: Sequence[tuple[_TransferSpec, Output]]) -> None:
    """Check the files to be reused and, for a victim in user code, its other transfer files."""
    run_paths = {output.path: spec.run_path for spec, output in scheduled if output.is_finished}
    victims = {spec.victim.fingerprint: spec.victim for spec, _ in scheduled}

    def is_stale(file: ResultFile) -> bool:
        inputs = file.read_json("inputs")
        victim = victims.get(inputs.get("victim"))
        if victim is None or (victim.path and file.path not in run_paths):
            return False
        if file.path in run_paths:
            candidates = [run_paths[file.path]]
        else:
            candidates = resolve_path_reference(file.read_json("run_file"), file.path)
        for path in candidates:
            with read_result(path, "run") as run:
                if run.identity == inputs.get("run"):
                    return not _is_transfer_current(victim, run, file)
        return False

    for path in filter_result_files(
        (scheduled_output.path.parent for _, scheduled_output in scheduled), is_stale, "transfer"
    ):
        mark_file_stale(path)


def _write_transfer(
    run: ResultFile,
    spec: _TransferSpec,
    output: Output,
    batch_size: int | None,
    watch: Watcher,
    distributed: DistributedContext,
) -> None:
    victim, success = spec.victim, run.read_column("success")
    is_evaluable = spec.is_evaluable
    rows = np.flatnonzero(success & is_evaluable)
    fields = create_derived_header("transfer", run, output.path, {"victim": victim.fingerprint})
    fields["transfer"] = {
        "victim": victim.name,
        "victim_hash": victim.fingerprint,
        "images": run.row_count,
        "missing_labels": spec.missing,
        "victim_size": list(victim.card.size),
        "left_out": int((success & ~is_evaluable).sum()),
    }
    batch_size = choose_batch_size(
        batch_size, victim.card.size, victim.device, count_model_workers(victim)
    )
    with write_result(output, fields, partial(_is_transfer_current, victim, run)) as writer:
        if not any(writer.progress):
            writer.write_rows(0, labels=victim.card.outputs, thresholds=victim.card.thresholds)
            writer.write_rows(
                0, **{name: run.read_column(name)[rows] for name in ("id", *DISTORTIONS)}
            )
        if not len(rows):
            logits, empty_mask = (
                np.zeros((0, len(victim.card.outputs)), np.float32),
                np.zeros(0, bool),
            )
            writer.write_rows(
                0, logits=logits, clean_logits=logits, success=empty_mask, clean_success=empty_mask
            )
        pending_rows = writer.get_unwritten_rows(len(rows))
        tasks = (
            (
                indices,
                run.read_column("clean", rows[indices]),
                run.read_column("delta", rows[indices]),
            )
            for indices in split_batches(pending_rows, batch_size)
        )
        remote_workers = create_model_workers(distributed, _compute_logit_pair, victim)
        logit_pairs = map_parallel(
            partial(_compute_logit_pair, victim),
            tasks,
            count_model_workers(victim),
            remote_workers=remote_workers,
            ordered=False,
        )
        with (
            watch.task(f"Replaying on {victim.name}", len(pending_rows)) as advance,
            closing(logit_pairs),
        ):
            for indices, *logit_pair in logit_pairs:
                writer.write_batch(
                    len(rows), indices, **_create_columns(run, spec, rows[indices], *logit_pair)
                )
                advance(len(indices))


def _format_summary(path: Path) -> str:
    with read_result(path, "transfer") as file:
        info, transfer_info = file.read_record("targets", TargetInfo), file.read_json("transfer")
        success, clean_success = file.read_column("success"), file.read_column("clean_success")
        method = file.read_record("attack", AttackInfo).method
        text = (
            f"{info.title}, {method} on {transfer_info['victim']}: "
            f"{success.sum()}/{file.row_count} transfer; "
            f"{clean_success.sum()} met the goal when clean; "
            f"{(success & ~clean_success).sum()}/{(~clean_success).sum()} without those."
        )
    if transfer_info["victim_hash"] == info.model_hash:
        text += " That is the attacked model itself; `model` names another."
    if (victim_size := transfer_info.get("victim_size", info.size)) != info.size:
        source, destination = ("x".join(map(str, size)) for size in (info.size, victim_size))
        text += f" The images were resized from {source} to {destination}, which weakens an attack."
    if transfer_info["left_out"]:
        text += (
            f" {transfer_info['left_out']} more attack a label that it lacks, and were left out."
        )
    return text


@coordinate_ranks
def transfer(
    runs: PathLike | Sequence[PathLike] = LATEST_RUN_LINK,
    model: ModelLike | Sequence[ModelLike] = DEFAULT_MODEL,
    *,
    labels: Sequence[str] | None = None,
    size: Size | None = None,
    model_output: str | None = None,
    device: str = "auto",
    batch_size: int | None = None,
    output: PathLike | None = None,
    force: bool = False,
    watch: Watcher | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> list[Path]:
    """Write a file per run and victim, with a row per success of the run, and return the paths.

    Args:
        runs: Run files, or directories of them.
        model: The victim, or several: paths, import strings, modules or loaded models.
        labels: The output names of a module that has none.
        size: The input size of a module that has none: one side, or (height, width).
        model_output: What a module returns: logits or probabilities. By default, it is detected.
        device: auto, cpu, cuda or cuda:N.
        batch_size: Images per batch. By default, it depends on the device.
        output: An .h5 file or a directory. By default, runs/.
        force: Whether to replace existing files.
        watch: Receives notes and progress.
        distributed: The context from `initialize_process_group`, under torchrun.
    """
    sources = [
        to_model_source(victim, labels=labels, size=size, model_output=model_output)
        for victim in to_list(model)
    ]
    if not sources:
        raise MlatError("`model` is empty. Name at least one victim.")
    with forward_notes(watch) as watcher:

        def write_transfer(spec: _TransferSpec, job_output: Output) -> None:
            with read_result(spec.run_path, "run") as run:
                _write_transfer(run, spec, job_output, batch_size, watcher, distributed)

        run_paths = find_result_files(to_list(runs), ["run"])
        victims = [open_model(source, choose_device(device)) for source in sources]
        jobs = []
        notes = []
        for path in run_paths:
            with read_result(path, "run") as run:
                jobs += [_plan_transfer(run, victim) for victim in victims]
                notes += [note for victim in victims for note in _describe_conversions(run, victim)]
        for note in dict.fromkeys(notes):
            logger.info(note)
        for name, missing in dict.fromkeys(
            (job.spec.victim.name, format_list(job.spec.missing, 20)) for job in jobs
        ):
            if missing:
                logger.warning(f"{name} has no output for {missing}; the goals leave those out.")
        scheduled = schedule_jobs(jobs, output, RUNS_DIRECTORY, run_paths, force=force)
        _mark_stale_transfers(scheduled)
        return run_jobs(
            scheduled,
            write_transfer,
            lambda spec, path: read_run_provenance(spec.run_path, path),
            lambda path, _: logger.info(_format_summary(path)),
        )
