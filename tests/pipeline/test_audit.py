"""`mlat audit`: its files, reuse and resumption."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from channel_model import write_dataset
from toys import read_hdf5

from mlat.auditing.worker import AuditWorker

AUDIT = ["audit", "--model", "imported.safetensors", "--eps", "4/255", "--batch-size", 1]
MODEL_CODE = """
import os, torch
class Model(torch.nn.Module):
    labels, input_size = ["cat", "dog", "car", "bus"], 4
    def forward(self, images):
        scale = float(os.environ.get("GRADIENT_SCALE", 1))
        images = scale * images + (1 - scale) * images.detach()
        if "ROUNDS_PIXELS" in os.environ:
            images = images + ((255 * images).round() / 255 - images).detach()
        return 20 * images.mean((1, 3)) - 3
"""


@pytest.fixture
def audit_cli(cli):
    shutil.copytree(Path(__file__).parents[1] / "fixtures" / "v1", ".", dirs_exist_ok=True)
    return cli


def test_audit_writes_one_file_per_model(audit_cli):
    paths = audit_cli(*AUDIT, "--model", "trained.safetensors", "--limit", 3).paths
    first, second = map(read_hdf5, paths)
    assert [path.parent for path in paths] == [Path("runs")] * 2
    assert np.array_equal(first["digest"], second["digest"])
    assert first["worst_logits"].shape == (3, 1, 4) and first["sample"]["examined"] == 3
    assert "clean" not in first and not any(name.startswith("journal") for name in first)
    assert str(Path.cwd()).encode() not in paths[0].read_bytes()
    assert "imported" in audit_cli("report", pipe=f"{paths[0]}\n{paths[1]}\n").out


def test_audit_json_has_documented_keys(audit_cli):
    figures = json.loads(audit_cli(*AUDIT, "--limit", 2, "--json").out)
    assert figures["images"] == 2 and figures["gradients"] > 0
    assert {"map", "recall", "exact_match"} <= set(figures["clean"])
    keys = {"eps", "map", "joint_map", "recall", "false_positive_rate", "exact_match"}
    assert keys <= set(figures["robust"][0]) and isinstance(figures["warnings"], list)


def test_interrupted_audit_resumes_bit_exactly(audit_cli, monkeypatch):
    run_task = AuditWorker.run_task
    tasks = []

    def count_tasks(worker, task):
        tasks.append(task)
        if len(tasks) == failing_index:
            raise KeyboardInterrupt
        return run_task(worker, task)

    monkeypatch.setattr(AuditWorker, "run_task", count_tasks)
    failing_index = 0
    audit_cli(*AUDIT, "--limit", 3, "-o", "whole.h5")
    task_count = len(tasks)
    failing_index = 2 * task_count - 1
    audit_cli(*AUDIT, "--limit", 3, "-o", "resumed.h5", exits=130)
    assert "Resuming" in audit_cli(*AUDIT, "--limit", 3, "-o", "resumed.h5").err
    assert len(tasks) < 2 * task_count + 5
    uninterrupted, resumed = read_hdf5("whole.h5"), read_hdf5("resumed.h5")
    for name in ("worst_logits", "joint_logits", "min_budgets", "step_counts", "gradients"):
        assert np.array_equal(uninterrupted[name], resumed[name])
    assert uninterrupted["audit"] == resumed["audit"]


def test_audit_is_reused_until_image_or_model_changes(audit_cli, monkeypatch):
    Path("audited_model.py").write_text(MODEL_CODE)
    command = ["audit", "--model", "audited_model:Model", "--data", "photos", "--eps", 0.01]
    (path,) = audit_cli(*command).paths
    assert "finished earlier" in audit_cli(*command).err
    monkeypatch.setenv("GRADIENT_SCALE", "2")
    assert "finished earlier" not in audit_cli(*command).err
    assert "finished earlier" in audit_cli(*command).err
    monkeypatch.setenv("ROUNDS_PIXELS", "1")  # The same clean logits, and the same gradients.
    assert "finished earlier" not in audit_cli(*command).err
    shutil.copy("photos/0.png", "photos/19.png")
    assert audit_cli(*command).paths != [path]


def test_unreadable_images_are_counted(audit_cli):
    Path("photos/19.png").write_text("not an image")
    result = audit_cli(*AUDIT[:-2], "--limit", 6)
    assert read_hdf5(result.paths[0])["sample"]["unreadable"] == 1 and "19.png" in result.err


def test_baseline_from_copied_data_passes_gate(cli):
    write_dataset([(1, 0, 0), (0, 1, 1), (1, 1, 0)] * 14)
    shutil.copytree("photos", "checkout/photos")
    options = ["audit", "--model", "channel_model:create_model", "--eps", "1/255"]
    cli(*options, "--data", "photos", "-o", "baseline.h5")
    cli(*options, "--data", "checkout/photos", "-o", "current.h5")
    cli("report", "current.h5", "--baseline", "baseline.h5", "--max-drop", 0.2, "--min-map", 0.5)
    cli(*options[:-1], "8/255", "--data", "photos", "-o", "large.h5")
    cli("report", "large.h5", "--min-recall", "red=0.5", exits=3)


def test_audit_applies_options_of_code_model(cli):
    write_dataset([(1, 0, 0), (0, 0, 1)])
    options = ["--model", "channel_model:create_model", "--data", "photos", "--eps", "1/255"]
    (path,) = cli("audit", *options, "--channels", "bgr", "--model-output", "logits").paths
    audit = read_hdf5(path)
    assert "BGR" in audit["audit"]["preprocessing"]
    assert np.array_equal(audit["clean_logits"] > 0, audit["ground_truth"][:, ::-1])
