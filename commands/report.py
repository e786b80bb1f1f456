"""The `mlat report` command."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from mlat.errors import MlatError
from mlat.report.renderers.registry import FORMATS, PLOT_FORMATS, choose_format

from .console import print_message
from .options import common
from .options.parsing import parse_number
from .pipes import get_input_files, print_paths

EXIT_GATE_VIOLATED = 3
DEFAULT_HTML_OUTPUT = Path("report.html")


def _parse_label_rates(items: list[str]) -> dict[str, str]:
    rates: dict[str, str] = {}
    for item in items:
        label, _, rate = (part.strip() for part in item.rpartition("="))
        if not label:
            raise MlatError(f"--min-recall takes LABEL=RATE, such as person=50%, not {item!r}.")
        if rates.setdefault(label, rate) != rate:
            raise MlatError(f"--min-recall has two rates for {label!r}. Give one of them.")
    return rates


def report(
    files: Annotated[
        list[Path] | None,
        Argument(
            metavar="[FILES]...",
            help="Result files, or directories of them. [default: a pipe, else runs/]",
        ),
    ] = None,
    format: Annotated[
        str | None,
        Option(metavar="NAME", help=f"{', '.join(FORMATS)}. [default: by -o's suffix, else table]"),
    ] = None,
    json: Annotated[bool, Option("--json", help="The same as --format json.")] = False,
    output: Annotated[
        Path | None,
        Option("--output", "-o", metavar="FILE", help="The file to write. [default: stdout]"),
    ] = None,
    plots: Annotated[
        Path | None, Option(metavar="DIRECTORY", help="Also write one file per plot there.")
    ] = None,
    plot_format: Annotated[
        str | None, Option(metavar="NAME", help=f"{', '.join(PLOT_FORMATS)}. [default: pdf]")
    ] = None,
    fail_above: Annotated[
        str | None,
        Option(
            metavar="RATE",
            help="0.1 or 10%. Exit with 3 if the worst case is above it, 1 if it may be.",
        ),
    ] = None,
    min_map: Annotated[
        str | None,
        Option(
            metavar="RATE", help="Exit with 3 if an audit's robust mAP is below it, 1 if it may be."
        ),
    ] = None,
    min_recall: Annotated[
        list[str] | None,
        Option(metavar="LABEL=RATE", help="The same for a label's robust recall. Repeatable."),
    ] = None,
    baseline: Annotated[
        Path | None, Option(metavar="FILE", help="An earlier model's audit, for --max-drop.")
    ] = None,
    max_drop: Annotated[
        str | None,
        Option(metavar="RATE", help="The most that robust mAP may fall below the baseline's."),
    ] = None,
    eps: Annotated[
        str | None,
        Option(metavar="BUDGET", help="Check the audits at this budget only. [default: at all]"),
    ] = None,
    gallery: Annotated[
        bool, Option("--gallery", help="Put example images from your data in the HTML page.")
    ] = False,
    force: common.Force = False,
) -> None:
    """Show audits, rank the attacks, and check limits for CI.

    \b
    mlat report
    mlat report -o report.html
    mlat report -o tables.tex --plots figures/
    mlat report run.h5 --format json --fail-above 10%
    mlat report audit.h5 --min-map 0.3 --min-recall person=50% --eps 1/255
    """
    if json and format and format.lower() != "json":
        raise MlatError(f"--json and --format {format} disagree. Give one of them.")
    format = choose_format("json" if json else format, output)
    if format == "html" and not output and sys.stdout.isatty():
        output = DEFAULT_HTML_OUTPUT  # Base64-encoded images are unreadable in a terminal.

    from mlat.report.gates.common import GateViolationError
    from mlat.report.gates.limits import check_limits, parse_limits
    from mlat.report.writer import write_report

    limits = parse_limits(
        fail_above,
        min_map=min_map,
        min_recall=_parse_label_rates(min_recall or []),
        baseline=baseline,
        max_drop=max_drop,
        eps=None if eps is None else parse_number("--eps", eps),
    )
    result = write_report(
        get_input_files(files),
        output,
        format=format,
        gallery=gallery,
        plots=plots,
        plot_format=plot_format,
        color=not output,
        force=force,
    )
    if output:
        print_paths([output])
    else:
        print(result.text, end="", flush=True)
    try:  # The gates run last, so that the report is printed even if they fail.
        check_limits(result.summary, limits)
    except GateViolationError as error:
        print_message(str(error), "red")
        raise Exit(EXIT_GATE_VIOLATED) from None
