import csv
import io
import json
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from audit_report_support import BUDGETS, LABELS, create_arrays, write_audit
from report_support import FAILED_NORM, create_sample, read_summary, write_current_run

from mlat.artifacts.result_reader import read_result
from mlat.report.analysis.audit import summarize_audit
from mlat.report.renderers.registry import FORMATS
from mlat.report.writer import write_report

pytestmark = pytest.mark.usefixtures("cli")


def render_text(format_name="table"):
    """Return the report without line wrapping and LaTeX's ligature guards."""
    return " ".join(write_report(format=format_name).text.replace("{}", "").split())


def test_summarize_audit_matches_report_json(cli):
    with read_result(write_audit("net")) as file:
        summary = json.loads(json.dumps(summarize_audit(file), allow_nan=False))
    assert read_summary(cli)["audits"] == [summary]
    assert (summary["images"], summary["gradients"], summary["warnings"]) == (200, 30, [])
    assert tuple(scores["eps"] for scores in summary["robust"]) == BUDGETS


def test_summarize_audit_applies_stored_thresholds(cli):
    arrays = replace(create_arrays(), thresholds=np.float32([-1, 0, 2]))
    write_audit("net", arrays)
    expected = (arrays.clean_logits >= arrays.thresholds)[arrays.ground_truth > 0].mean()
    assert read_summary(cli)["audits"][0]["clean"]["recall"] == pytest.approx(expected)
    assert "Thresholds: per label, from 0.269 to 0.881" in render_text()


def test_report_rejects_audit_with_wrong_shape(cli):
    write_audit("net", datasets={"worst_logits": np.zeros((200, 2, 3))})
    cli("report", fails="worst_logits has shape (200, 2, 3)")


@pytest.mark.parametrize("format_name", FORMATS)
def test_report_shows_audits_beside_runs(format_name):
    write_audit("first", checks={"unconverged": [False, False, True]})
    write_audit("second", create_arrays(slopes=2))
    write_current_run("mim", [0.03, FAILED_NORM])
    text = render_text(format_name)
    assert all(item in text for item in ("second", "bird", "hide-single", "converged at 4/255"))
    assert "difference" in text and str(Path.cwd()) not in text


@pytest.mark.parametrize("format_name", ["table", "html", "markdown", "latex", "csv"])
def test_report_states_audit_limitations(format_name):
    arrays = replace(create_arrays(12), audited_labels=np.array([True, True, False]))
    write_audit("net", arrays, is_labelled=False, sample=create_sample(12, 12, unreadable=2))
    text = render_text(format_name)
    for expected in ("Too little data: 12", "unlabelled", "2 of the 3 labels", "2 unreadable"):
        assert expected in text


@pytest.mark.parametrize("format_name", FORMATS)
def test_report_renders_audit_without_positives(format_name):
    arrays = create_arrays(1)
    arrays.ground_truth[:] = 0
    write_audit("first", arrays)
    write_audit("second", arrays)
    assert not re.search(r"\b(nan|None)\b", render_text(format_name))


def test_verdict_ranks_labels_and_recommends_smaller_budgets_at_zero_recall():
    write_audit("net", create_arrays(labels=["cat", "hot dog", "bird"], slopes=[10, 40, 20]))
    text = render_text("markdown")
    assert re.search(
        r"Weakest: hot dog \(recall \d+% to 0%, median budget 0\.0\d+/255\), bird", text
    )
    assert "mlat audit --eps 0.1/255,0.2/255,0.4/255" in text
    assert "mlat attack --type reduction --label 'hot dog' --eps 4/255" in text
    assert "adversarial training" in text and "Doubtful" not in text


@pytest.mark.parametrize(("slope", "budget"), [(4, "2/255"), (0.3, "4/255")])
def test_next_steps_harden_at_middle_budget_unless_it_is_harmless(slope, budget):
    write_audit("net", create_arrays(slopes=slope))
    assert f"--adversarial {budget} " in render_text("markdown")


def test_next_steps_import_a_model_in_code_before_hardening():
    write_audit("net", create_arrays(eps=[0.002, 0.005]), norm="l2")
    text = render_text("markdown")
    assert "mlat model import -o imported.safetensors" in text
    assert "--from imported.safetensors --adversarial 0.005 --norm l2 --data photos -o" in text
    assert "--data photos --limit 200 --norm l2 --eps 0.002,0.005 | mlat report" in text


def test_html_escapes_names_in_audit():
    name = "<script>x</script>"
    arrays = create_arrays(labels=[name, "b"], slopes=[2, 1])
    write_audit("net", arrays, model=name, preprocessing=name, notes=[name])
    write_audit("other", arrays)
    assert "<script" not in render_text("html")


def test_csv_has_unrounded_audit_scores(cli):
    write_audit("net")
    scores = read_summary(cli)["audits"][0]["robust"][1]
    rows = csv.DictReader(io.StringIO(write_report(format="csv").text))
    (row,) = (row for row in rows if (row["metric"], row["eps"]) == ("map", str(BUDGETS[1])))
    values = [float(row[name]) for name in ("value", "low", "high")]
    assert values == [scores["map"], *scores["intervals"]["map"]]


