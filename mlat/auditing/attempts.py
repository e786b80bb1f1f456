"""Run attacks on the pairs or images of an audit task, and record their findings."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from mlat.attacks.context import AttackContext, Batch
from mlat.attacks.norms import LINF, NORMS
from mlat.attacks.planning import AttackOptions, AttackPlan, plan_attacks
from mlat.attacks.runner import AttackRunner, BatchResult, BatchTask
from mlat.auditing.ascent import (
    Objective,
    compute_first_step,
    compute_joint_objective,
    compute_pair_objective,
    run_ascent,
)
from mlat.auditing.query_attacks import FALLBACK_QUERY_COUNT, UnboundedTarget, compute_cross_entropy
from mlat.auditing.settings import AuditSettings
from mlat.auditing.tasks import (
    AuditTask,
)
from mlat.data.label_matrix import IGNORED
from mlat.goals.criteria import TargetVector
from mlat.runtime.precision import disable_reduced_precision
from mlat.typing import BoolArray, FloatArray, Rows

SECANT_OVERSHOOT = 1.003
# A first step whose gain is within this fraction of the linear prediction is already optimal.
LINEARITY_TOLERANCE = 2e-3


def create_plan(settings: AuditSettings, method: str, **options: Any) -> AttackPlan:
    """Return the plan of a registered `method`, in the audit's norm and with its gradient."""
    (plan,) = plan_attacks(method, AttackOptions(norm=settings.norm, **options))
    if plan.spec.is_query_attack:
        return plan
    # Every method uses the gradient of `auto`. The schedule decides what is attacked with queries.
    spec = replace(plan.spec, requires=(*plan.spec.requires, "adaptive"))
    adaptive = replace(settings.adaptive, query_fallback=False)
    return AttackPlan(spec, replace(plan.config, adaptive=adaptive))


class FirstSteps(NamedTuple):
    """Each row's logits, its gain over the gradient's prediction, and whether it is optimal."""

    logits: FloatArray
    linearities: FloatArray
    is_optimal: BoolArray


def _compute_linearity(context: AttackContext, logits: Tensor, predicted_gain: Tensor) -> Tensor:
    margins = context.criterion.compute_margins(logits)
    return (margins.amin(1) - context.compute_clean_margins().amin(1)) / predicted_gain


