"""Distributed execution, kills, a full disk and out-of-memory errors change no result."""

import os
import shutil
import socket
import subprocess
import sys
import time
from functools import partial
from pathlib import Path

import channel_model
import kills
import numpy as np
import pytest
import torch
from channel_model import write_dataset
from safetensors.torch import load_file
from toys import create_conv_model, create_noisy_images, read_hdf5

from mlat.api import Watcher, attack_images
from mlat.artifacts.model_file import read_card
from mlat.artifacts.result_writer import RowWriter
from mlat.attacks.context import AttackContext
from mlat.models.classifier import Classifier

ATTACK = ["--method", "pgd", "--steps", "3", "--step-size", "0.01", "--batch-size", "2"]
EXTERNAL_ATTACK = """
from mlat.api import get_attack, register_attack

@register_attack("external")
def run_attack(context, config):
    get_attack("pgd").load_function()(context, config)
"""
API_SCRIPT = """
import weakref
import torch.distributed
from mlat.runtime.distributed import initialize_process_group

with initialize_process_group() as distributed:
    from mlat import api  # As in a command, timm is imported after the group is created.

    get_group = weakref.ref(torch.distributed.group.WORLD)
    victims = [api.load_model("model.safetensors")]
    paths = api.transfer(["one.h5"], victims, output="replay-two.h5",
                         batch_size=2, distributed=distributed)
    assert distributed.world_size == 2 and list(map(str, paths)) == ["replay-two.h5"]
    model = api.harden("small.safetensors", adversarial=8 / 255, epochs=1, learning_rate=1e-12,
                       precision="fp32", output="two.safetensors", distributed=distributed)
    assert model.card.thresholds == api.load_model(model.path).card.thresholds
assert get_group() is None, "The group's threads would still run at interpreter exit."
"""


