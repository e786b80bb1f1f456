"""Run the passes of an audit on a sample, in parallel, and resume from a journal."""

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from mlat.attacks.context import Batch
from mlat.attacks.runner import AttackRunner
from mlat.auditing.checks import CheckResults
from mlat.auditing.query_attacks import FALLBACK_QUERY_COUNT
from mlat.auditing.schedule import choose_relu_smoothings, iterate_passes
from mlat.auditing.settings import AuditSettings
from mlat.auditing.state import AuditState, Pass
from mlat.auditing.tasks import AuditTask, Findings, NegativesJob, PositivesJob, QueryFallbackJob
from mlat.auditing.worker import AuditWorker
from mlat.goals.criteria import TargetVector
from mlat.gradients.base import GradientBackend
from mlat.models.base import Model
from mlat.models.stochastic_model import REFERENCE_SEEDS, get_stochastic_model
from mlat.progress import Watcher
from mlat.typing import BoolArray, GroundTruth, Rows

logger = logging.getLogger(__name__)

# A task has about this many batches of pairs: batches stay full, and a kill loses few results.
BATCHES_PER_TASK = 4

RemoteWorker = Callable[[AuditTask], tuple[Rows, Findings]]


@dataclass(frozen=True)
class AuditSample:
    """The images of an audit. `read_images` returns some rows as (N, C, H, W) in 0-255 units."""

    clean_logits: NDArray[np.float32]
    ground_truth: GroundTruth
    seeds: Sequence[int]
    read_images: Callable[[Rows], Tensor]


class JournalEntry(NamedTuple):
    """The findings of some images after one pass."""

    pass_index: int
    rows: Rows
    findings: Findings


class AuditResult(NamedTuple):
    findings: Findings
    is_audited: BoolArray
    checks: CheckResults
    backend: GradientBackend | None
    notes: list[str]


def _read_first_image(sample: AuditSample, threshold_logits: Tensor) -> Batch:
    ground_truth = torch.from_numpy(sample.ground_truth[:1])
    is_known = ground_truth >= 0
    criterion = TargetVector(ground_truth <= 0, is_known, is_known, threshold_logits)
    logits = torch.from_numpy(sample.clean_logits[:1])
    return Batch(sample.read_images(np.arange(1)), logits, criterion, list(sample.seeds[:1]))


def _describe_evaluation(model: Model, checks: CheckResults) -> Iterator[str]:
    if get_stochastic_model(model):
        yield f"Each prediction is the majority of {len(REFERENCE_SEEDS)} random draws"
    if pair_count := checks.query_fallback_count:
        yield (
            f"Query attack on {pair_count:,} pair(s) of image and label, with "
            f"{FALLBACK_QUERY_COUNT} queries for each pair and budget"
        )


def _split_rows(runner: AttackRunner, current: Pass, worker_count: int) -> list[Rows]:
    pair_counts = np.maximum(current.mask[current.rows].sum(1), 1)
    size = min(BATCHES_PER_TASK * runner.batch_size, -(-pair_counts.sum() // worker_count))
    task_indices = (pair_counts.cumsum() - 1) // size
    return np.split(current.rows, np.flatnonzero(np.diff(task_indices)) + 1)


def run_audit(
    runner: AttackRunner,
    settings: AuditSettings,
    sample: AuditSample,
    watch: Watcher,
    *,
    journal: Iterable[JournalEntry] = (),
    append_entry: Callable[[JournalEntry], object] = lambda entry: None,
    remote_workers: Sequence[RemoteWorker] = (),
) -> AuditResult:
    """Audit the model of `runner`.

    Args:
        runner: Provides the model, its backends and its batch size.
        settings: The norm, the budgets and the seed.
        sample: The images.
        watch: Receives the progress.
        journal: The entries of an interrupted audit of the same job, whose work is not repeated.
        append_entry: Receives each new entry.
        remote_workers: `AuditWorker.run_task` in other processes.
    """
    model = runner.model
    findings = Findings.from_clean_logits(sample.clean_logits, len(settings.budgets))
    is_movable = ~np.isin(np.arange(len(model.card.outputs)), model.constant_outputs)
    thresholds = model.threshold_logits.cpu().numpy()
    worker = AuditWorker(runner, settings)
    first_image = _read_first_image(sample, model.threshold_logits.cpu())
    backend = worker.prepare_backend(first_image)
    source = runner.gradients.get_source(worker.gradient_plan, first_image)
    draw_count = runner.gradients.get_draw_count(worker.gradient_plan) if backend else 0
    state = AuditState(
        settings,
        sample.clean_logits,
        sample.ground_truth,
        thresholds,
        is_movable,
        findings,
        draw_count,
    )
    is_gradient_approximate = bool((source and source.repair) or get_stochastic_model(model))
    journal = list(journal)

    def create_task(current: Pass, rows: Rows, relu_smoothings: list[float]) -> AuditTask:
        return AuditTask(
            job=current.job,
            rows=rows,
            images=sample.read_images(rows),
            first_image=first_image,
            clean_logits=sample.clean_logits[rows],
            ground_truth=sample.ground_truth[rows],
            mask=current.mask[rows],
            seeds=[sample.seeds[row] for row in rows],
            relu_smoothings=relu_smoothings,
            findings=findings.select_rows(rows),
        )

    def run_pass(pass_index: int, current: Pass, advance: Callable[[int], None]) -> None:
        relu_smoothings = choose_relu_smoothings(state)  # Before this pass changes the findings.
        is_pending = np.isin(np.arange(len(sample.seeds)), current.rows)
        for entry in journal:
            if entry.pass_index == pass_index:
                findings.replace_rows(entry.rows, entry.findings)
                is_pending[entry.rows] = False
        advance(int((~is_pending).sum()))
        if not is_pending.any():
            return
        parts = _split_rows(runner, current, runner.worker_count + len(remote_workers))
        pending_parts = filter(len, (rows[is_pending[rows]] for rows in parts))
        tasks = (create_task(current, rows, relu_smoothings) for rows in pending_parts)
        with closing(runner.map_tasks(worker.run_task, tasks, remote_workers)) as results:
            for rows, updated in results:
                findings.replace_rows(rows, updated)
                append_entry(JournalEntry(pass_index, rows, updated))
                advance(len(rows))

    passes = iterate_passes(state, is_gradient_approximate=is_gradient_approximate)
    # The positives of all budgets are one pass, which takes about as long as all the negatives.
    total = 2 * len(settings.budgets) * len(sample.seeds)
    weights = {NegativesJob: 1, QueryFallbackJob: 0 if backend else 2}
    with watch.task(f"Auditing {model.name}", total) as advance:
        for pass_index in count():
            try:
                current = next(passes)
            except StopIteration as stop:
                notes = runner.gradients.describe_adaptations(worker.gradient_plan, first_image)
                notes = [*(notes if backend else []), *_describe_evaluation(model, stop.value)]
                return AuditResult(findings, state.is_audited, stop.value, backend, notes)
            weight = weights.get(type(current.job), 0)
            if isinstance(current.job, PositivesJob):
                weight = len(current.job.budget_indices)
                if not current.job.is_first_effort:
                    logger.info(f"Repeating {weight} unconverged budget(s) with more steps.")
                    advance(-2 * weight * len(sample.seeds))
            run_pass(pass_index, current, lambda amount, weight=weight: advance(weight * amount))  # type: ignore[misc]
    raise AssertionError("count() is infinite")
