"""Summarize result files, render the report, and save it with its plots."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlat.artifacts.filesystem import write_file_atomically
from mlat.errors import MlatError
from mlat.progress import Watcher, forward_notes
from mlat.report.gates.limits import check_limits, parse_limits
from mlat.report.overwrite import check_report_output
from mlat.report.renderers.registry import (
    FORMATS,
    RenderOptions,
    choose_format,
    choose_plot_format,
)
from mlat.report.schema import Summary
from mlat.report.summary import summarise
from mlat.typing import PathLike

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    """The result of `write_report`.

    Attributes:
        summary: The data of the report, as `summarise` returns it.
        text: The report in the requested format.
        plot_paths: The plot files that were written.
    """

    summary: Summary
    text: str
    plot_paths: list[Path]


def write_report(
    files: PathLike | Sequence[PathLike] = (),
    output: PathLike | None = None,
    *,
    format: str | None = None,
    gallery: bool = False,
    plots: PathLike | None = None,
    plot_format: str | None = None,
    fail_above: float | str | None = None,
    min_map: float | str | None = None,
    min_recall: Mapping[str, float | str] | None = None,
    baseline: PathLike | None = None,
    max_drop: float | str | None = None,
    eps: float | None = None,
    color: bool = False,
    force: bool = False,
    watch: Watcher | None = None,
) -> Report:
    """Render a report on result files, and save it to `output`.

    Args:
        files: Audit, run, transfer and verify files, or directories. The default is `runs/`.
        output: The file to write. If None, the text is only returned.
        format: "table", "json", "html", "markdown", "csv" or "latex". The default follows the
            suffix of `output`, or else is "table".
        gallery: Include example images from the data set in the HTML page.
        plots: A directory in which to write one file per plot.
        plot_format: "pdf" (the default) or "svg".
        fail_above: The maximum success rate of the runs, such as 0.1 or "10%".
        min_map: The minimum robust mAP of the audits.
        min_recall: Maps labels to their minimum robust recall in the audits.
        baseline: An audit file of an earlier model on the same images, for `max_drop`.
        max_drop: The maximum of the baseline's robust mAP minus an audit's.
        eps: The only budget at which to check the audits. By default, all are checked.
        color: Use ANSI styles in the table format, if stdout is a terminal.
        force: Replace existing reports and plots. Models and result files are never replaced.
        watch: Receives notes and warnings.

    Raises:
        GateViolationError: A figure violates a limit. The report is written first.
        MlatError: The input is invalid, or the results can't support a pass of a gate.
    """
    output_path = None if output is None else Path(output)
    plot_directory = None if plots is None else Path(plots)
    format = choose_format(format, output_path)
    if gallery and format != "html":
        raise MlatError(
            f'`gallery=True` needs the html format, not {format}. Add `output="report.html"`.'
        )
    plot_format = choose_plot_format(plot_format, plot_directory)
    limits = parse_limits(
        fail_above,
        min_map=min_map,
        min_recall=min_recall,
        baseline=baseline,
        max_drop=max_drop,
        eps=eps,
    )
    if output_path:
        check_report_output(output_path, force=force)

    with forward_notes(watch):
        summary = summarise(files)
        text = FORMATS[format].render_summary(summary, RenderOptions(gallery=gallery, color=color))
        plot_paths = []
        if plot_directory:
            from mlat.report.renderers.plots import write_plots  # matplotlib is slow to import.

            plot_paths = write_plots(summary, plot_directory, plot_format, force=force)
            logger.info(f"Wrote {len(plot_paths)} plot(s) in {plot_directory}.")
        if output_path:
            with write_file_atomically(output_path) as temporary_path:
                temporary_path.write_text(text, encoding="utf-8")
        check_limits(summary, limits)
    return Report(summary, text, plot_paths)
