"""`mlat targets`."""

from mlat.data.source import DataSource

from .console import TERMINAL
from .options import common
from .options.data import add_data_options
from .options.targets import TargetOptions, add_target_options
from .pipes import lock_stdout, print_paths


@add_data_options
@add_target_options
def targets(
    *,
    target_options: TargetOptions,
    device: common.Device = "auto",
    batch_size: common.BatchSize = None,
    output: common.OutputPath = None,
    force: common.Force = False,
    data_options: DataSource,
) -> None:
    """Draw images and set a goal for each, into targets/.

    \b
    mlat targets --type hide-single,hide-all --limit 100 | mlat attack --method bim,mim
    """
    lock_stdout()
    keywords = target_options.parse_keywords(data_options)

    from mlat.pipeline.targets import draw_targets

    print_paths(
        draw_targets(
            **keywords,
            output=output,
            device=device,
            batch_size=batch_size,
            force=force,
            watch=TERMINAL,
        )
    )
