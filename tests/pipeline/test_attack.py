"""`mlat attack`: output files, pipes, reuse and resumption."""

import os
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import h5py
import numpy as np
import pytest
import timm
import torch
from peers import NormalizedModel
from PIL import Image
from safetensors.torch import load_file
from toys import read_hdf5

from mlat import api
from mlat.artifacts.result_writer import Output, RowWriter, write_result
from mlat.attacks.registry import list_attacks

MLAT = str(Path(sys.executable).with_name("mlat"))

QUICK_ARGUMENTS = ("--method", "bim", "--steps", 3, "--limit", 12)


def test_run_success_matches_plain_h5py_and_timm(shapes_cli):
    targets = shapes_cli("targets", "--type", "hide-single,random", "--limit", 8)
    runs = shapes_cli(
        "attack",
        "--method",
        ",".join(list_attacks()),
        "--steps",
        12,
        "--queries",
        12,
        pipe=targets.out,
    ).paths
    weights = load_file("model.safetensors")
    network = timm.create_model("test_resnet", num_classes=14)
    network.load_state_dict(
        {k.removeprefix("body.").replace("head.", "fc."): v for k, v in weights.items()}
    )
    model = NormalizedModel(
        network, network.pretrained_cfg["mean"], network.pretrained_cfg["std"]
    ).eval()
    successes = []
    assert len(runs) == 2 * len(list_attacks())
    for run in map(read_hdf5, runs):
        assert (run["clean"].dtype, run["delta"].dtype, run["success"].dtype) == (
            np.uint8,
            np.float16,
            bool,
        )
        images = (run["clean"].astype(np.float32) + run["delta"]) / 255
        logits = model(torch.from_numpy(images)).detach().numpy()
        matches_target = (logits >= 0) == run["target"]
        assert np.array_equal(run["success"], (matches_target | ~run["constrained"]).all(1))
        assert np.array_equal(run["flipped"], (matches_target | ~run["attacked"]).all(1))
        assert logits == pytest.approx(run["logits"], abs=1e-3)
        assert 0 <= images.min() <= images.max() <= 1
        settings = run["attack"]["settings"]
        order = {"linf": np.inf, "l2": 2, "l1": 1}[settings["norm"]]
        sizes = np.linalg.norm(run["delta"].astype(float).reshape(8, -1), order, axis=1) / 255
        assert sizes == pytest.approx(run[settings["norm"]]) and sizes.max() <= (
            settings["eps"] or np.inf
        )
        assert (run["format"], run["format_version"], run["seed"]) == ("mlat-run", 1, 0)
        assert run["command"].startswith("mlat attack --method")
        successes += run["success"].tolist()
    assert 0.2 < np.mean(successes) < 0.9


def test_attack_reuses_identical_job_and_separates_others(shapes_cli):
    (run,) = shapes_cli("attack", *QUICK_ARGUMENTS).paths
    written = run.stat().st_mtime_ns
    piped = shapes_cli(
        "attack",
        *QUICK_ARGUMENTS[:4],
        "--batch-size",
        5,
        pipe=shapes_cli("targets", *QUICK_ARGUMENTS[4:]).out,
    )
    assert piped.paths == [run] and run.stat().st_mtime_ns == written
    others = [
        shapes_cli("attack", *QUICK_ARGUMENTS, *extra_options).paths[0]
        for extra_options in (["--eps", "0.5/255"], ["--early-stop"], ["--seed", 1])
    ]
    assert len({run, *others}) == 4
    assert Path("adv.h5").resolve() == others[-1].resolve()


def test_attack_does_not_reuse_run_of_earlier_method_revision(shapes_cli):
    targets = shapes_cli("targets", "--limit", 2).paths
    spec = api.get_attack("auto")
    earlier_runs = api.attack(targets, method=replace(spec, revision=spec.revision - 1), steps=1)
    assert api.attack(targets, steps=1) != earlier_runs


@pytest.mark.parametrize("steps", [None, 30])
def test_sweep_includes_budgets_with_different_default_steps(shapes_cli, steps):
    targets = shapes_cli("targets", "--limit", 1).paths
    summary = api.summarise(api.attack(targets, method="bim", eps=[0.004, 0.03], steps=steps))
    assert {run["settings"]["steps"] for run in summary["runs"]} == {30, steps or 100}
    assert len(summary["sweeps"]) == 1


