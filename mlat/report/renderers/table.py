"""Render tables for a terminal."""

from rich.console import Console

from mlat.report.renderers.registry import RenderOptions
from mlat.report.renderers.terminal import create_console, print_tables
from mlat.report.schema import AuditSummary, Summary
from mlat.report.views.formatting import format_subject
from mlat.report.views.next_steps import COMMAND_NOTE, recommend_next_steps
from mlat.report.views.tables import create_tables


def _print_next_steps(audit: AuditSummary, console: Console) -> None:
    if not (steps := list(recommend_next_steps(audit))):
        return
    console.print(f"\nNext steps: {format_subject(audit)}", style="bold")
    for step in steps:
        console.print(f"- {step.text}")
        if step.command:
            console.print(f"    {step.command}", soft_wrap=True)
    console.print(COMMAND_NOTE, style="dim")


def render_table(summary: Summary, options: RenderOptions) -> str:
    """Return the tables of `summary`, wrapped to the width of the terminal."""
    console = create_console(stderr=False, color=options.color)
    with console.capture() as capture:
        print_tables(create_tables(summary), console)
        for audit in summary["audits"]:
            _print_next_steps(audit, console)
    return capture.get()
