"""`mlat transfer`."""

from typing import Annotated, Any

from typer import Option

from mlat.artifacts.default_paths import DEFAULT_MODEL

from .console import TERMINAL
from .options import common
from .options.parsing import parse_model_sources
from .options.preprocessing import add_preprocessing_options
from .pipes import get_run_files, print_paths
from .torchrun import get_distributed_context


@add_preprocessing_options
def transfer(
    files: common.RunFiles = None,
    *,
    models: Annotated[
        list[str] | None,
        Option(
            "--model",
            metavar="MODEL",
            help="A victim: a model file or package.module:function. Repeat it for several.",
        ),
    ] = None,
    labels: common.Labels = None,
    size: common.Size = None,
    model_output: common.ModelOutput = None,
    preprocessing: dict[str, Any],
    device: common.Device = "auto",
    batch_size: common.BatchSize = None,
    output: common.OutputPath = None,
    force: common.Force = False,
) -> None:
    """Replay the successes of runs on other models.

    \b
    mlat attack --model a.safetensors | mlat transfer --model b.safetensors | mlat report
    """
    runs = get_run_files(files)
    victims = parse_model_sources(
        models or [DEFAULT_MODEL], labels, size, model_output, preprocessing
    )

    from mlat.pipeline import transfer as stage

    print_paths(
        stage.transfer(
            runs,
            victims,
            output=output,
            device=device,
            batch_size=batch_size,
            force=force,
            watch=TERMINAL,
            distributed=get_distributed_context(),
        )
    )