def test_attack_keeps_existing_files_without_force(shapes_cli):
    Path("adv.h5").write_text("mine")
    Path("out.h5").write_text("mine")
    shapes_cli("attack", *QUICK_ARGUMENTS, "-o", "out.h5", fails="--force")
    assert Path("out.h5").read_text() == "mine"
    shapes_cli("attack", *QUICK_ARGUMENTS, "-o", "out.h5", "--force")
    assert "finished earlier" in shapes_cli("attack", *QUICK_ARGUMENTS, "-o", "out.h5").err
    shapes_cli("attack", *QUICK_ARGUMENTS, "--eps", 0.01, "-o", "out.h5", fails="--force")
    assert Path("adv.h5").read_text() == "mine"


def assert_same_results(first, second):
    first, second = read_hdf5(first), read_hdf5(second)
    for name in ("id", "clean", "delta", "success", "logits", "examined_logits"):
        assert np.array_equal(first[name], second[name]), name


def test_attack_resumes_after_interrupt_during_sampling(shapes_cli, monkeypatch):
    options = (
        "attack",
        *QUICK_ARGUMENTS,
        "--type",
        "extreme",
        "--eligible",
        "all",
        "--batch-size",
        2,
    )
    progress_calls, save_progress = [], RowWriter.save_progress

    def interrupt_save(writer, *progress):
        progress_calls.append(progress[0])
        if len(progress_calls) == 3:
            raise KeyboardInterrupt
        save_progress(writer, *progress)

    monkeypatch.setattr(RowWriter, "save_progress", interrupt_save)
    assert "Interrupted" in shapes_cli(*options, "-o", "runs/resumed.h5", exits=130).err
    shapes_cli("report", fails="mlat attack")
    shapes_cli(*options, "-o", "runs/resumed.h5")
    assert progress_calls[:7] == [2, 4, 6, 6, 8, 10, 12]
    shapes_cli(*options, "-o", "whole.h5", "--force")
    assert_same_results("runs/resumed.h5", "whole.h5")
    assert not list(Path().rglob("*.partial"))


def test_write_result_rejects_a_second_process(tmp_path):
    second = (
        "from mlat.artifacts.result_writer import *\n"
        "write_result(Output(Path('a.h5'), 'job'), {}).__enter__()"
    )
    with write_result(Output(tmp_path / "a.h5", "job"), {}) as writer:
        writer.write_rows(0, id=["first"])
        writer.save_progress(1)
        second_process = subprocess.run(
            [sys.executable, "-c", second], cwd=tmp_path, capture_output=True, text=True
        )
    assert "Another process is writing" in second_process.stderr
    assert read_hdf5(tmp_path / "a.h5")["id"].tolist() == ["first"]


def test_attack_reuses_job_finished_by_another_process(shapes_cli):
    targets = shapes_cli("targets", "--limit", 2).paths
    others = []

    def run_competing_job(_):
        others.extend(api.attack(targets, method="fg"))

    runs = api.attack(targets, method=["fgs", "fg"], on_run_finished=run_competing_job)
    assert others[0] == runs[1] and sorted(Path("runs").iterdir()) == sorted(runs)


def test_summarise_reads_a_run_that_is_open(shapes_cli):
    (run,) = shapes_cli("attack", *QUICK_ARGUMENTS).paths
    with h5py.File(run):
        assert api.summarise([run])["runs"][0]["images"] == 12


def test_write_result_overwrites_text_after_a_kill(tmp_path):
    killed = (
        "from mlat.artifacts.result_writer import *\n"
        "with write_result(Output(Path('a.h5'), 'job'), {}) as writer:\n"
        "  writer.write_rows(0, id=['first']); writer.save_progress(1)\n"
        "  writer.write_rows(1, id=['lost']); os._exit(0)"
    )
    subprocess.run([sys.executable, "-c", killed], cwd=tmp_path, check=True)
    with write_result(Output(tmp_path / "a.h5", "job"), {}) as writer:
        writer.write_rows(writer.progress[0], id=["second"])
    assert read_hdf5(tmp_path / "a.h5")["id"].tolist() == ["first", "second"]


