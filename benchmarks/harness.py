"""Shared benchmark code: models to attack, and timing in a separate process."""

import csv
import multiprocessing
import os
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

DATA = Path(os.environ["MLAT_TEST_DATA"]).resolve() if os.environ.get("MLAT_TEST_DATA") else None

VOC = DATA and DATA / "VOCdevkit" / "VOC2007"

CHECKPOINT = DATA and DATA / "models" / "resnet18_voc.pth"


def _call_with_peak_memory(function, arguments):
    from mlat.commands.allocator import configure_garbage_collector

    configure_garbage_collector()  # It shortens the imports and the exit, which are not timed.
    return function(*arguments), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def run_in_subprocess(function, *arguments):
    """Run `function` in a new process, and return its result and the peak memory in GiB.

    A child's peak starts at its parent's, so the parent must leave all heavy work to children.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(_call_with_peak_memory, function, arguments).result()


def time_call(function, *arguments, **options):
    start = time.perf_counter()
    result = function(*arguments, **options)
    return time.perf_counter() - start, result


def print_row(*cells):
    print("| " + " | ".join(map(str, cells)) + " |", flush=True)


def print_heading(*cells):
    print()
    print_row(*cells)
    print_row(*["---"] * len(cells))


def read_columns(path, *names):
    import h5py

    with h5py.File(path) as file:
        return [file[name][:] for name in names]


def format_count(flags):
    return f"{sum(map(bool, flags))}/{len(flags)}"


def write_shapes(directory, splits):
    """Write `labels.csv` and built-in images. `splits` maps each split to its image count."""
    from mlat.data.loading import open_data
    from mlat.data.source import DataSource

    data = open_data(DataSource())
    directory.mkdir()
    with (directory / "labels.csv").open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["image", "split", *data.labels])
        for split, count in splits.items():
            for number in range(count):
                index = data.splits[split][number % len(data.splits[split])]
                name = f"{split}{number}.bmp"
                data.get_image_source(index)().save(directory / name)
                table.writerow([name, split, *(data.ground_truth[index] > 0).astype(int)])


def create_random_network(backbone, labels):
    """timm starts residual branches at zero, and a GPU multiplies zeros faster than real values."""
    import timm
    import torch

    torch.manual_seed(0)
    network = timm.create_model(backbone, num_classes=labels)
    for part in network.modules():
        if isinstance(part, torch.nn.BatchNorm2d):
            part.weight.data.clamp_(min=0.1)
    return network


def _write_targets(directory, state, backbone, size, label_names, **options):
    import torch

    from mlat import api

    directory.mkdir(exist_ok=True)
    weights, model = directory / "weights.pth", directory / "model.safetensors"
    torch.save(state, weights)
    api.import_model(
        weights, backbone=backbone, labels=label_names, size=size, output=model, force=True
    )
    (targets,) = api.draw_targets(
        model=model,
        data=[api.DataSource(str(VOC)) if VOC else api.DataSource()],
        split=None if VOC else "train",
        output=directory / "targets.h5",
        force=True,
        **options,
    )
    return targets, weights


def prepare_random_targets(directory, backbone, size, image_count, label_count=20):
    """Write a model with random weights, and the goal of flipping all its labels.

    Returns the paths of the targets and of a plain state dict. The model's biases are centred on
    the images, which brings the goal nearer. `get_harder_targets` has the uncentred model.
    """
    network = create_random_network(backbone, label_count)
    model = (network.state_dict(), backbone, size, [f"label {n}" for n in range(label_count)])
    options = {"type": "extreme", "eligible": "all", "limit": image_count}
    directory.mkdir(exist_ok=True)
    harder_targets, _ = _write_targets(directory / "harder", *model, **options)
    (logits,) = read_columns(harder_targets, "clean_logits")
    network.get_classifier().bias.detach().numpy()[:] -= logits.mean(0)
    return _write_targets(directory, *model, **options)


def get_harder_targets(targets):
    """Return the counterpart of random `targets` whose logits are farther from the threshold."""
    return targets.parent / "harder" / targets.name


def has_checkpoint(backbone):
    return bool(VOC) and backbone == "resnet18"


def prepare_targets(directory, backbone, size, image_count, attack_type="hide-single"):
    """Like `prepare_random_targets`, but with the VOC checkpoint where there is one."""
    import torch

    from mlat import api
    from mlat.data.loading import open_data

    if not has_checkpoint(backbone):
        return prepare_random_targets(directory, backbone, size, image_count)
    saved = torch.load(CHECKPOINT, weights_only=True)["state_dict"]
    state = {name.removeprefix("module."): tensor for name, tensor in saved.items()}
    label_names = open_data(api.DataSource(str(VOC))).labels
    options = {"type": attack_type, "limit": image_count}
    return _write_targets(directory, state, backbone, size, label_names, **options)


def load_plain_problem(targets, weights, backbone):
    """Load the model, images and goals with only timm and h5py, for a peer library."""
    import h5py
    import timm
    import torch
    from peers import NormalizedModel

    with h5py.File(targets) as file:
        images = torch.from_numpy(file["clean"][:]) / 255
        target = torch.from_numpy(file["target"][:])
    network = timm.create_model(backbone, num_classes=target.shape[1])
    network.load_state_dict(torch.load(weights, weights_only=True))
    device = "cuda" if torch.cuda.is_available() else "cpu"
    return NormalizedModel(network).to(device).eval(), images.to(device), target.to(device)


def run_command(*arguments):
    """Return the seconds that an mlat command takes, excluding imports as for the peers."""
    import contextlib
    import io

    import mlat.api
    import mlat.models.backbones  # noqa: F401
    from mlat.commands.main import main

    with (
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()) as log,
    ):
        seconds, code = time_call(main, [str(argument) for argument in arguments])
    assert code == 0, log.getvalue()
    return seconds


def run_mlat(targets, *options):
    """Return the seconds and the success count of `mlat attack`, including loading and writing."""
    import h5py

    os.chdir(targets.parent)
    seconds = run_command("attack", targets, *options, "-o", "run.h5", "--force")
    with h5py.File("run.h5") as run:
        return seconds, int(run["success"][:].sum())
