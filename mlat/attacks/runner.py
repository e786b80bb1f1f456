"""Run attack plans on the batches of one model."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import takewhile
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from mlat.attacks.adaptive_options import DEFAULT_FALLBACK_QUERY_COUNT
from mlat.attacks.context import AttackContext, Batch
from mlat.attacks.evaluator import Evaluator
from mlat.attacks.gradient_check import find_unresponsive_failures
from mlat.attacks.gradient_provider import GradientProvider
from mlat.attacks.infeasibility import InfeasibilityProver
from mlat.attacks.norms import NORMS
from mlat.attacks.planning import AttackPlan, plan_query_fallback
from mlat.attacks.prior import create_head, iterate_examples
from mlat.attacks.sensitivity import create_context_with_sensitivities
from mlat.attacks.stochastic import AveragingContext, ScreeningEvaluator, confirm_successes
from mlat.errors import MlatError
from mlat.goals.criteria import DisjunctiveCriterion, TargetVector
from mlat.models.base import Model, count_model_workers
from mlat.models.stochastic_model import get_stochastic_model
from mlat.runtime.batching import BatchPadder, OutOfMemoryRetry, choose_batch_size, split_batches
from mlat.runtime.parallel import map_parallel
from mlat.runtime.precision import disable_reduced_precision
from mlat.runtime.retry import ModelCallError
from mlat.typing import Rows

JACOBIAN_BATCH_DIVISOR = 4

Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass(frozen=True)
class BatchResult:
    """The result of a batch, with one row per image. docs/files.md describes each tensor.

    `error` is set if the model stopped answering queries. Only the successes are then final.
    """

    delta: Tensor
    logits: Tensor
    success: Tensor
    flipped: Tensor
    gradients: Tensor
    stalled: Tensor
    masked: Tensor
    unreachable: Tensor
    queries: Tensor
    hold_rate: Tensor
    error: ModelCallError | None = None

    @property
    def columns(self) -> dict[str, Tensor]:
        return {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}


@dataclass(frozen=True)
class BatchTask:
    """One batch of a job. Backends and the gradient check are verified on its `first_image`.

    Without `confirms_successes`, a stochastic model is attacked by its majority prediction alone.
    """

    plan: AttackPlan
    first_image: Batch
    rows: Rows
    batch: Batch
    checks_gradients: bool = True
    prior_heads: Sequence[Tensor] = ()
    confirms_successes: bool = True


Worker = Callable[[BatchTask], tuple[Rows, BatchResult]]


def _concatenate_results(results: Sequence[BatchResult]) -> BatchResult:
    columns = {
        name: torch.cat([item.columns[name] for item in results]) for name in results[0].columns
    }
    return BatchResult(**columns, error=next((item.error for item in results if item.error), None))


def _select_successes(rows: Rows, result: BatchResult) -> tuple[Rows, BatchResult]:
    columns = {name: column[result.success] for name, column in result.columns.items()}
    return rows[result.success.numpy()], BatchResult(**columns, error=result.error)


class AttackRunner:
    """Splits a job into batches, attacks them, and checks their failures.

    Args:
        model: The attacked model, which alone decides success.
        surrogates: Models whose gradients are averaged with its own, or which are a prior.
        precision: fp32, bf16, int8 or auto.
        backend: One of `BACKEND_NAMES`.
        batch_size: Images per batch, or None to select it by device.
    """

    def __init__(
        self,
        model: Model,
        surrogates: Sequence[Model] = (),
        *,
        precision: str = "auto",
        backend: str = "auto",
        batch_size: int | None = None,
    ) -> None:
        self.model = model
        self.surrogates = surrogates
        self.gradients = GradientProvider(model, surrogates, precision, backend)
        self.worker_count = min(map(count_model_workers, [model, *surrogates]))
        self._has_fixed_batch_size = batch_size is not None
        self.batch_size = choose_batch_size(
            batch_size, model.card.size, model.device, self.worker_count
        )
        self._compute_logits = partial(BatchPadder().run_padded, model.compute_logits)
        self._retry = OutOfMemoryRetry()
        self._stochastic = get_stochastic_model(model)

    @cached_property
    def _prover(self) -> InfeasibilityProver:
        return InfeasibilityProver(self.model)

    def _create_context(self, task: BatchTask, batch: Batch) -> AttackContext:
        config = task.plan.config
        evaluator = Evaluator(self._compute_logits, NORMS[config.norm], config.eps, config.quantize)
        if self._stochastic and task.confirms_successes:
            evaluator = ScreeningEvaluator(
                **vars(evaluator), compute_draws=self._stochastic.compute_draws
            )
        backend = self.gradients.get_backend(task.plan, task.first_image)
        prior = None
        if task.prior_heads:
            prior = self.gradients.get_prior(task.plan, task.first_image, task.prior_heads)
        arguments = batch, config, evaluator, backend, 1 + len(self.surrogates), prior
        draw_count = self.gradients.get_draw_count(task.plan)
        if draw_count > 1 or self._stochastic:
            return AveragingContext(*arguments, draw_count=draw_count)
        return AttackContext(*arguments)

    def create_context(self, task: BatchTask) -> AttackContext:
        """Return a context for the task's whole batch, for a caller with its own attack loop."""
        return self._create_context(task, task.batch.select_rows(slice(None), self.model.device))

    def map_batches(self, function: Callable[[Rows], Result], rows: Rows) -> list[Result]:
        """Apply `function` to `rows` in batches, which shrink if memory runs out."""

        def process_parts(batch: Rows, parts: list[slice]) -> list[Result]:
            return [function(batch[part]) for part in parts]

        results: list[Result] = []
        for batch in np.array_split(rows, -(-len(rows) // self.batch_size)):
            results += self._retry(partial(process_parts, batch), len(batch))
        return results

    def map_tasks(
        self,
        function: Callable[[Task], Result],
        tasks: Iterable[Task],
        remote_workers: Sequence[Callable[[Task], Result]] = (),
    ) -> Generator[Result, None, None]:
        """Run `tasks` on the model's workers, and yield the results as they are finished."""
        return map_parallel(
            function, tasks, self.worker_count, remote_workers=remote_workers, ordered=False
        )

    def _attack_rows(self, task: BatchTask, rows: slice) -> BatchResult:
        spec, config = task.plan.spec, task.plan.config
        batch = task.batch.select_rows(rows, self.model.device)
        if "target_vector" in spec.requires and not isinstance(batch.criterion, TargetVector):
            raise MlatError(f"{spec.name} needs a goal with a target for each label.")
        if isinstance(batch.criterion, DisjunctiveCriterion) and "gradients" in spec.requires:
            create_context = partial(self._create_context, task)
            context = create_context_with_sensitivities(batch, batch.criterion, create_context)
        else:
            context = self._create_context(task, batch)
        is_unreachable = torch.zeros(len(context), dtype=torch.bool)
        if spec.skips_unreachable:
            is_unreachable = self._prover.find_unreachable_goals(
                task.batch.criterion.select_rows(rows)
            )
            context.remove_finished(is_unreachable.to(self.model.device), None)
        model_error = None
        try:
            if len(context):
                with disable_reduced_precision(self.model.device):
                    spec.load_function()(context, config)
        except ModelCallError as error:
            if not spec.is_query_attack:  # A success of another method may not be its last.
                raise
            model_error = error
        record = context.record
        hold_rate = torch.full_like(record.success, torch.nan, dtype=torch.float32)
        if self._stochastic and task.confirms_successes:
            hold_rate = confirm_successes(self._stochastic.compute_draws, batch, record)
        masked = torch.zeros_like(record.success)
        # With eps 0, no gradient could have succeeded.
        if spec.is_query_attack and config.eps != 0:
            masked = find_unresponsive_failures(batch, record)
        elif "gradients" in spec.requires and task.checks_gradients and config.eps != 0:
            check = self.gradients.get_check(task.plan, task.first_image)
            masked = check.find_masked_failures(batch, record, task.first_image)
        result = BatchResult(
            delta=record.delta.cpu(),
            logits=record.logits.cpu(),
            success=record.success.cpu(),
            flipped=batch.criterion.is_flipped(record.logits).cpu(),
            gradients=record.gradient_count.cpu(),
            stalled=record.stalled_count.cpu(),
            masked=masked.cpu(),
            unreachable=torch.zeros(len(masked), dtype=torch.bool),
            queries=record.query_count.cpu(),
            hold_rate=hold_rate.cpu(),
            error=model_error,
        )
        needs_queries = ~result.success if config.adaptive.query_fallback else result.masked
        if (
            self.gradients.allows_fallback(task.plan)
            and (needs_queries := needs_queries & ~is_unreachable).any()
        ):
            indices = torch.arange(len(task.rows))[rows][needs_queries]
            return self._continue_with_queries(task, indices, result, needs_queries)
        return result

    def _continue_with_queries(
        self, task: BatchTask, indices: Tensor, result: BatchResult, mask: Tensor
    ) -> BatchResult:
        """Attack the task's `indices`, which are the rows `mask` of `result`, and merge successes.

        A failure stays masked, since a limited query attack is no evidence of robustness.
        """
        plan = plan_query_fallback(task.plan, DEFAULT_FALLBACK_QUERY_COUNT)
        batch = task.batch.select_indices(indices)
        fallback = self._attack_rows(
            replace(task, plan=plan, rows=task.rows[indices.numpy()], batch=batch), slice(None)
        )
        result.queries[mask] = fallback.queries
        rows = mask.nonzero()[:, 0][fallback.success]
        for name in ("delta", "logits", "success", "flipped", "masked", "hold_rate"):
            result.columns[name][rows] = fallback.columns[name][fallback.success]
        return replace(result, error=fallback.error)

    def attack_batch(self, task: BatchTask) -> tuple[Rows, BatchResult]:
        """Return the task's rows and its result, on the CPU, before infeasibility proofs."""
        results = self._retry(
            lambda parts: [self._attack_rows(task, part) for part in parts], len(task.rows)
        )
        return task.rows, results[0] if len(results) == 1 else _concatenate_results(results)

    def _mark_unreachable_goals(self, batch: Batch, result: BatchResult) -> None:
        if (has_failed := ~result.success).any():
            criterion = batch.criterion.select_rows(has_failed)
            result.unreachable[has_failed] = self._prover.find_unreachable_goals(criterion)
            result.masked[result.unreachable] = False

    def _get_batch_size(self, plan: AttackPlan, row_count: int, remote_count: int) -> int:
        if self._has_fixed_batch_size:
            return self.batch_size
        divisor = JACOBIAN_BATCH_DIVISOR if "jacobian" in plan.spec.requires else 1
        rows_per_worker = row_count // (self.worker_count + remote_count)
        return max(1, min(self.batch_size // divisor, rows_per_worker))

    def iterate_results(
        self,
        plan: AttackPlan,
        rows: Rows,
        row_count: int,
        read_batch: Callable[[Rows], Batch],
        *,
        first_image: Batch | None = None,
        remote_workers: Sequence[Worker] = (),
        overlap_io: bool = False,
    ) -> Generator[tuple[Rows, BatchResult], None, None]:
        """Attack `rows`, and yield each batch's rows and result as soon as it is finished.

        If the model stops answering queries, the images that have succeeded are yielded first, and
        then its error is raised.

        Args:
            plan: The method and its configuration.
            rows: The ascending indices of the images that are left to attack.
            row_count: The size of the whole job, so that resuming does not change the batches.
            read_batch: Returns the images of some rows, with their criterion on the CPU.
            first_image: See `BatchTask`. By default, row 0.
            remote_workers: `attack_batch` in other processes.
            overlap_io: Attack on another thread even with one worker, while the caller writes.
        """
        if not len(rows):
            return
        first_image = first_image or read_batch(np.arange(1))
        plan = self.gradients.resolve_plan(plan, first_image)
        self.gradients.get_backend(plan, first_image)  # Before the workers could race to build it.
        batch_size = self._get_batch_size(plan, row_count, len(remote_workers))
        worker_count = min(self.worker_count, -(-row_count // batch_size))
        in_flight: dict[int, Batch] = {}
        errors: list[ModelCallError] = []
        create_task = partial(
            BatchTask,
            plan,
            first_image,
            prior_heads=[
                create_head(self.model, item, iterate_examples(read_batch, row_count, batch_size))
                for item in (self.surrogates if "prior" in plan.spec.requires else ())
            ],
        )
        tasks = (
            create_task(part, in_flight.setdefault(part[0], read_batch(part)))
            for part in takewhile(lambda _: not errors, split_batches(rows, batch_size))
        )
        if worker_count > 1 or remote_workers or overlap_io:
            results = map_parallel(
                self.attack_batch, tasks, worker_count, remote_workers=remote_workers, ordered=False
            )
        else:  # Inline, so that the caller's CUDA stream and other thread-local state apply.
            results = (self.attack_batch(task) for task in tasks)
        with closing(results):
            for finished_rows, result in results:
                # Proofs run on this thread, so that a GPU does not wait for them.
                self._mark_unreachable_goals(in_flight.pop(finished_rows[0]), result)
                if not result.error:
                    yield finished_rows, result
                    continue
                errors.append(result.error)
                if result.success.any():
                    yield _select_successes(finished_rows, result)
        if errors:
            raise errors[0]