def test_attack_accepts_moved_files(shapes_cli, tmp_path_factory):
    (targets,) = shapes_cli("targets", "--limit", 4).paths
    new_directory = tmp_path_factory.mktemp("elsewhere")
    for name in ("targets", "model.safetensors"):
        shutil.move(name, new_directory)
    (run,) = shapes_cli("attack", new_directory / targets, "--method", "fgs").paths
    (new_directory / "model.safetensors").rename("renamed.safetensors")
    shapes_cli("attack", new_directory / targets, fails="has moved or changed")
    shapes_cli(
        "attack", new_directory / targets, "--method", "fg", "--model", "renamed.safetensors"
    )
    assert "fgs" in shapes_cli("report", shutil.move(run, new_directory)).out


def test_reused_targets_refer_to_the_moved_model(shapes_cli):
    expected = shapes_cli("targets", "--limit", 2).paths
    Path("models").mkdir()
    model = shutil.move("model.safetensors", "models")
    targets = shapes_cli("targets", "--limit", 2, "--model", model, "--data", "shapes")
    assert targets.paths == expected
    assert "/2 succeeded" in shapes_cli("attack", "--method", "fgs", pipe=targets.out).err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--method bimm", "Did you mean 'bim'"),
        ("--eps -0.1", "--eps must be zero or more"),
        ("--eps nan", "--eps must be zero or more"),
        ("--eps 8", "Try 8/255"),
        ("--eps 1/0", "--eps takes a number"),
        ("--method bim,fg --eps 0.1", "different norms"),
        ("--method fgs --early-stop", "--early-stop has no effect"),
        ("--method slide --norm l2", "slide has no l2 form"),
        ("--precision half", "Unknown precision"),
        ("--device cuda:99", "--device cpu"),
        ("--batch-size 0", "--batch-size must be at least 1"),
        ("--seed 99999999999999999999999", "--seed"),
        ("-o out.json", "End it in .h5"),
        ("--type hide-all,random -o one.h5", "Name a directory"),
        ("--steps many", "--steps"),
        ("--smoothing 1e308", "0.1 to 100"),
        ("--surrogate absent.safetensors", "absent.safetensors"),
        ("--surrogate=", "name is empty"),
        ("--type flip --nodes 11", "more than the 10"),
        ("some.h5 --limit 3", "not both"),
        ("--model absent.safetensors", "`mlat train`"),
        ("--method bim,mim -o one.h5", "Name a directory"),
    ],
)
def test_attack_rejects_invalid_options_before_any_work(shapes_cli, options, message):
    shapes_cli("attack", *options.split(), fails=message)
    assert sorted(path.name for path in Path().iterdir()) == ["model.safetensors", "wordnet.json"]


@pytest.mark.parametrize("command", ["attack", "transfer", "verify", "report"])
def test_commands_reject_invalid_result_files(shapes_cli, command):
    (targets,) = shapes_cli("targets", "--limit", 2).paths
    (run,) = shapes_cli("attack", targets, "--method", "fgs").paths
    valid_file, wrong_kind_file = (targets, run) if command == "attack" else (run, targets)
    Path("cut.h5").write_bytes(valid_file.read_bytes()[:5000])
    h5py.File("foreign.h5", "w").close()
    shapes_cli(command, "absent.h5", fails="There is no file absent.h5")
    shapes_cli(command, "cut.h5", fails="truncated")
    shapes_cli(command, "model.safetensors", fails="not an HDF5 file")
    shapes_cli(command, "foreign.h5", fails="not made by mlat")
    shapes_cli(command, wrong_kind_file, fails="file is needed here")
    shapes_cli(command, pipe="", fails="The pipe is empty")


@pytest.mark.parametrize(
    "command", ["targets --model", "model info", "model eval", "graph build --model"]
)
def test_commands_reject_invalid_model_files(shapes_cli, command):
    Path("cut.safetensors").write_bytes(Path("model.safetensors").read_bytes()[:50_000])
    for name in ("cut.safetensors", "wordnet.json"):
        shapes_cli(*command.split(), name, fails="truncated or is not a safetensors file")


