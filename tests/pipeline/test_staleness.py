"""No result is reused or resumed after the model or an image has changed."""

import os
from pathlib import Path

import numpy as np
import pytest
from channel_model import ChannelModel, write_dataset, write_image
from toys import read_hdf5

from mlat import api
from mlat.artifacts.result_writer import RowWriter
from mlat.data.fingerprints import compute_data_fingerprint
from mlat.data.loading import open_sources
from mlat.pipeline.staleness import are_logits_close

MODEL = ("--model", "channel_model:create_model")

SOURCE = (*MODEL, "--data", "photos")

# The margin is 5.5 levels: 3/255 fails, unless BIAS=-1.5 lowers it to 1.7; 8/255 succeeds.
WEAK_ATTACK = ("attack", *SOURCE, "--method", "bim", "--eps", "3/255", "--batch-size", 2)

STRONG_ATTACK = ("attack", *SOURCE, "--method", "bim", "--eps", "8/255")

IMAGE_COUNT = 6


@pytest.fixture(autouse=True)
def dataset(cli):
    write_dataset([(1, 1, 0), (0, 1, 1)] * 3)


def count_successes(result):
    return read_hdf5(result.paths[0])["success"].sum()


def replace_image(path, prediction, margin):
    status = path.stat()
    write_image(path, prediction, margin)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def interrupt_third_call(cli, monkeypatch, method_name, arguments):
    calls, original = [], getattr(RowWriter, method_name)

    def call_or_interrupt(*args, **kwargs):
        calls.append(args)
        if len(calls) == 3:
            raise KeyboardInterrupt
        original(*args, **kwargs)

    monkeypatch.setattr(RowWriter, method_name, call_or_interrupt)
    cli(*arguments, exits=130)


def test_changed_logits_create_new_run_and_mark_other_runs_stale(cli, monkeypatch):
    cli(*WEAK_ATTACK, "--limit", 3)
    assert count_successes(cli(*WEAK_ATTACK)) == 0
    assert "finished earlier" in cli(*WEAK_ATTACK).err
    monkeypatch.setenv("BIAS", "-1.5")
    result = cli(*WEAK_ATTACK)
    assert count_successes(result) == IMAGE_COUNT
    assert list(Path("runs").glob("*.h5")) == result.paths
    assert len(list(Path("runs").glob("*.stale"))) == 2


def test_changed_gradient_creates_new_run_and_marks_transfer_stale(cli, monkeypatch):
    monkeypatch.setenv("GRADIENT_SIGN", "-1")
    assert count_successes(cli(*STRONG_ATTACK)) == 0
    cli("transfer", *MODEL)
    monkeypatch.setenv("GRADIENT_SIGN", "1")
    result = cli(*STRONG_ATTACK)
    assert count_successes(result) == IMAGE_COUNT
    assert list(Path("runs").glob("*.h5")) == result.paths


def test_changed_victim_creates_new_transfer(cli, monkeypatch):
    cli(*STRONG_ATTACK)
    before = read_hdf5(cli("transfer", *MODEL).paths[0])
    assert read_hdf5(cli("transfer", *MODEL).paths[0])["created"] == before["created"]
    monkeypatch.setenv("BIAS", "-3")
    after = read_hdf5(cli("transfer", *MODEL).paths[0])
    assert after["clean_logits"] == pytest.approx(before["clean_logits"] - 3, abs=1e-4)


@pytest.mark.parametrize("method_name", ["write_batch", "save_progress"])
def test_partial_file_of_another_model_is_discarded(cli, monkeypatch, method_name):
    interrupt_third_call(cli, monkeypatch, method_name, WEAK_ATTACK)
    monkeypatch.setenv("BIAS", "-1.5")
    result = cli(*WEAK_ATTACK)
    assert count_successes(result) == IMAGE_COUNT and "Resuming" not in result.err


@pytest.mark.parametrize("method_name", ["write_batch", "save_progress"])
@pytest.mark.parametrize("force", [False, True])
def test_only_force_discards_a_current_partial_file(cli, monkeypatch, method_name, force):
    interrupt_third_call(cli, monkeypatch, method_name, WEAK_ATTACK)
    assert ("Resuming" in cli(*WEAK_ATTACK, *["--force"] * force).err) != force


