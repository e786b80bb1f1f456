"""`mlat audit`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from mlat.artifacts.default_paths import DEFAULT_MODEL
from mlat.auditing.settings import DEFAULT_BUDGETS, DEFAULT_LIMIT, resolve_settings
from mlat.data.source import DataSource
from mlat.seeding import MAX_SEED

from .console import TERMINAL, create_console, print_json, print_tables
from .options import common
from .options.data import add_data_options
from .options.parsing import parse_data_sources, parse_model_sources, parse_numbers
from .options.preprocessing import add_preprocessing_options
from .pipes import print_paths
from .torchrun import get_distributed_context


@add_data_options
@add_preprocessing_options
def audit(
    *,
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A model file, or package.module:function. Repeat it to compare models. "
            "[default: model.safetensors]",
        ),
    ] = None,
    data: common.Data = None,
    split: common.Split = None,
    limit: Annotated[int, Option(metavar="N", help="Images to sample.")] = DEFAULT_LIMIT,
    seed: Annotated[
        int, Option(metavar="N", min=0, max=MAX_SEED, help="Seeds the sample and the attacks.")
    ] = 0,
    norm: Annotated[str, Option(metavar="NAME", help=f"{' or '.join(DEFAULT_BUDGETS)}.")] = "linf",
    eps: Annotated[
        str | None,
        Option(
            metavar="E,...",
            help="Budgets, for pixels in [0, 1]. "
            "[default: 1/255,2/255,4/255 in linf; 0.25,0.5,1 in l2]",
        ),
    ] = None,
    straight_through: common.StraightThrough = None,
    eot_draws: common.EotDraws = None,
    query_fallback: common.QueryFallback = None,
    labels: common.Labels = None,
    size: common.Size = None,
    model_output: common.ModelOutput = None,
    precision: common.GradientPrecision = "auto",
    device: common.Device = "auto",
    batch_size: common.BatchSize = None,
    json: Annotated[bool, Option("--json", help="Print the figures, not the paths.")] = False,
    output: common.OutputPath = None,
    force: common.Force = False,
    preprocessing: dict[str, Any],
    data_options: DataSource,
) -> None:
    """Measure a model's accuracy under attack, overall and for each label.

    Each model's audit is a file in runs/. The same command again reuses a finished audit, and
    resumes a stopped one.

    \b
    mlat audit | mlat report -o report.html
    mlat audit --model before.safetensors --model after.safetensors --eps 2/255 | mlat report
    """
    settings = resolve_settings(norm.lower(), parse_numbers("--eps", eps), seed)

    from mlat.artifacts.result_reader import read_result
    from mlat.pipeline import audit as stage
    from mlat.report.analysis.audit import summarize_audit
    from mlat.report.views.audit_tables import create_audit_tables

    summaries = []

    def publish_audit(path: Path) -> None:
        with read_result(path, "audit") as file:
            summaries.append(summarize_audit(file))
        if not json:
            print_tables(create_audit_tables(summaries[-1]), create_console())
            print_paths([path])

    stage.audit(
        parse_model_sources(
            models or [str(DEFAULT_MODEL)], labels, size, model_output, preprocessing
        ),
        parse_data_sources(data, data_options),
        split=split,
        limit=limit,
        seed=seed,
        norm=settings.norm,
        eps=settings.budgets,
        straight_through=straight_through,
        eot_draws=eot_draws,
        query_fallback=query_fallback,
        precision=precision,
        device=device,
        batch_size=batch_size,
        output=output,
        force=force,
        watch=TERMINAL,
        on_audit_finished=publish_audit,
        distributed=get_distributed_context(),
    )
    if json:
        print_json(summaries[0] if len(summaries) == 1 else summaries)