def replace_logits(file, storage_kind):
    shape = file["logits"].shape
    del file["logits"]
    if storage_kind == "link":
        file["logits"] = h5py.ExternalLink("other.h5", "logits")
    elif storage_kind == "external":
        file.create_dataset("logits", shape, "f4", external="wordnet.json")
    else:
        file.create_dataset("logits", (shape[0], 1 << 40), "f4", chunks=(1, 8))


@pytest.mark.parametrize(
    ("storage_kind", "message"),
    [("link", "is a link"), ("external", "not an array in this file"), ("huge", "more than 8 GiB")],
)
def test_report_rejects_links_and_oversized_datasets(shapes_cli, storage_kind, message):
    (run,) = shapes_cli("attack", *QUICK_ARGUMENTS).paths
    shutil.copy(run, "other.h5")
    with h5py.File(run, "r+") as file:
        replace_logits(file, storage_kind)
    shapes_cli("report", fails=message)


def test_report_rejects_a_later_format_version(shapes_cli):
    (run,) = shapes_cli("attack", *QUICK_ARGUMENTS).paths
    with h5py.File(run, "r+") as file:
        file.attrs["format_version"] = 2
    shapes_cli("report", run, fails="Upgrade mlat")


def test_commands_pipe_paths_and_import_torch_only_when_needed(shapes_cli):
    environment = os.environ | {"PATH": f"{Path(MLAT).parent}:{os.environ['PATH']}"}
    pipeline = "mlat targets --limit 4 | mlat attack --method fgs,bim | mlat verify | mlat report"
    process = subprocess.run(
        pipeline, shell=True, env=environment, capture_output=True, text=True, check=True
    )
    assert "Ranking scores" in process.stdout and "Verification" in process.stdout
    import_check = (
        "import sys; from mlat.commands.main import main\n"
        "assert 'numpy' not in sys.modules\n"
        "for words in '--help', 'report', 'verify', 'graph build': assert not main(words.split())\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", import_check], stdin=subprocess.DEVNULL, check=True)


def test_commands_never_replace_their_input(shapes_cli):
    shapes_cli("targets", "--limit", 2, "-o", "t.h5")
    for output in ("t.h5", "new/../t.h5"):
        shapes_cli("attack", "t.h5", "-o", output, "--force", fails="this command's input")
    model = "model.safetensors"
    shapes_cli("graph", "build", "-o", model, "--force", fails="this command's input")
    shapes_cli("attack", "t.h5", "--method", "fgs", "-o", "r.h5")
    for command in ("verify", "transfer"):
        shapes_cli(command, "adv.h5", "-o", "r.h5", "--force", fails="this command's input")
    assert read_hdf5("r.h5")["format"] == "mlat-run"


def test_attack_keeps_file_created_during_the_run_and_resumes(shapes_cli, monkeypatch):
    (targets,) = shapes_cli("targets", "--limit", 4).paths
    save_progress = RowWriter.save_progress
    monkeypatch.setattr(
        RowWriter,
        "save_progress",
        lambda *call: (save_progress(*call), Path("r.h5").write_text("mine")),
    )
    shapes_cli("attack", targets, "--method", "fgs", "-o", "r.h5", fails="Another process created")
    assert Path("r.h5").rename("moved").read_text() == "mine"
    assert "after 4 of 4" in shapes_cli("attack", targets, "--method", "fgs", "-o", "r.h5").err


def test_attack_creates_new_run_when_more_images_are_examined(shapes_cli):
    options = (
        "attack",
        "--method",
        "fgs",
        "--type",
        "reduction",
        "--label",
        "star",
        "--data",
        "mine",
    )
    (progress_calls,) = map(
        read_hdf5, shapes_cli("targets", "--type", "extreme", "--limit", 30).paths
    )
    has_star = progress_calls["clean_logits"][:, progress_calls["labels"] == "star"][:, 0] > 0
    Path("mine").mkdir()
    examined = []
    for rows in (has_star, ~has_star):
        for name, pixels in zip(
            progress_calls["id"][rows], progress_calls["clean"][rows], strict=True
        ):
            Image.fromarray(pixels.transpose(1, 2, 0)).save(f"mine/{name}.png")
        examined.append(len(read_hdf5(shapes_cli(*options).paths[0])["examined_logits"]))
    assert examined == [has_star.sum(), 30]
