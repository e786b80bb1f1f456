import shutil
from pathlib import Path

import numpy as np
import pytest
from audit_report_support import BUDGETS, create_arrays, write_audit
from report_support import FAILED_NORM, create_sample, read_summary, write_current_run

from mlat.api import GateViolationError, MlatError, write_report

pytestmark = pytest.mark.usefixtures("cli")


@pytest.mark.parametrize("metric", ["map", "recall"])
def test_audit_gate_exit_status_follows_estimate_and_interval(cli, metric):
    write_audit("net")
    (audit,) = read_summary(cli)["audits"]
    label = audit["labels"][0]
    scores = (audit if metric == "map" else label)["robust"][-1]
    prefix = "--min-map=" if metric == "map" else f"--min-recall={label['label']}="
    lower_bound = scores["intervals"][metric][0]
    assert "Passed: 3 checks on 1 audit" in cli("report", f"{prefix}{lower_bound - 1e-4}").err
    for limit in (lower_bound + 1e-4, scores[metric]):
        assert cli("report", f"{prefix}{limit}", fails="inside that 95% interval").code == 1
    result = cli("report", f"{prefix}{scores[metric] + 1e-4}", exits=3)
    assert "at 4/255 (net on photos test)" in result.err and "Audit: net" in result.out


def test_audit_gate_checks_only_selected_budget(cli):
    write_audit("net")
    cli("report", "--min-map", "0.7", exits=3)
    cli("report", "--min-map", "0.7", "--eps", "1/255")
    cli("report", "--min-map", "0.7", "--eps", "3/255", fails="Choose from: 1/255, 2/255, 4/255")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"checks": {"unconverged": [False, True, False]}}, "not converged at 2/255"),
        ({"checks": {"query_stronger_count": 1}}, "moved 1 of the 8"),
        ({"datasets": {"masked": np.eye(200, 3, dtype=bool)}}, "masked for 3 pairs"),
        ({"sample": create_sample(200, 200, unreadable=11)}, "11 of the 211 images"),
    ],
)
def test_audit_gate_rejects_unreliable_audit(cli, options, message):
    write_audit("net", **options)
    assert cli("report", "--min-map", "0.01", fails=message).code == 1
    cli("report", "--min-map", "0.9", exits=3)


@pytest.mark.parametrize("limit", ["0.01", "0.99"])
def test_audit_gate_rejects_audit_of_changed_model(cli, limit):
    write_audit("net")
    Path("net.py").write_text("changed")
    assert cli("report", "--min-map", limit, fails="net.py has changed").code == 1


def test_audit_gate_rejects_label_without_positives(cli):
    arrays = create_arrays()
    arrays.ground_truth[:, 0] = 0
    write_audit("net", arrays)
    cli("report", "--min-recall", "cat=0", fails="no image of runs/net.h5 has the label cat")
    cli("report", "--min-recall", "cat=0", "--min-recall", "dog=99%", exits=3)


def test_audit_gate_rejects_perfect_score_on_few_images(cli):
    arrays = create_arrays(4, slopes=1e-6)
    logits = 2.0 * arrays.ground_truth - 1
    write_audit(
        "net",
        arrays,
        datasets={"clean_logits": logits, "worst_logits": logits[:, None].repeat(3, 1)},
    )
    cli("report", "--min-map", "0.9", fails="is 1.000")


def test_gates_require_their_own_kind_of_file(cli):
    audit, run = write_audit("model"), write_current_run("mim", [FAILED_NORM] * 40)
    cli("report", audit, "--fail-above", "10%", fails="it checks runs")
    cli("report", run, "--min-map", "0.1", fails="no audit file was given")
    cli("report", "--fail-above", "10%", "--min-map", "0.1")
    cli("report", "--fail-above", "1%", "--min-map", "0.9", exits=3)


def test_audit_gate_checks_drop_from_stale_baseline(cli):
    options = ("--baseline", write_audit("old"), "--max-drop")
    Path("old.py").write_text("changed")
    write_audit("new", create_arrays(slopes=1.2))
    model = read_summary(cli)["audit_comparisons"][0]["models"][1]
    differences = [item for item in model["differences"] if item["metric"] == "map"]
    drop = -min(item["value"] for item in differences)
    upper_bound = -min(item["interval"][0] for item in differences)
    cli("report", *options, drop - 1e-4, exits=3)
    cli("report", *options, upper_bound - 1e-4, fails="inside that 95% interval")
    cli("report", *options, upper_bound + 1e-4)


