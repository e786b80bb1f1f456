"""A report states its sample, pools no different inputs, and leaks and overwrites nothing."""

import csv
import io
import json
import os
import re
import shutil
from pathlib import Path

import h5py
import numpy as np
import pytest
from report_support import (
    FAILED_NORM,
    create_sample,
    read_summary,
    write_current_run,
    write_run,
    write_transfer,
)

from mlat.report.renderers.registry import FORMATS


def get_worst_cases(cli, field):
    return {
        case[field]: (case["successes"], case["images"]) for case in read_summary(cli)["worst_case"]
    }


@pytest.mark.parametrize(
    ("second_path", "expected_names"),
    [
        ("x/siteB/photos", ["siteA/photos (2026-05-04)", "siteB/photos (2026-05-04)"]),
        ("x/siteA/photos", ["photos (2026-05-04 10:00 UTC)", "photos (2026-05-04 11:00 UTC)"]),
    ],
)
def test_summary_separates_data_sets_with_same_name(cli, second_path, expected_names):
    for hour, path, size, eps in [
        (10, "x/siteA/photos", 0.01, 0.03),
        (11, second_path, FAILED_NORM, 0.02),
    ]:
        attributes = {
            "sample": create_sample(4, 4, data_hash=str(hour), data_path=path),
            "created": f"2026-05-04T{hour}:00:00+00:00",
        }
        write_current_run(hour, [size] * 4, eps=eps, attributes=attributes)
    assert get_worst_cases(cli, "data") == dict(zip(expected_names, [(4, 4), (0, 4)], strict=True))
    assert [len(item["methods"]) for item in read_summary(cli)["comparisons"]] == [1, 1]
    assert read_summary(cli)["sweeps"] == []


@pytest.mark.parametrize(
    ("columns", "attack_type"),
    [
        ({"digest": np.arange(9, 13, dtype=np.uint64)}, "hide-single"),
        ({"examined_logits": np.zeros((4, 2))}, "hide-all"),
    ],
)
def test_summary_separates_v1_data_sets_by_rows(cli, columns, attack_type):
    write_run("first", [0.01] * 4)
    write_run("prefix", [0.01] * 2, "bim")
    write_run("second", [FAILED_NORM] * 4, columns=columns, type=attack_type)
    assert sorted(get_worst_cases(cli, "data").values()) == [(0, 4), (4, 4)]


def test_summary_qualifies_duplicate_model_names(cli):
    for directory, size in [("a", 0.01), ("b", FAILED_NORM)]:
        attributes = {
            "model_file": [f"../{directory}/net.safetensors"],
            "created": "2026-05-04T10:00:00Z",
        }
        path = write_current_run(directory, [size] * 4, attributes=attributes)
        with h5py.File(path, "r+") as file:
            targets = json.loads(file.attrs["targets"]) | {"model_hash": directory}
            file.attrs["targets"] = json.dumps(targets)
    assert get_worst_cases(cli, "model") == {
        "a/net.safetensors (2026-05-04)": (4, 4),
        "b/net.safetensors (2026-05-04)": (0, 4),
    }


@pytest.mark.parametrize("format_name", FORMATS)
def test_every_format_includes_sample_counts(cli, format_name):
    write_current_run(
        "new",
        [FAILED_NORM] * 4,
        eligible="attacked",
        attributes={"sample": create_sample(217, 4, 13)},
    )
    text = cli("report", "--format", format_name).out
    if format_name == "csv":
        rows = [row for row in csv.DictReader(io.StringIO(text)) if row["section"] == "sample"]
        assert {row["metric"]: row["value"] for row in rows} == {
            "examined": "217",
            "eligible": "4",
            "unreadable": "13",
        }
    elif format_name == "json":
        assert json.loads(text)["runs"][0]["sample"] == {
            "examined": 217,
            "eligible": 4,
            "unreadable": 13,
        }
    else:
        words = " ".join(re.findall(r"\w+", re.sub(r"<[^>]*>", " ", text)))
        assert re.search("examined eligible unreadable (hline )?hide single 217 4 13", words)
        assert "whose attacked labels the model predicts correctly" in words


def test_v1_file_has_unknown_unreadable_count(cli):
    write_run("old", [FAILED_NORM] * 4, columns={"examined_logits": np.ones((9, 2))})
    assert "hide-single 9 4 unknown" in " ".join(cli("report").out.split())


@pytest.mark.parametrize("format_name", FORMATS)
@pytest.mark.parametrize("working_directory", [".", "elsewhere"])
def test_report_omits_absolute_paths_and_images(
    cli, tmp_path, monkeypatch, format_name, working_directory
):
    attributes = {
        "command": f"mlat attack --data={tmp_path}/photos",
        "targets_command": "mlat targets --earlier",
    }
    transfer = write_transfer(
        write_current_run("old", [0.01] * 4, attributes=attributes), "other", 1
    )
    Path("runs/cut.h5").write_text("half")
    Path(working_directory).mkdir(exist_ok=True)
    monkeypatch.chdir(working_directory)
    text = cli("report", tmp_path / transfer, tmp_path / "runs", "--format", format_name).out
    assert tmp_path.parent.name not in text and "earlier" not in text and "image/png" not in text


def test_gallery_is_opt_in_and_adds_notice(cli):
    write_run("mim", [0.01])
    notice = "This page contains images from the data set"
    page = cli("report", "--format", "html", "--gallery").out
    assert page.count("image/png") == 3 and notice in page
    assert notice not in cli("report", "--format", "html").out
    cli("report", "--gallery", fails="needs the html format")


@pytest.mark.parametrize("name", ["run.h5", "targets.h5", "trained.safetensors", "wordnet.json"])
def test_force_preserves_models_and_result_files(cli, name):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "v1", ".", dirs_exist_ok=True)
    content = Path(name).read_bytes()
    Path("symbolic.txt").symlink_to(name)
    Path("hard.txt").hardlink_to(name)
    for output in (name, "symbolic.txt", "hard.txt"):
        cli("report", "run.h5", "--json", "-o", output, "--force", fails="even --force")
        assert Path(output).read_bytes() == content


def test_forced_plots_replace_only_plots(cli):
    path = write_run("mim", [0.01])
    for _ in range(2):
        cli("report", "--plots", "plots", "--force")
    (plot,) = Path("plots").iterdir()
    path.replace(plot)
    cli("report", plot, "--plots", "plots", "--force", fails="even --force")
    assert len(read_summary(cli, plot)["runs"]) == 1


def test_force_preserves_named_pipe(cli):
    write_run("mim", [0.01])
    os.mkfifo("pipe")
    cli("report", "-o", "pipe", "--force", fails="not a regular file")
    assert Path("pipe").is_fifo()
