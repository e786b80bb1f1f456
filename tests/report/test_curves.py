import subprocess
import sys

import numpy as np
import pytest
from report_support import (
    FAILED_NORM,
    create_flag_columns,
    read_summary,
    write_run,
    write_verification,
)
from scipy import stats

from mlat.metrics import DISTORTIONS
from mlat.report.analysis.ranking import compute_ranks
from mlat.report.analysis.rates import compute_wilson_interval
from mlat.report.summary import summarise
from mlat.report.views.findings import create_verdicts

LEVEL = 1 / 255


@pytest.mark.parametrize("images", [1, 2, 7, 1000])
def test_wilson_interval_matches_scipy(images):
    for successes in {0, 1, images // 3, images - 1, images}:
        expected = stats.binomtest(successes, images).proportion_ci(method="wilson")
        assert compute_wilson_interval(successes, images) == pytest.approx(
            tuple(expected), abs=1e-12
        )


def test_compute_ranks_matches_scipy():
    table = np.random.default_rng(0).integers(0, 4, (9, 6))
    rows = [dict(zip(("rate", *DISTORTIONS), row, strict=True)) for row in table.tolist()]
    expected = stats.rankdata(table * [-1, 1, 1, 1, 1, 1], axis=0)
    assert [list(row.values()) for row in compute_ranks(rows)] == expected.tolist()


def test_report_imports_no_unneeded_library(cli):
    write_run("minimal", [0.01, FAILED_NORM], "minimal")
    code = """if True:
        import sys
        from mlat.commands.main import main
        assert main(["report", "runs"]) == 0
        assert not {"torch", "scipy", "matplotlib", "jinja2", "PIL"} & set(sys.modules)
        assert main(["report", "runs", "-o", "page.html"]) == 0
        assert not {"torch", "scipy"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


def test_minimum_norm_run_produces_curve_and_label_rates(cli):
    levels = np.array([3, 0.75, 3, 0.75, FAILED_NORM, 1.5, FAILED_NORM, 6])
    write_run("minimal", levels * LEVEL, "minimal", columns=create_flag_columns(8, unreachable=[4]))
    (curve,) = read_summary(cli)["curves"]
    assert curve["budgets"] == pytest.approx(np.array([0.75, 1.5, 3, 6]) * LEVEL)
    assert (curve["within"], curve["images"], curve["median"]) == ([2, 3, 5, 6], 8, 3 * LEVEL)
    assert [(e["label"], e["successes"], e["images"], e["median"]) for e in curve["labels"]] == [
        ("b", 4, 4, 0.75 * LEVEL),
        ("a", 2, 4, 3 * LEVEL),
    ]
    text = " ".join(cli("report").out.split())
    for line in ("1/255 25% 2/8", "2/255 38% 3/8", "8/255 75% 6/8", "Median budget: 3/255."):
        assert line in text
    assert "b hide 100% 4/4 51-100 0.75/255 a hide 50% 2/4" in text


@pytest.mark.parametrize("sizes", [[0.01, FAILED_NORM, FAILED_NORM], [FAILED_NORM] * 3])
def test_median_is_none_when_under_half_succeed(cli, sizes):
    write_run("minimal", sizes, "minimal")
    assert read_summary(cli)["curves"][0]["median"] is None
    assert "n/a, since under half succeed" in cli("report").out
    assert "enough to" not in cli("report", "--format", "html").out


def test_label_rates_separate_hiding_from_adding(cli):
    target = np.array([[False], [False], [True]])
    write_run(
        "minimal", [0.01, 0.01, FAILED_NORM], "minimal", labels=["a"], columns={"target": target}
    )
    labels = read_summary(cli)["curves"][0]["labels"]
    assert [(item["change"], item["rate"]) for item in labels] == [("hide", 1), ("forge", 0)]


def test_report_counts_unreachable_goals_and_warns_of_masking(cli):
    write_run(
        "mim",
        [0.03, *[FAILED_NORM] * 4],
        columns=create_flag_columns(5, unreachable=[1, 2], masked=[3]),
    )
    (entry,) = read_summary(cli)["runs"]
    assert [entry[name] for name in ("rate", "unreachable", "failures", "masked")] == [0.2, 2, 2, 1]
    result = cli("report")
    text = " ".join(result.out.split())
    assert "counted in the rate: mim on 2" in text and "not robustness: mim on 1" in text
    assert "masked gradients" in result.err
    (verdict,) = create_verdicts(summarise())
    assert "could meet 2 of those goals" in verdict.sentences[0] and "masked" in verdict.warning


def test_table_omits_unreachable_note_when_count_is_zero(cli):
    write_run("mim", [0.03, FAILED_NORM])
    assert "reach" not in cli("report").out


def test_sweeps_group_results_by_eps_or_nodes(cli):
    for eps, nodes, successes in [(0.01, 1, 1), (0.09, 1, 4), (0.01, 2, 0)]:
        sizes = [eps] * successes + [FAILED_NORM] * (4 - successes)
        path = write_run(f"{eps}-{nodes}", sizes, "pgd", eps, type="hide-nodes", nodes=nodes)
        write_verification(path, "a", "b")
    write_run("other", [0.05] * 4, "bim", 0.05, type="hide-nodes", nodes=1)
    actual = {
        (sweep["kind"], sweep["against"], metric): [
            (point[sweep["against"]], point["rates"][metric]["rate"]) for point in sweep["points"]
        ]
        for sweep in read_summary(cli)["sweeps"]
        for metric in {"success", "dr_g"} & set(sweep["points"][0]["rates"])
    }
    # Hiding the parent breaks the rule; hiding the child doesn't.
    assert actual == {
        ("run", "eps", "success"): [(0.01, 0.25), (0.09, 1)],
        ("run", "nodes", "success"): [(1, 0.25), (2, 0)],
        ("verify", "eps", "dr_g"): [(0.01, 1), (0.09, 0.5)],
        ("verify", "nodes", "dr_g"): [(1, 1), (2, None)],
    }


def test_worst_case_combines_runs_of_same_type_and_norm(cli):
    write_run("mim", [0.03, FAILED_NORM, FAILED_NORM, FAILED_NORM, FAILED_NORM], "mim")
    write_run("bim", [FAILED_NORM, 0.01, FAILED_NORM, FAILED_NORM, FAILED_NORM], "bim", 0.01)
    write_run("minimal", [FAILED_NORM, FAILED_NORM, 0.02, 0.05, FAILED_NORM], "minimal")
    write_run("l2", [0.001] * 5, "fg")
    write_run("other-type", [0.03] * 5, "mim", type="hide-all")
    cases = read_summary(cli)["worst_case"]
    assert [(c["type"], c["norm"], c["eps"], c["successes"], c["images"]) for c in cases] == [
        ("hide-single", "linf", 0.01, 1, 5),
        ("hide-single", "linf", 0.03, 3, 5),
        ("hide-single", "linf", None, 4, 5),
        ("hide-single", "l2", 1, 5, 5),
        ("hide-all", "linf", 0.03, 5, 5),
    ]
    (verdict,) = create_verdicts(summarise())
    assert verdict.sentences[0] == (
        "Attacks within an Linf budget of 0.03 can hide one label on 3 of 5 test images that the "
        "model labels correctly."
    )


def test_worst_case_excludes_images_attacked_at_other_budgets(cli):
    write_run("few", [0.03, FAILED_NORM], "mim")
    write_run("many", [FAILED_NORM] * 5 + [0.01], "bim", 0.01)
    actual = [(c["eps"], c["successes"], c["images"]) for c in read_summary(cli)["worst_case"]]
    assert actual == [(0.01, 1, 6), (0.03, 1, 2)]


def test_verdict_shows_every_type_at_headline_budget(cli):
    for kind, eps, successes in [("random", 0.01, 0), ("random", 0.02, 3), ("hide-all", 0.01, 2)]:
        write_run(
            f"{kind}-{eps}", [eps] * successes + [FAILED_NORM] * (4 - successes), eps=eps, type=kind
        )
    (verdict,) = create_verdicts(summarise())
    assert "0.01 can hide every label on 2 of 4" in verdict.sentences[0]
    assert [(case["eps"], case["rate"]) for case in verdict.primary_cases] == [
        (0.01, 0.5),
        (0.01, 0),
    ]


@pytest.mark.parametrize(
    ("sizes", "expected_text"),
    [
        ([0.03] * 7, "No label stands out"),
        ([FAILED_NORM, 0.03, FAILED_NORM, FAILED_NORM], "No label stands out"),
        ([FAILED_NORM, 0.03] * 3, ": b (hidden 3/3)."),
    ],
)
def test_verdict_names_weak_label_only_with_enough_images(cli, sizes, expected_text):
    write_run("mim", sizes)
    assert expected_text in create_verdicts(summarise())[0].sentences[-1]


def test_table_ranks_no_label_for_type_that_attacks_all(cli):
    write_run("minimal", [0.01, 0.02], "minimal", type="any")
    text = cli("report").out
    assert "Success by budget" in text and "Weakest labels" not in text
