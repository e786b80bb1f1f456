"""Render the report as one HTML page with embedded images, no script and no external resource."""

from base64 import b64encode
from collections.abc import Iterable

from jinja2 import Environment, PackageLoader, StrictUndefined

from mlat import __version__
from mlat.artifacts.filesystem import strip_absolute_paths
from mlat.artifacts.header import COMMAND
from mlat.errors import format_list
from mlat.report.analysis.grouping import group_by
from mlat.report.renderers.registry import RenderOptions
from mlat.report.schema import Summary
from mlat.report.views import (
    audit_charts,
    audit_comparison,
    audit_findings,
    audit_tables,
    formatting,
    next_steps,
    tables,
    transfer_tables,
    verification_tables,
)
from mlat.report.views.charts import LineChart, create_detection_charts, create_success_charts
from mlat.report.views.findings import ALL_LABEL_TYPES, Verdict, create_verdicts, describe_goal
from mlat.report.views.gallery import select_examples
from mlat.report.views.queries import create_query_tables
from mlat.report.views.table import Table


def _encode_data_url(content: bytes, subtype: str) -> str:
    return f"data:image/{subtype};base64,{b64encode(content).decode()}"


def _embed_charts(charts: Iterable[LineChart]) -> list[tuple[str, str]]:
    """Return the title and the SVG data URL of each chart."""
    if not (charts := list(charts)):
        return []
    from mlat.report.renderers.plots import draw_chart  # matplotlib is slow to import.

    return [
        (chart.title, _encode_data_url(draw_chart(chart, "svg", with_title=False), "svg+xml"))
        for chart in charts
    ]


def _create_label_tables(verdict: Verdict) -> list[Table]:
    """Return a table for each primary case and each case with a median, headline type first."""
    cases = [
        case
        for case in verdict.cases
        if case in verdict.primary_cases or case["median"] is not None
    ]
    cases.sort(key=lambda case: (case["title"] != verdict.headline["title"], not case["median"]))
    return [
        tables.create_label_table(case) for case in cases if case["type"] not in ALL_LABEL_TYPES
    ]


def render_html(summary: Summary, options: RenderOptions) -> str:
    """Return the page. It contains images from the data set only if `options.gallery` is set."""
    environment = Environment(
        loader=PackageLoader("mlat.report.renderers"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.tests["rate_cell"] = lambda cell: isinstance(cell, formatting.RateCell)
    environment.tests["score_cell"] = lambda cell: isinstance(cell, formatting.ScoreCell)
    environment.filters["data_url"] = _encode_data_url
    verdicts = create_verdicts(summary)
    rankings = sorted(summary["ranking"], key=lambda ranking: -ranking["comparisons"])
    return environment.get_template("report.html").render(
        summary=summary,
        version=__version__,
        command=strip_absolute_paths(COMMAND.get()),
        formatting=formatting,
        tables=tables,
        transfer_tables=transfer_tables,
        verification_tables=verification_tables,
        audit_charts=audit_charts,
        audit_comparison=audit_comparison,
        audit_findings=audit_findings,
        audit_tables=audit_tables,
        next_steps=next_steps,
        embed_charts=_embed_charts,
        describe_goal=describe_goal,
        format_list=format_list,
        verdicts=verdicts,
        rankings=[tables.create_ranking_table(item) for item in rankings if item["scores"]],
        comparisons=group_by(summary["comparisons"], formatting.format_subject),
        success_plots=_embed_charts(create_success_charts(summary)),
        success_tables=[
            *map(tables.create_curve_table, summary["curves"]),
            *create_query_tables(summary),
            *tables.create_sweep_tables(summary["sweeps"]),
        ],
        label_tables=[(verdict.subject, _create_label_tables(verdict)) for verdict in verdicts],
        detection_plots=_embed_charts(create_detection_charts(summary)),
        examples=select_examples(summary) if options.gallery else [],
    )
