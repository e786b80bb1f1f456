"""The attack stage: draw targets unless they are given, and write their runs."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mlat.arguments import to_list
from mlat.artifacts.default_paths import DEFAULT_MODEL
from mlat.artifacts.result_reader import read_result
from mlat.artifacts.result_search import find_result_files
from mlat.attacks.planning import AttackOptions, Method, check_surrogates_used, plan_attacks
from mlat.attacks.registry import DEFAULT_METHOD
from mlat.attacks.runner import AttackRunner
from mlat.data.source import DataLike, to_data_sources
from mlat.errors import MlatError, create_unknown_error, format_list
from mlat.gradients.names import BACKEND_NAMES
from mlat.models.base import Model
from mlat.models.loaders.arguments import Size
from mlat.models.loaders.registry import ModelLike, open_model, to_model_source
from mlat.pipeline.inputs import open_model_and_data, resolve_model
from mlat.pipeline.jobs import Job, is_single_file_output
from mlat.pipeline.run_staleness import RunSpec, check_targets_current
from mlat.pipeline.runs import plan_runs, write_runs
from mlat.pipeline.targets import SamplingOptions, create_goal_spec, draw_targets_for_model
from mlat.pipeline.workers import coordinate_ranks
from mlat.progress import Watcher, forward_notes
from mlat.runtime.devices import choose_device
from mlat.runtime.distributed import SINGLE_PROCESS, DistributedContext
from mlat.runtime.precision import choose_gradient_precision
from mlat.typing import PathLike


def _reject_sampling_options(**options: object) -> None:
    if names := [f"`{name}`" for name, value in options.items() if value is not None]:
        raise MlatError(
            f"Targets files already fix the images and goals. Remove {format_list(names)}, "
            "or the files."
        )


@coordinate_ranks
def attack(
    targets: PathLike | Sequence[PathLike] | None = None,
    *,
    model: ModelLike | None = None,
    data: DataLike | None = None,
    split: str | None = None,
    type: str | Sequence[str] | None = None,
    label: str | None = None,
    nodes: int | Sequence[int] | None = None,
    k: int | Sequence[int] | None = None,
    goal: str | Sequence[str] | None = None,
    eligible: str | None = None,
    limit: int | None = None,
    seed: int | None = None,
    labels: Sequence[str] | None = None,
    size: Size | None = None,
    model_output: str | None = None,
    method: Method | Sequence[Method] = DEFAULT_METHOD,
    eps: float | Sequence[float] | None = None,
    steps: int | None = None,
    step_size: float | None = None,
    norm: str | None = None,
    early_stop: bool = False,
    quantize: bool = False,
    diversity: bool = False,
    smoothing: float = 0.0,
    queries: int | None = None,
    straight_through: bool | None = None,
    eot_draws: int | None = None,
    query_fallback: bool | None = None,
    surrogates: ModelLike | Sequence[ModelLike] = (),
    method_options: Mapping[str, Any] | None = None,
    precision: str = "auto",
    backend: str = "auto",
    device: str = "auto",
    batch_size: int | None = None,
    output: PathLike | None = None,
    force: bool = False,
    watch: Watcher | None = None,
    on_run_finished: Callable[[Path], object] | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> list[Path]:
    """Write a run file per targets file, budget and method, and return the paths.

    A finished run is reused, and a partial one resumed.

    Args:
        targets: Targets files, or directories of them. If None, they are drawn into targets/ with
            the keywords from `model` to `model_output`, which `draw_targets` describes.
        model: With `targets`, needed only if the model has moved or is code.
        method: A name, a `package.module:function` string or a function; or several.
        eps: The budget for pixels in [0, 1], or several. None selects the method's default, as it
            does for `steps`, `step_size` and `norm`.
        steps: The number of iterations.
        step_size: The norm of one step.
        norm: linf, l2 or l1.
        early_stop: Whether to keep each image's first success.
        quantize: Whether to attack the 8-bit image.
        diversity: Whether to take gradients on randomly scaled and shifted images.
        smoothing: The deviation in pixels of a Gaussian blur on each gradient.
        queries: The limit on a query attack's model evaluations per image.
        straight_through: Whether to use a straight-through gradient. By default, `auto` does where
            the model hides its own.
        eot_draws: The draws of a stochastic model per gradient. 1 turns averaging off.
        query_fallback: Whether to attack failures again with queries. By default, `auto` does so
            for those that come from a useless gradient.
        surrogates: Models whose gradients are averaged with those of `model`, or which suggest
            directions to `query`.
        method_options: Values for the fields of a method's own options class.
        precision: fp32, bf16, int8 or auto, for gradients.
        backend: The gradient backend: auto, fused, unfused or autograd.
        device: auto, cpu, cuda or cuda:N.
        batch_size: Images per batch. By default, it depends on the device.
        output: An .h5 file or a directory. By default, runs/.
        force: Whether to replace existing files.
        watch: Receives notes and progress.
        on_run_finished: Receives the path of each run when it is finished.
        distributed: The context from `initialize_process_group`, under torchrun.
    """
    options = AttackOptions(
        eps=eps,
        steps=steps,
        step_size=step_size,
        norm=norm,
        early_stop=early_stop,
        quantize=quantize,
        diversity=diversity,
        smoothing=smoothing,
        queries=queries,
        straight_through=straight_through,
        eot_draws=eot_draws,
        query_fallback=query_fallback,
        method_options=method_options or {},
    )
    plans = plan_attacks(method, options)
    surrogates = to_list(surrogates)
    check_surrogates_used(plans, len(surrogates))
    if backend not in BACKEND_NAMES:
        raise create_unknown_error("backend", backend, BACKEND_NAMES)
    if targets is not None:
        _reject_sampling_options(
            data=data, split=split, type=type, label=label, nodes=nodes, k=k, goal=goal,
            eligible=eligible, limit=limit, seed=seed, labels=labels, size=size,
            model_output=model_output,
        )  # fmt: skip
    goal_spec = create_goal_spec(type, goal, label, nodes, eligible, k)
    sampling = SamplingOptions(to_data_sources(data), split, goal_spec, limit, seed or 0)
    is_single_file_output(output, len(goal_spec.list_combinations()) * len(plans))
    source = to_model_source(
        DEFAULT_MODEL if model is None else model,
        labels=labels,
        size=size,
        model_output=model_output,
    )

    with forward_notes(watch) as watch:
        choose_gradient_precision(precision, torch_device := choose_device(device))
        surrogate_models = [open_model(item, torch_device) for item in surrogates]
        models: dict[str, Model] = {}
        if targets is None:
            loaded, dataset = open_model_and_data(source, sampling.data, device)
            models[loaded.fingerprint] = loaded
            paths = draw_targets_for_model(
                loaded, dataset, sampling, None, batch_size=batch_size, force=force, watch=watch
            )
        else:
            paths = find_result_files(to_list(targets), ["targets"])

        explicit_source = None if model is None else source
        runners: dict[str, AttackRunner] = {}
        jobs: list[Job[RunSpec]] = []
        for path in paths:
            with read_result(path, "targets") as file:
                loaded = resolve_model(file, explicit_source, torch_device, models)
                if loaded.fingerprint not in runners:
                    runners[loaded.fingerprint] = AttackRunner(
                        loaded,
                        surrogate_models,
                        precision=precision,
                        backend=backend,
                        batch_size=batch_size,
                    )
                jobs += plan_runs(file, runners[loaded.fingerprint], plans)
        if targets is not None:
            check_targets_current([job.spec for job in jobs])
        return write_runs(
            jobs,
            output,
            force=force,
            watch=watch,
            distributed=distributed,
            on_run_finished=on_run_finished,
        )