def test_targets_of_a_changed_model_are_rejected(cli, monkeypatch):
    targets = cli("targets", *SOURCE)
    monkeypatch.setenv("BIAS", "-1.5")
    cli("attack", *targets.paths, *MODEL, fails="has changed since")
    cli("attack", *MODEL, pipe=targets.out, fails="has changed since")


@pytest.mark.parametrize("metadata_changes", [True, False])
def test_replaced_images_create_new_run(cli, monkeypatch, metadata_changes):
    if not metadata_changes:  # As on file systems without a change time.
        monkeypatch.setattr("mlat.pipeline.targets.hash_data_metadata", lambda *_: "constant")
    replace_image(Path("photos/0.bmp"), (0, 0, 0), 5.5)
    assert count_successes(cli(*STRONG_ATTACK)) == IMAGE_COUNT - 1
    replace_image(Path("photos/0.bmp"), (1, 1, 0), 5.5)  # Examined, but not eligible before.
    assert count_successes(cli(*STRONG_ATTACK)) == IMAGE_COUNT
    replace_image(Path("photos/1.bmp"), (0, 1, 1), 40.5)
    assert count_successes(cli(*STRONG_ATTACK)) == IMAGE_COUNT - 1
    data_hashes = [read_hdf5(path)["sample"]["data_hash"] for path in Path("runs").glob("*.h5")]
    assert len(set(data_hashes)) == len(data_hashes) == (3 if metadata_changes else 1)


def test_training_data_hash_depends_only_on_content():
    def hash_data():
        return compute_data_fingerprint(open_sources([api.DataSource("photos")]), ["test"])

    original = hash_data()
    Path("photos/0.bmp").touch()
    assert hash_data() == original
    replace_image(Path("photos/0.bmp"), (1, 1, 0), 6.5)
    assert hash_data() != original


def test_logit_comparison_tolerates_rounding():
    logits = np.array([[0.5, -3, 40]], np.float32)
    assert are_logits_close(logits, logits * (1 + 1e-5))
    assert not are_logits_close(logits, logits + np.array([0.01, 0, 0]))


@pytest.mark.parametrize(("gradient_sign", "transfer_count"), [("-1", 0), ("1", 1)])
def test_forced_run_with_other_results_marks_transfer_stale(
    cli, monkeypatch, gradient_sign, transfer_count
):
    cli(*STRONG_ATTACK)
    cli("transfer", *MODEL)
    monkeypatch.setenv("GRADIENT_SIGN", gradient_sign)
    cli(*STRONG_ATTACK, "--force")
    assert len(list(Path("runs").glob("*-to-*.h5"))) == transfer_count


def test_reused_transfer_refers_to_the_moved_run(cli):
    (run,) = cli(*STRONG_ATTACK).paths
    expected = cli("transfer", run, *MODEL).paths
    result = cli("transfer", run.rename("moved.h5"), *MODEL)
    assert result.paths == expected
    assert read_hdf5(*result.paths)["run_file"] == ["../moved.h5"]


def test_transfer_rejects_victim_with_nan_logits(cli, monkeypatch):
    cli(*STRONG_ATTACK)
    forward = ChannelModel.forward

    def return_nan_on_smooth_images(self, pixels):
        return forward(self, pixels).where(pixels.std((1, 2, 3))[:, None] > 0.1, np.nan)

    monkeypatch.setattr(ChannelModel, "forward", return_nan_on_smooth_images)
    cli("transfer", *MODEL, fails="NaN or infinity on a clean image")


def test_stages_log_warnings_without_a_watcher(monkeypatch, caplog):
    monkeypatch.setenv("GRADIENT_SIGN", "-1")
    Path("photos/0.bmp").write_text("not an image")
    for bias in ("0", "-1.5"):
        monkeypatch.setenv("BIAS", bias)
        api.attack(model=MODEL[1], data="photos", method="bim", eps=1 / 255)
    warnings = " ".join(item.message for item in caplog.records if item.levelname == "WARNING")
    assert all(text in warnings for text in ("0.bmp", "useless gradient", ".stale"))
