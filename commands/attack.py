"""`mlat attack`."""

from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from mlat.attacks.config import NORM_NAMES
from mlat.attacks.planning import AttackOptions, plan_attacks
from mlat.attacks.registry import DEFAULT_METHOD, list_attacks
from mlat.data.source import DataSource
from mlat.errors import MlatError
from mlat.gradients.names import BACKEND_NAMES

from .console import TERMINAL
from .options import common
from .options.data import add_data_options
from .options.parsing import (
    parse_method_options,
    parse_model_source,
    parse_model_sources,
    parse_number,
    parse_numbers,
    split_list,
)
from .options.targets import TargetOptions, add_target_options
from .pipes import get_input_files, has_piped_targets, print_paths
from .torchrun import get_distributed_context


@add_data_options
@add_target_options
def attack(
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[TARGETS]...",
            help="Targets files, or - for a pipe. Without any, it draws its own.",
        ),
    ] = None,
    *,
    method: Annotated[
        str, Option(metavar="A,B", help=f"{', '.join(list_attacks())}, or package.module:function.")
    ] = DEFAULT_METHOD,
    option: Annotated[
        list[str] | None,
        Option(metavar="NAME=VALUE", help="A method's own option. Repeatable."),
    ] = None,
    eps: Annotated[
        str | None, Option(metavar="E,...", help="The budget, for pixels in [0, 1]; 8/255 works.")
    ] = None,
    steps: Annotated[int | None, Option(metavar="N", help="Iterations.")] = None,
    queries: Annotated[
        int | None, Option(metavar="N", help="For a query attack: model evaluations per image.")
    ] = None,
    step_size: Annotated[str | None, Option(metavar="E", help="The norm of one step.")] = None,
    norm: Annotated[
        str | None,
        Option(metavar="NAME", help=f"{', '.join(NORM_NAMES)}, where a method has several."),
    ] = None,
    early_stop: Annotated[
        bool, Option("--early-stop", help="Keep each image's first success, not its last iterate.")
    ] = False,
    quantize: Annotated[
        bool, Option("--quantize", help="Attack the 8-bit image itself, so that a PNG keeps it.")
    ] = False,
    diversity: Annotated[
        bool, Option("--diversity", help="For transfer: stretch and shift the image at each step.")
    ] = False,
    smoothing: Annotated[
        float, Option(metavar="PIXELS", help="For transfer: blur each gradient this much.")
    ] = 0.0,
    surrogate: Annotated[
        list[str] | None,
        Option(
            metavar="MODEL",
            help="Follow this model's gradients too, for transfer or to guide query. Repeatable.",
        ),
    ] = None,
    straight_through: common.StraightThrough = None,
    eot_draws: common.EotDraws = None,
    query_fallback: common.QueryFallback = None,
    target_options: TargetOptions,
    precision: common.GradientPrecision = "auto",
    backend: Annotated[
        str, Option(metavar="NAME", help=f"The gradient backend: {', '.join(BACKEND_NAMES)}.")
    ] = "auto",
    device: common.Device = "auto",
    batch_size: common.BatchSize = None,
    output: common.OutputPath = None,
    force: common.Force = False,
    data_options: DataSource,
) -> None:
    """Attack images to remove or add labels. Each run is a file in runs/.

    adv.h5 points at the latest. The same command again reuses a finished run, and resumes a
    stopped one.

    \b
    mlat attack --method mim --type extreme
    mlat attack --method bim,pgd --eps 1/255,4/255 --early-stop --limit 100
    """
    attack_options = AttackOptions(
        eps=parse_numbers("--eps", eps),
        steps=steps,
        step_size=None if step_size is None else parse_number("--step-size", step_size),
        norm=norm and norm.lower(),
        early_stop=early_stop,
        quantize=quantize,
        diversity=diversity,
        smoothing=smoothing,
        queries=queries,
        straight_through=straight_through,
        eot_draws=eot_draws,
        query_fallback=query_fallback,
        method_options=parse_method_options(option or []),
    )
    methods = split_list(method)
    plan_attacks(methods, attack_options)  # Reports invalid options before the slow imports.
    has_sampling_options = (
        data_options != DataSource()
        or replace(target_options, model=None, model_output=None) != TargetOptions()
    )
    if files and has_sampling_options:
        raise MlatError(
            "Targets files already fix the images and goals. "
            "Give files or the options of `targets`, not both."
        )
    paths = get_input_files(files, allow_pipe=not has_sampling_options and not target_options.model)
    keywords = {} if paths else target_options.parse_keywords(data_options)

    # These imports take seconds, which gives an upstream `mlat targets` time to lock the pipe.
    from mlat.pipeline import attack as stage
    from mlat.pipeline.jobs import link_latest_run

    if not paths and not has_sampling_options and has_piped_targets():
        paths = get_input_files([Path("-")])
    if files and Path("-") not in files and has_piped_targets():
        TERMINAL.note("The targets on stdin are not attacked. Add - to the files to include them.")
    if paths:
        model = target_options.model
        keywords = {
            "model": None
            if model is None
            else parse_model_source(model, None, None, target_options.model_output)
        }

    def reject_piped_targets() -> None:
        if not paths and has_piped_targets():
            raise MlatError(
                "Targets were piped in, but these options draw other targets. Give the options to "
                "`mlat targets`, and - as the file here; or redirect stdin from /dev/null."
            )

    def publish_run(run: Path) -> None:
        # Only `mlat targets` locks the pipe, so another writer's data may arrive later.
        reject_piped_targets()
        link_latest_run(run)
        print_paths([run])

    reject_piped_targets()
    stage.attack(
        paths or None,
        **keywords,
        method=methods,
        **asdict(attack_options),
        surrogates=parse_model_sources(surrogate or [], None, None),
        precision=precision,
        backend=backend.lower(),
        device=device,
        batch_size=batch_size,
        output=output,
        force=force,
        watch=TERMINAL,
        on_run_finished=publish_run,
        distributed=get_distributed_context(),
    )