def test_audit_gate_accepts_copy_of_baseline_unless_stale(cli):
    shutil.copy(write_audit("net"), "baseline.h5")
    cli("report", "--baseline", "baseline.h5", "--max-drop", "0")
    Path("net.py").write_text("changed")
    cli("report", "--baseline", "baseline.h5", "--max-drop", "0", fails="is stale")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": create_sample(200, 200, data_hash="other")}, "different data"),
        ({"datasets": {"digest": np.arange(150, 350, dtype=np.uint64)}}, "under half"),
        ({"norm": "l2"}, "different norms"),
        ({"arrays": create_arrays(eps=BUDGETS[:2])}, "don't both have an mAP at 4/255"),
        ({"arrays": create_arrays(20)}, "too little data"),
        ({"checks": {"query_stronger_count": 1}}, "old.h5 is doubtful"),
    ],
)
def test_audit_gate_rejects_unusable_baseline(cli, options, message):
    arguments = (write_audit("new"), "--baseline", write_audit("old", **options))
    assert cli("report", *arguments, "--max-drop", "0.9", fails=message).code == 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--min-map", "30"], "--min-map 30 is ambiguous"),
        (["--min-recall", "0.5"], "LABEL=RATE"),
        (["--min-recall", "cat=0.5", "--min-recall", "cat=0.1"], "two rates"),
        (["--min-recall", "Cat=0.5"], "Did you mean 'cat'"),
        (["--max-drop", "0.1"], "--baseline and --max-drop"),
        (["--max-drop", "0.1", "--baseline", "absent.h5"], "no file absent.h5. `mlat audit`"),
        (["--eps", "1/255"], "Add --min-map"),
    ],
)
def test_audit_gate_rejects_invalid_options(cli, arguments, message):
    write_audit("net")
    cli("report", *arguments, fails=message)


def test_write_report_writes_output_before_audit_gate_fails():
    write_audit("net")
    with pytest.raises(GateViolationError, match="robust recall of cat at 1/255"):
        write_report(output="report.md", min_recall={"cat": "99%"})
    assert Path("report.md").exists()
    with pytest.raises(MlatError, match="`baseline` and `max_drop`"):
        write_report(max_drop=0.1)
    write_report(min_map=0.7, eps=1 / 255)


def test_audit_gate_rejects_chance_level_map_on_few_images(cli):
    """Every prediction is wrong under attack, yet AP on these four images is 0.75."""
    arrays = create_arrays(4)
    arrays.ground_truth[:] = [[1], [1], [1], [0]]
    logits = 2.0 * arrays.ground_truth - 1
    worst_logits = -logits[:, None].repeat(3, 1)
    write_audit("net", arrays, datasets={"clean_logits": logits, "worst_logits": worst_logits})
    assert cli("report", "--min-map", "0.2", fails="too little data").code == 1


@pytest.mark.parametrize("eps", [0.005, 0.0123, 1 / 256])
def test_audit_gate_selects_budget_as_report_shows_it(cli, eps):
    write_audit("net", create_arrays(eps=[eps]))
    shown_budget = cli("report").out.splitlines()[4].split()[0]
    assert "1 check" in cli("report", "--min-map", "0.01", "--eps", shown_budget).err


def test_audit_gate_includes_drop_of_label_with_other_spelling(cli):
    baseline = write_audit("old", create_arrays(labels=["hot dog", "cat"]))
    write_audit("new", create_arrays(labels=["Hot_Dog", "cat"], slopes=[4, 1]))
    cli("report", "--baseline", baseline, "--max-drop", "5%", exits=3)


def test_audit_gate_rejects_audit_without_label_of_baseline(cli):
    baseline = write_audit("old")
    write_audit("new", create_arrays().select_subset(np.arange(200), [0, 1, 2], [0, 1]))
    options = ("--baseline", baseline, "--max-drop", "5%")
    assert cli("report", *options, fails="lacks the baseline's bird").code == 1
