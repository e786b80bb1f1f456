"""Distribute the batches of a stage to the other ranks of a torchrun job."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, wraps
from typing import Any, ParamSpec, TypeVar

from mlat.attacks.planning import AttackPlan
from mlat.attacks.runner import AttackRunner, BatchResult, BatchTask
from mlat.auditing.settings import AuditSettings
from mlat.auditing.tasks import AuditTask, Findings
from mlat.auditing.worker import AuditWorker
from mlat.errors import MlatError
from mlat.models.base import Model
from mlat.models.loaders.registry import ModelSource, find_model
from mlat.runtime.devices import choose_device
from mlat.runtime.distributed import SINGLE_PROCESS, DistributedContext
from mlat.typing import Rows

Parameters = ParamSpec("Parameters")
Task = TypeVar("Task")
Result = TypeVar("Result")


@dataclass(frozen=True)
class ModelReference:
    """What another process needs to load the same model."""

    source: ModelSource
    fingerprint: str
    device_type: str


def create_model_reference(model: Model) -> ModelReference:
    """Return a picklable reference to `model`, which must come from a file or an import string."""
    card = model.card
    if model.path:
        source = ModelSource(model.path.resolve(), thresholds=card.thresholds)
    else:
        source = ModelSource(
            model.name, card.labels, card.size, card.thresholds, preprocessing=card.preprocessing
        )
        if not source.is_code:
            raise MlatError(
                f"Other processes can't load the in-memory model {model.name}. Pass `model` as a "
                "model file or as package.module:function."
            )
    return ModelReference(source, model.fingerprint, model.device.type)


@dataclass(frozen=True)
class _RunnerReference:
    models: tuple[ModelReference, ...]
    precision: str
    backend: str


class Worker:
    """The state of a rank other than 0. It caches only the models of the current job."""

    def __init__(self) -> None:
        self._models: dict[ModelReference, Model] = {}
        self._runners: dict[_RunnerReference, AttackRunner] = {}

    def _load_models(self, references: tuple[ModelReference, ...]) -> list[Model]:
        self._models = {key: model for key, model in self._models.items() if key in references}
        for reference in references:
            if reference in self._models:
                continue
            device = choose_device(reference.device_type)
            if (model := find_model(reference.source, device, reference.fingerprint)) is None:
                raise MlatError(
                    f"{reference.source.source} differs between the machines. Copy it to each one."
                )
            self._models[reference] = model
        return [self._models[reference] for reference in references]

    def apply_model(
        self, function: Callable[[Model, Task], Result], reference: ModelReference, task: Task
    ) -> Result:
        """Return `function(model, task)` for the referenced model."""
        return function(self._load_models((reference,))[0], task)

    def attack_batch(
        self, reference: _RunnerReference, method_digest: str, task: BatchTask
    ) -> tuple[Rows, BatchResult]:
        """Attack one batch. Unpickling `task` has imported an external method's module."""
        spec = task.plan.spec
        if spec.compute_source_digest(includes_mutable=False) != method_digest:
            raise MlatError(
                f"The method {spec.name} differs between the machines. Copy it to all of them."
            )
        return self._get_runner(reference).attack_batch(task)

    def run_audit_task(
        self, reference: _RunnerReference, settings: AuditSettings, task: AuditTask
    ) -> tuple[Rows, Findings]:
        return AuditWorker(self._get_runner(reference), settings).run_task(task)

    def _get_runner(self, reference: _RunnerReference) -> AttackRunner:
        if reference not in self._runners:
            self._runners.clear()
            model, *surrogates = self._load_models(reference.models)
            self._runners[reference] = AttackRunner(
                model, surrogates, precision=reference.precision, backend=reference.backend
            )
        return self._runners[reference]


def coordinate_ranks(stage: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a stage with a `distributed` keyword: rank 0 runs it, and the others are workers."""

    @wraps(stage)
    def run_stage(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        def run_coordinator(context: DistributedContext) -> Result:
            kwargs["distributed"] = context
            return stage(*args, **kwargs)

        distributed: Any = kwargs.get("distributed", SINGLE_PROCESS)
        result: Result = distributed.run_on_rank_zero(run_coordinator, Worker())
        return result

    return run_stage


def create_model_workers(
    distributed: DistributedContext, function: Callable[[Model, Task], Result], model: Model
) -> list[Callable[[Task], Result]]:
    """Return one callable per other rank, which computes `function(model, task)` on that rank."""
    return [
        partial(
            distributed.call_worker,
            rank,
            Worker.apply_model,
            function,
            create_model_reference(model),
        )
        for rank in range(1, distributed.world_size)
    ]


def create_attack_workers(
    distributed: DistributedContext, runner: AttackRunner, plan: AttackPlan
) -> list[Callable[[BatchTask], tuple[Rows, BatchResult]]]:
    """Return one callable per other rank, which runs `runner.attack_batch` on that rank."""
    if distributed.world_size == 1:
        return []
    models = tuple(map(create_model_reference, (runner.model, *runner.surrogates)))
    reference = _RunnerReference(
        models, runner.gradients.get_requested_precision(plan), runner.gradients.backend_name
    )
    method_digest = plan.spec.compute_source_digest(includes_mutable=False)
    return [
        partial(distributed.call_worker, rank, Worker.attack_batch, reference, method_digest)
        for rank in range(1, distributed.world_size)
    ]


def create_audit_workers(
    distributed: DistributedContext, runner: AttackRunner, settings: AuditSettings
) -> list[Callable[[AuditTask], tuple[Rows, Findings]]]:
    """Return one callable per other rank, which runs an audit task on that rank."""
    if distributed.world_size == 1:
        return []
    models = (create_model_reference(runner.model),)
    reference = _RunnerReference(models, runner.gradients.precision, runner.gradients.backend_name)
    return [
        partial(distributed.call_worker, rank, Worker.run_audit_task, reference, settings)
        for rank in range(1, distributed.world_size)
    ]
