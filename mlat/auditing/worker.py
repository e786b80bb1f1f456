"""Execute the tasks of an audit on a model."""

import numpy as np
import torch
from torch import Tensor

from mlat.attacks.context import Batch
from mlat.attacks.planning import AttackPlan
from mlat.attacks.runner import AttackRunner
from mlat.auditing.allocation import allocate_steps
from mlat.auditing.attempts import Attempts, create_plan
from mlat.auditing.settings import AuditSettings
from mlat.auditing.tasks import (
    AuditTask,
    Findings,
    GradientCheckJob,
    LinearityJob,
    LongAttackJob,
    NegativesJob,
    PositivesJob,
    QueryAttackJob,
    QueryFallbackJob,
)
from mlat.data.label_matrix import IGNORED
from mlat.gradients.base import GradientBackend
from mlat.typing import BoolArray, Rows

MIN_BUDGET_STEP_COUNT = 7


class AuditWorker:
    """Runs tasks with the backends and the evaluator of `runner`. It is thread-safe if that is."""

    def __init__(self, runner: AttackRunner, settings: AuditSettings) -> None:
        self._runner = runner
        self._settings = settings

    @property
    def gradient_plan(self) -> AttackPlan:
        return create_plan(self._settings, "auto")

    def prepare_backend(self, first_image: Batch) -> GradientBackend | None:
        """Build the backend. Without a gradient, return None, or raise if queries are forbidden."""
        has_gradient = self._runner.gradients.get_source(self.gradient_plan, first_image)
        if not has_gradient and self._settings.adaptive.query_fallback is not False:
            return None
        return self._runner.gradients.get_backend(self.gradient_plan, first_image)

    def run_task(self, task: AuditTask) -> tuple[Rows, Findings]:
        """Return the task's rows and their updated findings."""
        job = task.job
        pairs = self._select_pairs(task, task.mask)
        if isinstance(job, LinearityJob):
            self._measure_linearities(task, pairs)
        elif isinstance(job, PositivesJob):
            self._run_joint_attack(task, job)
            self._attack_positives(task, job, pairs)
        elif isinstance(job, NegativesJob):
            self._attack_negatives(task, job, pairs)
        elif isinstance(job, LongAttackJob):
            step_counts = np.full(len(pairs), job.step_count)
            gradients = pairs.compute_first_gradients(job.budget_index)
            pairs.continue_steps(
                gradients, job.budget_index, step_counts, early_stop=job.early_stop
            )
        elif isinstance(job, QueryAttackJob):
            eps = self._settings.budgets[job.budget_index]
            pairs.run_method("square", eps=eps, queries=job.query_count)
        elif isinstance(job, QueryFallbackJob):
            pairs.run_query_fallback(job.budget_index)
        elif isinstance(job, GradientCheckJob):
            self._check_gradients(task)
        return task.rows, task.findings

    def _select_pairs(self, task: AuditTask, mask: BoolArray) -> Attempts:
        image_indices, output_indices = mask.nonzero()
        return Attempts(self._runner, self._settings, task, image_indices, output_indices)

    def _measure_linearities(self, task: AuditTask, pairs: Attempts) -> None:
        gradients = pairs.compute_first_gradients(0)
        for index in range(len(self._settings.budgets)):
            linearities = pairs.take_first_steps(gradients, index).linearities
            # A zero gradient predicts nothing, and needs the most smoothing.
            linearities[~np.isfinite(linearities)] = 0
            task.findings.linearities[pairs.image_indices, index] = linearities

    def _run_joint_attack(self, task: AuditTask, job: PositivesJob) -> None:
        rows = np.flatnonzero((task.ground_truth != IGNORED).any(1))
        if not len(rows):
            return
        images = Attempts(self._runner, self._settings, task, rows, None)
        gradients = images.compute_first_gradients(job.budget_indices[0])
        for index in job.budget_indices:
            step_counts = np.full(len(rows), job.joint_step_count)
            order, logits = images.continue_steps(gradients, index, step_counts)
            task.findings.joint_logits[rows[order], index] = logits.numpy()

    def _attack_positives(self, task: AuditTask, job: PositivesJob, pairs: Attempts) -> None:
        if not len(pairs):
            return
        image_indices, output_indices = task.mask.nonzero()
        clean = task.clean_logits[task.mask]
        gradients = pairs.compute_first_gradients(job.budget_indices[0])
        for index in job.budget_indices:
            first_logits, _, is_optimal = pairs.take_first_steps(gradients, index)
            pairs.continue_steps(gradients, index, np.where(is_optimal, 1, job.step_count))
            first_gains = clean - first_logits[np.arange(len(pairs)), output_indices]
            gains = clean - task.findings.worst_logits[image_indices, index, output_indices]
            is_valid = first_gains > 0
            log_ratios = np.log(gains[is_valid] / first_gains[is_valid])
            for image in np.unique(image_indices[is_valid]):
                ratio = log_ratios[image_indices[is_valid] == image].mean()
                task.findings.log_gain_ratios[image, index] = ratio
        is_predicted = task.clean_logits >= self._runner.model.threshold_logits.cpu().numpy()
        if job.is_first_effort and (mask := task.mask & is_predicted).any():
            self._select_pairs(task, mask).run_method("minimal", steps=MIN_BUDGET_STEP_COUNT)

    def _attack_negatives(self, task: AuditTask, job: NegativesJob, pairs: Attempts) -> None:
        image_indices, output_indices = task.mask.nonzero()
        gradients = pairs.compute_first_gradients(job.budget_index)
        logits, _, is_optimal = pairs.take_first_steps(gradients, job.budget_index)
        first_logits = logits[np.arange(len(pairs)), output_indices]
        step_counts = np.ones(len(pairs), np.intp)
        for image, gradient_budget in enumerate(job.gradient_budgets[task.rows]):
            rows = np.flatnonzero((image_indices == image) & ~is_optimal)
            outputs = output_indices[rows]
            step_counts[rows] = allocate_steps(
                job.breakpoints,
                outputs,
                task.clean_logits[image, outputs],
                first_logits[rows],
                task.findings.worst_logits[image, job.budget_index, outputs],
                job.log_gain_ratio,
                gradient_budget // job.step_factor,
            )
        step_counts[step_counts > 1] *= job.step_factor
        pairs.continue_steps(gradients, job.budget_index, step_counts)

    def _check_gradients(self, task: AuditTask) -> None:
        image_indices, output_indices = task.mask.nonzero()
        device = self._runner.model.device
        source = self._runner.gradients.get_source(self.gradient_plan, task.first_image)
        assert source

        def check_batch(rows: Rows) -> Tensor:
            images = task.images[torch.from_numpy(image_indices[rows])].to(device) / 255
            seeds = [task.seeds[index] for index in image_indices[rows]]
            outputs = torch.from_numpy(output_indices[rows]).to(device)
            return source.check.find_useless_gradients(images, seeds, outputs).cpu()

        results = self._runner.map_batches(check_batch, np.arange(len(image_indices)))
        task.findings.masked[task.mask] |= torch.cat(results).numpy()