def test_plots_include_audits_and_comparison():
    write_audit("first")
    write_audit("second")
    paths = write_report(plots="plots", plot_format="svg").plot_paths
    assert [path.name.split("-")[0] for path in paths] == ["scores", "scores", "map"]


def test_comparison_pairs_images_labels_and_budgets(cli):
    arrays = create_arrays()
    rows = np.random.default_rng(0).permutation(200)[:150]
    write_audit("old", arrays)
    reordered = arrays.select_subset(rows, [1, 2], [2, 0, 1])
    write_audit("new", reordered, datasets={"digest": rows.astype(np.uint64)})
    (comparison,) = read_summary(cli)["audit_comparisons"]
    old, new = comparison["models"]
    assert (comparison["shared_images"], old["model"]) == (150, "old")
    assert old["robust"] == new["robust"]
    assert [item["interval"] for item in new["differences"]] == [[0, 0]] * 6


def test_paired_interval_detects_difference_within_overlapping_intervals(cli):
    write_audit("old")
    write_audit("new", create_arrays(slopes=0.9))
    old, new = read_summary(cli)["audit_comparisons"][0]["models"]
    old_scores, new_scores, difference = old["robust"][0], new["robust"][0], new["differences"][1]
    assert difference["value"] == pytest.approx(new_scores["map"] - old_scores["map"])
    assert new_scores["intervals"]["map"][0] < old_scores["map"] and difference["interval"][0] > 0
    assert "of new is higher at 1/255, 2/255, 4/255. Its clean mAP is not" in render_text(
        "markdown"
    )


@pytest.mark.parametrize(
    "options",
    [
        {"sample": create_sample(200, 200, data_hash="other", data_path="site/photos")},
        {"datasets": {"digest": np.arange(200, 400, dtype=np.uint64)}},
        {"arrays": create_arrays(labels=[f"big {label}" for label in LABELS])},
        {"norm": "l2"},
        {"model": "first"},
    ],
)
def test_comparison_excludes_unrelated_audits(cli, options):
    write_audit("first")
    write_audit("second", **options)
    summary = read_summary(cli)
    assert (len(summary["audits"]), summary["audit_comparisons"]) == (2, [])


def test_comparison_uses_largest_audit_of_each_model(cli):
    write_audit("small", create_arrays(40), model="first")
    for name in ("first", "second", "third"):
        write_audit(name)
    (comparison,) = read_summary(cli)["audit_comparisons"]
    assert (comparison["shared_images"], len(comparison["models"])) == (200, 3)


def test_audit_report_imports_no_torch():
    write_audit("net")
    code = (
        "import sys; from mlat.report.writer import write_report; "
        "write_report(min_map=0.1); assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_comparison_of_equal_samples_repeats_audit_intervals(cli):
    digests = {"digest": np.random.default_rng(0).permutation(200).astype(np.uint64)}
    write_audit("old", datasets=digests)
    write_audit("new", create_arrays(slopes=2), datasets=digests)
    summary = read_summary(cli, "runs/old.h5", "runs/new.h5")
    models = summary["audit_comparisons"][0]["models"]
    assert [model["robust"] for model in models] == [item["robust"] for item in summary["audits"]]


def test_next_steps_repeat_exact_budgets():
    write_audit("net", create_arrays(eps=[0.005, 0.0123]))
    text = render_text("markdown")
    assert "--adversarial 0.0123 " in text and "--eps 0.005,0.0123 |" in text


@pytest.mark.parametrize("width", [20, 50, 80])
def test_table_keeps_every_cell_in_narrow_terminal(monkeypatch, width):
    write_audit("net")
    lines = []
    for column_count in (200, width):
        monkeypatch.setenv("COLUMNS", str(column_count))
        lines.append(re.findall(r"^(?:clean|\d/255) .*", write_report().text, re.MULTILINE))
    assert len(lines[0]) == 4 and lines[1] == lines[0]


def test_table_replaces_control_characters():
    name = "a\x1b[2J\x9bb"
    write_audit("net", create_arrays(labels=[name, "c"], slopes=[2, 1]), model=name)
    text = write_report().text
    assert "a [2J b" in text and not set(text) & {"\x1b", "\x9b"}


@pytest.mark.parametrize(("run_data", "is_same"), [("photos", True), ("other/photos", False)])
def test_audit_and_run_share_data_name_if_paths_match(cli, run_data, is_same):
    write_audit("net")
    sample = create_sample(1, 1, data_hash="status", data_path=run_data)
    write_current_run("mim", [0.03], attributes={"sample": sample})
    summary = read_summary(cli)
    names = {summary[key][0]["data"] for key in ("audits", "runs")}
    assert names == {"photos"} if is_same else len(names) == 2