def start_ranks(*arguments, entry_point=("-m", "mlat")):
    """Start two processes with torchrun's environment, so that a test can kill one."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    job = {"TORCHELASTIC_RUN_ID": "test", "WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    job |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    return [
        subprocess.Popen(
            [sys.executable, *entry_point, *map(str, arguments)],
            env=os.environ | job | {"RANK": rank, "LOCAL_RANK": rank},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        for rank in "01"
    ]


def wait_for_ranks(processes):
    """Return the stdout of rank 0, and assert that rank 1 printed nothing."""
    printed = [process.communicate(timeout=120) for process in processes]
    assert [process.returncode for process in processes] == [0, 0], printed
    assert printed[1][0] == ""
    return printed[0][0]


def assert_results_equal(first, second, required_names=("id", "logits", "success")):
    first, second = read_hdf5(first), read_hdf5(second)
    arrays = [name for name, value in first.items() if isinstance(value, np.ndarray)]
    assert set(required_names) <= set(arrays)
    for name in arrays:
        assert np.array_equal(first[name], second[name], first[name].dtype.kind == "f"), name


def test_two_ranks_match_single_process(shapes_cli, training_arguments):
    Path("external_attack.py").write_text(EXTERNAL_ATTACK)
    options = ["attack", "--limit", 12, *ATTACK[2:], "--method", "external_attack:run_attack"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2, "-m", "mlat"]
    process = subprocess.run(
        [*map(str, command), *map(str, options), "-o", "two.h5"],
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PET_LOCAL_ADDR": "127.0.0.1"},
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
    )
    assert (process.returncode, process.stdout) == (0, "two.h5\n"), process.stderr
    shapes_cli(*options, "-o", "one.h5")
    assert_results_equal("one.h5", "two.h5")
    small_model = ("--backbone", "test_convnext", "--epochs", 2, "-o", "small.safetensors")
    shapes_cli("train", *training_arguments, *small_model)
    wait_for_ranks(start_ranks(entry_point=("-c", API_SCRIPT)))
    shapes_cli("transfer", "one.h5", "--batch-size", 2, "-o", "replay-one.h5")
    assert_results_equal("replay-one.h5", "replay-two.h5")
    # Without BatchNorm and at this rate, the model stays the same, so validation must agree.
    hardening = "--from small.safetensors --adversarial 8/255 --epochs 1 --lr 1e-12"
    shapes_cli("train", *hardening.split(), "--precision", "fp32", "-o", "one.safetensors")
    single_process, two_ranks = (
        read_card(Path(f"{name}.safetensors")).training["adversarial"]["history"][0]
        for name in ("one", "two")
    )
    assert two_ranks == pytest.approx(single_process, abs=1e-3)
    assert two_ranks["robust_map"] < two_ranks["map"]


@pytest.mark.parametrize(
    ("options", "required_names"),
    [
        (["attack", "--limit", 8, *ATTACK], ["delta", "logits", "success"]),
        (["audit", "--limit", 2, "--eps", "1/255", "--batch-size", 1], ["worst_logits"]),
    ],
)
def test_two_threads_match_single_thread(shapes_cli, request, options, required_names):
    request.addfinalizer(partial(torch.set_num_threads, torch.get_num_threads()))
    for thread_count in (1, 2):
        torch.set_num_threads(thread_count)
        shapes_cli(*options, "-o", f"{thread_count}.h5")
    assert_results_equal("1.h5", "2.h5", required_names)


def test_distributed_audit_matches_single_process(cli):
    write_dataset([(1, 0, 0), (0, 1, 1), (1, 1, 0)] * 2)
    Path("channel_model.py").write_text(Path(channel_model.__file__).read_text())
    options = ["audit", "--model", "channel_model:create_model", "--data", "photos"]
    options += ["--batch-size", 1]
    assert wait_for_ranks(start_ranks(*options, "-o", "two.h5")) == "two.h5\n"
    cli(*options, "-o", "one.h5")
    assert_results_equal("one.h5", "two.h5", ["worst_logits", "min_budgets", "gradients"])


def test_attack_resumes_after_worker_is_killed(shapes_cli):
    (targets,) = shapes_cli("targets", "--limit", 100).paths
    coordinator, worker = start_ranks("attack", targets, *ATTACK, "-o", "run.h5")
    while coordinator.poll() is None and not any(
        path.stat().st_blocks > 1000 for path in Path().glob("*.partial")
    ):
        time.sleep(0.005)
    worker.kill()
    worker.communicate()
    message = coordinator.communicate(timeout=60)[1]
    assert "Another process of this job has stopped" in message and "Traceback" not in message
    assert coordinator.returncode == 1 and not Path("run.h5").exists()
    assert "Resuming" in shapes_cli("attack", targets, *ATTACK, "-o", "run.h5").err
    shapes_cli("attack", targets, *ATTACK, "-o", "whole.h5")
    assert_results_equal("run.h5", "whole.h5")


def test_distributed_training_matches_single_process(cli, training_arguments):
    # With one batch per epoch and no BatchNorm, the ranks' mean gradient is the full-batch one.
    options = ["train", *training_arguments, "--backbone", "test_convnext", "--precision", "fp32"]
    options += ["--batch-size", 80, "--epochs", 3]
    assert wait_for_ranks(start_ranks(*options, "-o", "two.safetensors")) == "two.safetensors\n"
    cli(*options, "-o", "one.safetensors")
    cli(*options, "--lr", 1e-12, "-o", "start.safetensors")
    single_process, two_ranks, initial = (
        torch.cat([tensor.flatten() for tensor in load_file(f"{name}.safetensors").values()])
        for name in ("one", "two", "start")
    )
    assert (single_process - two_ranks).norm() < 0.01 * (single_process - initial).norm()
    assert not list(Path().glob("*partial*"))


@pytest.fixture(scope="module")
def kill_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("kills")
    kills.prepare_directory(directory, 64)
    return directory


@pytest.mark.parametrize("command", kills.COMMANDS)
def test_killed_command_resumes_with_identical_result(kill_directory, command):
    for _, is_identical, are_inputs_preserved in kills.run_trials(kill_directory, command, 2):
        assert is_identical and are_inputs_preserved


@pytest.fixture
def small_disk(tmp_path_factory):
    """Yield the directory of a tmpfs mount, and a function that sets its size."""
    directory = tmp_path_factory.mktemp("disk")
    if not shutil.which("mount") or subprocess.call(["mount", "-t", "tmpfs", "tmpfs", directory]):
        pytest.skip("can't mount a small file system")
    yield (
        directory,
        lambda size: subprocess.check_call(["mount", "-o", f"remount,size={size}", directory]),
    )
    subprocess.check_call(["umount", "--lazy", directory])


@pytest.mark.parametrize("command", ["targets", "attack"])
def test_stage_reports_full_disk_and_resumes(shapes_cli, small_disk, command):
    directory, resize = small_disk
    options = [command, "--limit", 80, *(ATTACK if command == "attack" else ATTACK[-2:]), "-o"]
    for size in ("64k", "800k"):
        resize(size)
        shapes_cli(*options, directory / "out.h5", fails="The disk is full")
        assert not (directory / "out.h5").exists()
    resize("20m")
    assert "Resuming" in shapes_cli(*options, directory / "out.h5").err
    shapes_cli(*options, "whole.h5")
    resumed, reference = read_hdf5(directory / "out.h5"), read_hdf5("whole.h5")
    assert all(np.array_equal(resumed[name], reference[name]) for name in ("id", "clean", "target"))
    if command == "attack":
        assert_results_equal(directory / "out.h5", "whole.h5")


def test_training_reports_full_disk(cli, training_arguments, small_disk):
    directory, resize = small_disk
    resize("1m")
    cli(
        "train",
        *training_arguments,
        "-o",
        directory / "model.safetensors",
        fails="The disk is full",
    )
    assert not list(directory.iterdir())


def test_resumed_attack_writes_every_row_once(shapes_cli, monkeypatch):
    (targets,) = shapes_cli("targets", "--limit", 20).paths
    written, write_batch = [], RowWriter.write_batch

    def write_batch_and_interrupt(writer, total, rows, **arrays):
        write_batch(writer, total, rows, **arrays)
        written.extend(rows.tolist())
        if len(written) == 10:
            raise KeyboardInterrupt

    monkeypatch.setattr(RowWriter, "write_batch", write_batch_and_interrupt)
    shapes_cli("attack", targets, *ATTACK, exits=130)
    shapes_cli("report", fails="mlat attack")
    shapes_cli("attack", targets, *ATTACK)
    assert sorted(written) == list(range(20))


def simulate_memory_limit(monkeypatch, owner, name, images):
    """Make a method fail as PyTorch does when its first argument holds more than `images`."""
    method = getattr(owner, name)

    def call_with_limit(self, batch, **options):
        if len(batch) > images:
            raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return method(self, batch, **options)

    monkeypatch.setattr(owner, name, call_with_limit)


def test_attack_halves_batch_on_out_of_memory(monkeypatch):
    model, images, notes = create_conv_model(), create_noisy_images(12), []
    watch = type("Notes", (Watcher,), {"note": lambda _, text: notes.append(text)})()
    options = {"type": "extreme", "method": "pgd", "precision": "fp32", "watch": watch}
    small = attack_images(model, images, batch_size=3, **options)
    simulate_memory_limit(monkeypatch, AttackContext, "linearize", 3)
    simulate_memory_limit(monkeypatch, Classifier, "forward", 3)
    halved = attack_images(model, images, batch_size=12, **options)
    assert torch.equal(small.images, halved.images)
    assert notes[-1] == "Out of memory; continuing with 3 image(s) at a time."
    simulate_memory_limit(monkeypatch, AttackContext, "linearize", 0)
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        attack_images(model, images, **options)


def test_training_accumulates_gradients_on_out_of_memory(cli, training_arguments, monkeypatch):
    options = ["train", *training_arguments, "--backbone", "test_convnext", "--precision", "fp32"]
    cli(*options, "--epochs", 1, "-o", "whole.safetensors")
    simulate_memory_limit(monkeypatch, Classifier, "extract_features", 5)
    assert "Out of memory" in cli(*options, "--epochs", 1, "-o", "parts.safetensors").err
    reference, accumulated = load_file("whole.safetensors"), load_file("parts.safetensors")
    assert all(torch.allclose(reference[name], accumulated[name], atol=2e-4) for name in reference)
