import shutil
from pathlib import Path

import pytest
from report_support import FAILED_NORM, write_current_run, write_transfer

from mlat.artifacts.result_reader import AttackInfo, read_result
from mlat.errors import MlatError
from mlat.report.analysis.method_properties import read_method_properties
from mlat.report.gates.runs import RateExceededError
from mlat.report.renderers.registry import FORMATS
from mlat.report.summary import summarise
from mlat.report.writer import write_report

pytestmark = pytest.mark.usefixtures("cli")


def write_external_run(eps, step_size, **properties):
    properties = {"is_minimum_norm": False, "has_default_step_size": False} | properties
    settings = {"norm": "linf", "eps": eps, "steps": 10, "step_size": step_size}
    attack = {"method": "not-installed", "settings": settings}
    attributes = {"attack": attack, "method_properties": properties}
    return write_current_run(eps, [0.01, FAILED_NORM], attributes=attributes)


@pytest.mark.parametrize("format_name", FORMATS)
def test_write_report_saves_returned_text(format_name):
    path = write_current_run("mim", [0.03, FAILED_NORM])
    report = write_report(str(path), "output", format=format_name)
    assert Path("output").read_text("utf-8") == report.text
    assert "hide-single" in report.text.replace("{}", "")
    assert report.summary["runs"][0]["rate"] == 0.5


def test_write_report_writes_output_before_gate_fails():
    write_current_run("mim", [0.03] * 10 + [FAILED_NORM] * 90)
    with pytest.raises(RateExceededError) as raised:
        write_report(output="report.md", fail_above="5%")
    assert "10% 10/100" in raised.value.violations[0]
    assert Path("report.md").exists()
    with pytest.raises(MlatError, match="`fail_above` can't pass"):
        write_report(fail_above=0.15)
    write_report(fail_above=0.2)


@pytest.mark.parametrize("is_minimum_norm", [False, True])
def test_external_method_has_curve_if_stored_as_minimum_norm(is_minimum_norm):
    path = write_external_run(None, 0, is_minimum_norm=is_minimum_norm)
    write_transfer(path, "victim", 1)
    summary = summarise()
    assert len(summary["curves"]) == int(is_minimum_norm)
    assert summary["transfer"][0]["minimises"] is is_minimum_norm


@pytest.mark.parametrize("is_default", [False, True])
def test_external_method_has_sweep_if_step_size_is_default(is_default):
    for eps in (0.01, 0.02):
        write_external_run(eps, eps / 10, has_default_step_size=is_default)
    assert len(summarise()["sweeps"]) == int(is_default)


@pytest.mark.parametrize(
    ("method", "norm", "eps", "step_size", "expected"),
    [
        ("bim", "linf", 0.01, 0.001, True),
        ("bim", "linf", 0.09, 0.09 / 30, True),
        ("bim", "linf", 0.09, 0.001, False),
        ("slide", "l1", 300, 30.0, True),
        ("jsma", "linf", 0.1, 0.1, True),
        ("jsma", "linf", None, 0.015, True),
        ("auto", "l2", 1.0, 0.0, True),
    ],
)
def test_v1_file_derives_default_step_size(method, norm, eps, step_size, expected):
    shutil.copy(Path(__file__).parents[1] / "fixtures" / "v1" / "run.h5", "run.h5")
    attack = AttackInfo(method, {"norm": norm, "eps": eps, "steps": 30, "step_size": step_size})
    with read_result(Path("run.h5")) as file:
        assert read_method_properties(file, attack).has_default_step_size is expected