class Attempts:
    """Attacks on images of a task: one row for each pair or, for a joint attack, each image."""

    def __init__(
        self,
        runner: AttackRunner,
        settings: AuditSettings,
        task: AuditTask,
        image_indices: Rows,
        output_indices: Rows | None,
    ) -> None:
        self._runner = runner
        self._settings = settings
        self._task = task
        self.image_indices = image_indices
        self.output_indices = output_indices
        self._compute_objective: Objective = (
            compute_joint_objective if output_indices is None else compute_pair_objective
        )

    def __len__(self) -> int:
        return len(self.image_indices)

    def _create_batch(self, rows: Rows) -> Batch:
        task = self._task
        images = self.image_indices[rows]
        constrained = task.ground_truth[images] != IGNORED
        seeds = [task.seeds[index] for index in images]
        if self.output_indices is not None:
            outputs = self.output_indices[rows]
            constrained = np.arange(constrained.shape[1]) == outputs[:, None]
            seeds = [seed ^ int(output) for seed, output in zip(seeds, outputs, strict=True)]
        mask = torch.from_numpy(constrained)
        target = torch.from_numpy(task.ground_truth[images] <= 0)
        criterion = TargetVector(target, mask, mask, self._runner.model.threshold_logits.cpu())
        clean_logits = torch.from_numpy(task.clean_logits[images])
        return Batch(task.images[torch.from_numpy(images)], clean_logits, criterion, seeds)

    def _create_task(self, plan: AttackPlan, rows: Rows) -> BatchTask:
        batch = self._create_batch(rows)
        return BatchTask(
            plan,
            self._task.first_image,
            rows,
            batch,
            checks_gradients=False,
            confirms_successes=False,
        )

    def _map_contexts(
        self, function: Callable[[AttackContext, Rows], Tensor], rows: Rows, budget_index: int
    ) -> Tensor:
        """Concatenate `function(context, batch_rows)` over batches of `rows`."""
        plan = create_plan(self._settings, "auto", eps=self._settings.budgets[budget_index])

        def process_batch(batch_rows: Rows) -> Tensor:
            context = self._runner.create_context(self._create_task(plan, batch_rows))
            with disable_reduced_precision(self._runner.model.device):
                result = function(context, batch_rows)
            counts = context.record.gradient_count.cpu().numpy()
            np.add.at(self._task.findings.gradients, self.image_indices[batch_rows], counts)
            return result

        return torch.cat(self._runner.map_batches(process_batch, rows))

    def _record_logits(self, rows: Rows, budget_indices: Rows | int, logits: Tensor) -> None:
        """Every label's logit counts, from the budget that holds the perturbation upward."""
        task = self._task
        budget_indices = np.broadcast_to(budget_indices, len(rows))
        for image, index, values in zip(
            self.image_indices[rows], budget_indices, logits.cpu().numpy(), strict=True
        ):
            worst = task.findings.worst_logits[image, index:]
            is_positive = task.ground_truth[image] > 0
            worst[:] = np.where(is_positive, np.fmin(worst, values), np.fmax(worst, values))
            if len(worst):  # A NaN logit within a budget is no evidence of robustness.
                is_known = task.ground_truth[image] != IGNORED
                task.findings.masked[image] |= np.isnan(values) & is_known

    def _record_step_counts(self, rows: Rows, budget_index: int, step_counts: Rows | int) -> None:
        if self.output_indices is not None:
            pairs: Any = (self.image_indices[rows], budget_index, self.output_indices[rows])
            np.maximum.at(self._task.findings.step_counts, pairs, step_counts)

    def compute_first_gradients(self, budget_index: int) -> Tensor:
        """Return the gradients at the clean images, (rows, values), for `budget_index` up."""

        def compute_gradient(context: AttackContext, rows: Rows) -> Tensor:
            _, vjp = context.linearize(
                torch.zeros_like(context.images),
                relu_smoothing=self._task.relu_smoothings[budget_index],
            )
            gradient = vjp(self._compute_objective(context.compute_clean_margins())[1])
            if self.output_indices is not None:
                is_stalled = context.record.stalled_count.cpu().numpy() > 0
                pairs = self.image_indices[rows], self.output_indices[rows]
                self._task.findings.masked[pairs] |= is_stalled
            return gradient

        return self._map_contexts(compute_gradient, np.arange(len(self)), 0)

    def take_first_steps(self, gradients: Tensor, budget_index: int) -> FirstSteps:
        """Take one step along `gradients`, to the boundary of the budget."""
        eps = self._settings.budgets[budget_index]
        linearities, is_optimal = np.zeros(len(self)), np.zeros(len(self), bool)

        def evaluate_step(context: AttackContext, rows: Rows) -> Tensor:
            gradient = gradients[torch.from_numpy(rows)]
            delta = compute_first_step(context, gradient, eps)
            logits = context.compute_logits(delta)
            # In L2, a step that the pixel range has clipped can be improved.
            ideal = delta if context.norm is LINF else eps * context.norm.normalize(gradient)
            predicted = (gradient * ideal).sum(1)
            linearity = _compute_linearity(context, logits, predicted)
            is_linear = (linearity - 1).abs() <= LINEARITY_TOLERANCE
            if is_linear.any():  # One point can match by chance.
                half_logits = logits.clone()
                half_logits[is_linear] = context.compute_logits(delta / 2, is_linear)
                half_linearity = _compute_linearity(context, half_logits, predicted / 2)
                is_linear &= (half_linearity - 1).abs() <= LINEARITY_TOLERANCE
            linearities[rows], is_optimal[rows] = linearity.cpu().numpy(), is_linear.cpu().numpy()
            return logits

        rows = np.arange(len(self))
        logits = self._map_contexts(evaluate_step, rows, budget_index)
        self._record_logits(rows, budget_index, logits)
        self._record_step_counts(rows, budget_index, 1)
        return FirstSteps(logits.cpu().numpy(), linearities, is_optimal)

    def continue_steps(
        self, gradients: Tensor, budget_index: int, step_counts: Rows, *, early_stop: bool = False
    ) -> tuple[Rows, Tensor]:
        """Attack the rows that have more than one step, and return them with their logits."""
        # Sorted, so that the images of a batch finish together.
        rows = np.argsort(-step_counts, kind="stable")[: np.count_nonzero(step_counts > 1)]
        if not len(rows):
            return rows, torch.zeros(0, self._task.mask.shape[1])
        eps = self._settings.budgets[budget_index]

        def run_batch(context: AttackContext, batch_rows: Rows) -> Tensor:
            gradient = gradients[torch.from_numpy(batch_rows)]
            counts = torch.from_numpy(step_counts[batch_rows])
            return run_ascent(
                context,
                self._compute_objective,
                gradient,
                counts,
                eps,
                relu_smoothing=self._task.relu_smoothings[budget_index],
                early_stop=early_stop,
            )

        logits = self._map_contexts(run_batch, rows, budget_index)
        self._record_logits(rows, budget_index, logits)
        if not early_stop:  # The convergence check takes a step count as an attempt at the optimum.
            self._record_step_counts(rows, budget_index, step_counts[rows])
        return rows, logits.cpu()

    def _record_method_result(
        self, rows: Rows, delta: Tensor, logits: Tensor, is_success: Tensor
    ) -> None:
        """`delta` is in 0-255 units, and the other tensors are the evaluator's results for it."""
        assert self.output_indices is not None
        min_budgets = self._task.findings.min_budgets
        norms = NORMS[self._settings.norm].compute(delta.flatten(1).double())[:, 0].numpy() / 255
        budget_indices = np.searchsorted(self._settings.budgets, norms * (1 - 1e-12))
        self._record_logits(rows, budget_indices, logits)
        pairs = self.image_indices[rows], self.output_indices[rows]
        min_budgets[pairs] = np.minimum(min_budgets[pairs], np.where(is_success, norms, np.inf))

    def _shrink_perturbations(self, task: BatchTask, result: BatchResult) -> None:
        """Scale each success back to where the secant of its margin crosses zero."""
        context = self._runner.create_context(task)
        device = self._runner.model.device
        violation = -context.compute_clean_margins().amin(1, keepdim=True)
        margin = context.criterion.compute_margins(result.logits.to(device)).amin(1, keepdim=True)
        scale = (SECANT_OVERSHOOT * violation / (violation + margin)).nan_to_num(1).clamp(0, 1)
        context.record_final(scale * context.flatten(result.delta.to(device).float()) / 255)
        record = context.record
        self._record_method_result(
            task.rows, record.delta.cpu(), record.logits, record.success.cpu()
        )

    def run_method(self, method: str, **options: Any) -> None:
        """Attack each pair with a registered method, and record its smallest success."""
        plan = create_plan(self._settings, method, **options)

        def attack_batch(rows: Rows) -> None:
            task = self._create_task(plan, rows)
            _, result = self._runner.attack_batch(task)
            self._record_method_result(rows, result.delta, result.logits, result.success)
            np.add.at(self._task.findings.gradients, self.image_indices[rows], result.gradients)
            if plan.spec.is_minimum_norm:
                self._shrink_perturbations(task, result)

        self._runner.map_batches(attack_batch, np.arange(len(self)))

    def run_query_fallback(self, budget_index: int) -> None:
        """Attack each pair with queries. An image's best result also serves as its joint attack."""
        eps = self._settings.budgets[budget_index]
        plan = create_plan(self._settings, "query", eps=eps, queries=FALLBACK_QUERY_COUNT)
        joint_logits, ground_truth = self._task.findings.joint_logits, self._task.ground_truth

        def attack_batch(rows: Rows) -> None:
            task = self._create_task(plan, rows)
            batch = replace(task.batch, criterion=UnboundedTarget(**vars(task.batch.criterion)))
            _, result = self._runner.attack_batch(replace(task, batch=batch))
            if result.error:
                raise result.error
            is_success = task.batch.criterion.is_satisfied(result.logits)
            self._record_method_result(rows, result.delta, result.logits, is_success)
            for image, logits in zip(self.image_indices[rows], result.logits.numpy(), strict=True):
                loss = compute_cross_entropy(logits, ground_truth[image])
                for stored in joint_logits[image, budget_index:]:
                    if loss > compute_cross_entropy(stored, ground_truth[image]):
                        stored[:] = logits

        self._runner.map_batches(attack_batch, np.arange(len(self)))
