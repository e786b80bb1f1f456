"""Render the verdicts and tables as GitHub Flavored Markdown."""

import re
from collections.abc import Iterable, Iterator

from mlat.report.renderers.registry import RenderOptions
from mlat.report.schema import AuditSummary, Summary
from mlat.report.views.audit_comparison import describe_comparison, format_comparison_subject
from mlat.report.views.audit_findings import (
    DOUBT_HEADING,
    describe_findings,
    describe_limitations,
)
from mlat.report.views.findings import create_verdicts
from mlat.report.views.formatting import format_subject, replace_control_characters
from mlat.report.views.next_steps import COMMAND_NOTE, recommend_next_steps
from mlat.report.views.table import Table
from mlat.report.views.tables import create_tables

# Colons and dots match only where they would start a link or an emoji.
SPECIAL_CHARACTER = re.compile(r"[\\`*_\[\]<>&|$~#@]|:(?=//|[\w+-]+:)|(?<=www)\.")


def _escape_text(text: str) -> str:
    return SPECIAL_CHARACTER.sub(r"\\\g<0>", replace_control_characters(text))


def _format_paragraph(text: str) -> str:
    """Also escape a leading list marker, since `text` may start with a user-defined name."""
    return re.sub(r"^(\d*)([-+=.)])", r"\1\\\2", _escape_text(text).strip())


def _format_warning(text: str) -> str:
    return f"**Warning.** {_escape_text(text)}"


def _format_code_block(commands: Iterable[str]) -> str:
    return "\n".join(f"    {replace_control_characters(command)}" for command in commands)


def _format_row(cells: Iterable[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _format_table(table: Table) -> list[str]:
    numeric_column_count = len(table.headings) - table.text_column_count
    alignments = [":--"] * table.text_column_count + ["--:"] * numeric_column_count
    lines = [_format_row(map(_escape_text, table.headings)), _format_row(alignments)]
    lines += [_format_row(map(_escape_text, row)) for row in table.rows]
    heading = f"## {_escape_text(table.title)}"
    warnings = map(_format_warning, table.warnings)
    return [heading, *warnings, "\n".join(lines), *map(_format_paragraph, table.notes)]


def _format_audit_verdict(audit: AuditSummary) -> Iterator[str]:
    yield f"## Verdict: {_escape_text(format_subject(audit))}"
    if audit["doubts"]:
        yield f"**{DOUBT_HEADING}**"
    yield _escape_text(" ".join([*describe_findings(audit), *describe_limitations(audit)]))
    if steps := list(recommend_next_steps(audit)):
        yield from ("### Next steps", COMMAND_NOTE)
    for step in steps:
        yield _escape_text(step.text)
        if step.command:
            yield _format_code_block([step.command])


def render_markdown(summary: Summary, options: RenderOptions) -> str:
    """Return the verdicts, tables and commands of `summary`."""
    blocks = ["# Robustness report"]
    for audit in summary["audits"]:
        blocks += _format_audit_verdict(audit)
    for comparison in summary["audit_comparisons"]:
        blocks.append(f"## Models on {_escape_text(format_comparison_subject(comparison))}")
        blocks += map(_format_paragraph, describe_comparison(comparison))
    for verdict in create_verdicts(summary):
        blocks.append(f"## Verdict: {_escape_text(verdict.subject)}")
        blocks.append(_escape_text(" ".join(verdict.sentences)))
        if verdict.warning:
            blocks.append(_format_warning(verdict.warning))
    blocks += map(_format_paragraph, summary["left_out"])
    for table in create_tables(summary, wide=True):
        blocks += _format_table(table)
    blocks += ["## Commands", _format_code_block(summary["commands"])]
    return "\n\n".join(blocks) + "\n"
