"""`mlat data`: inspect a dataset, or download one."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option, Typer

from mlat.data.source import SHAPES, DataSource
from mlat.errors import format_list
from mlat.report.renderers.terminal import create_rich_table, print_rich_table

from .console import TERMINAL, create_console, print_json, print_message
from .flags import format_flags
from .options.common import Json
from .options.data import add_data_options

app = Typer(no_args_is_help=True, rich_markup_mode=None, help="Inspect a dataset, or download one.")


def _print_statistics(summary: dict[str, Any]) -> None:
    console = create_console(stderr=False)
    splits = summary["splits"]
    console.print(
        f"{summary['name']}: {summary['layout']} layout, {summary['images']:,} images, "
        f"{len(summary['labels']):,} labels",
        soft_wrap=True,
    )
    counts = create_rich_table(["label", *splits, "all"])
    for label, count in summary["counts"].items():
        split_counts = [summary["split_counts"][split][label] for split in splits]
        counts.add_row(label, *(f"{value:,}" for value in [*split_counts, count]))
    counts.add_section()
    counts.add_row("images", *(f"{value:,}" for value in [*splits.values(), summary["images"]]))
    print_rich_table(counts, console)
    messages = list(summary.get("unreadable", {}).values())
    if "unreadable" in summary:
        messages.insert(0, f"{len(messages):,} image(s) exist but can't be read.")
    if summary["labels"] and summary["unlabelled"]:
        messages.append(f"{summary['unlabelled']:,} image(s) have no label.")
    if ignored := sum(summary["ignored"].values()):
        messages.append(f"{ignored:,} difficult or unknown label(s) are not counted.")
    if summary["missing"]:
        messages.append(
            f"{summary['missing']:,} image(s) are missing, or match several files: "
            f"{format_list(summary['missing_images'], 5)}. --images names their directory."
        )
    for message in messages:
        console.print(message, soft_wrap=True)


@app.command("info")
@add_data_options
def show_info(
    path: Annotated[str, Argument(help=f"An annotation file, a directory or '{SHAPES}'.")] = SHAPES,
    check: Annotated[
        bool, Option("--check", help="Decode every image, and name those that can't be read.")
    ] = False,
    json: Json = False,
    *,
    data_options: DataSource,
) -> None:
    """Show a dataset's layout, its splits, and how many images have each label.

    \b
    Examples:
      mlat data info VOCdevkit/VOC2007
      mlat data info train.csv --images photos/ --check --json
    """
    from mlat.data.loading import open_data
    from mlat.data.statistics import compute_statistics

    data = open_data(replace(data_options, path=path))
    data = replace(data, notes=tuple(map(format_flags, data.notes)))
    for note in data.notes:
        print_message(note)
    summary = compute_statistics(data, check=check, watch=TERMINAL)
    if check:
        causes = summary["unreadable"].items()
        summary["unreadable"] = {image_id: format_flags(cause) for image_id, cause in causes}
    (print_json if json else _print_statistics)(summary)


@app.command("download")
def download_data(
    name: Annotated[str, Argument(help="voc2007 (0.9 GB) or voc2012 (2 GB).")],
    output: Annotated[Path, Option("--output", "-o", help="The directory to unpack in.")] = Path(),
) -> None:
    """Download PASCAL VOC, and print the directory to give as --data.

    \b
    Example:
      mlat train --data "$(mlat data download voc2007 -o data/)"
    """
    from mlat.data.download import download_dataset

    print(download_dataset(name, output))
