"""30-step BIM: mlat against torchattacks, AdverTorch and Foolbox, on the same images and goals.

With MLAT_TEST_DATA set, ResNet-18 is the VOC checkpoint. All else has random weights. Every
implementation runs in a new process, and runs are interleaved so that load affects all alike.
"""

import argparse
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import (
    VOC,
    get_harder_targets,
    has_checkpoint,
    load_plain_problem,
    prepare_targets,
    print_heading,
    print_row,
    run_in_subprocess,
    run_mlat,
    time_call,
)

BIM = {"eps": 0.03, "step_size": 0.001, "steps": 30}

PEERS = ("torchattacks", "advertorch", "foolbox")

# Input size, images, and the batch sizes among which the fastest is selected for a peer.
SETTINGS = {
    "resnet18": (224, 24, (4, 8, 24)),
    "resnet50": (224, 8, (2, 4, 8)),
    "resnet101": (448, 2, (1, 2)),
    "convnext_tiny": (224, 4, (2, 4)),
    "vit_base_patch16_224": (224, 2, (1, 2)),
}


def find_fastest_batch_size(problem, sizes, tuned):
    import peers

    model, images, target = load_plain_problem(*problem)
    model = peers.AutocastModel(model) if tuned else model

    def measure_seconds_per_image(size):
        attack = (peers.BIM["torchattacks"], model, images[:size], target[:size])
        return min(time_call(*attack, **BIM | {"steps": 1})[0] for _ in range(3)) / len(
            images[:size]
        )

    return min(sizes, key=measure_seconds_per_image)


def prepare_problem(directory, backbone, size, image_count, batch_sizes):
    """Return the arguments of `load_plain_problem`, and the peers' fastest batch sizes.

    The second size is for autocast, or None on a device without bf16.
    """
    from mlat.runtime.devices import choose_device
    from mlat.runtime.precision import choose_precision

    problem = (*prepare_targets(directory, backbone, size, image_count), backbone)
    has_bf16 = choose_precision("auto", choose_device("auto")) == "bf16"
    tuned_batch = find_fastest_batch_size(problem, batch_sizes, True) if has_bf16 else None
    return problem, find_fastest_batch_size(problem, batch_sizes, False), tuned_batch


def run_peer(name, problem, steps, batch_size, tuned):
    import peers
    import torch

    plain, images, target = load_plain_problem(*problem)
    model = peers.AutocastModel(plain) if tuned else plain
    # The first call imports the library and warms it up, untimed.
    peers.BIM[name](model, images[:1], target[:1], **BIM | {"steps": 1})
    batches = list(zip(images.split(batch_size), target.split(batch_size), strict=True))
    seconds, adversarial = time_call(
        lambda: [
            peers.BIM[name](model, *batch, **BIM | {"steps": steps}).cpu() for batch in batches
        ]
    )
    with torch.no_grad():
        predictions = torch.cat([plain(batch.to(images.device)) for batch in adversarial]) >= 0
    return seconds, int((predictions == target).all(1).sum())


def compare_speed(backbone, directory, options):
    """Print a row for each implementation. A ratio is to the fastest unmodified peer."""
    size, image_count, batch_sizes = SETTINGS[backbone]
    image_count *= options.scale
    batch_sizes = sorted({*batch_sizes, batch_sizes[-1] * options.scale})
    (problem, plain_batch, tuned_batch), _ = run_in_subprocess(
        prepare_problem, directory, backbone, size, image_count, batch_sizes
    )
    peer_jobs = {
        f"{peer}, batch {plain_batch}": (run_peer, peer, problem, options.steps, plain_batch, False)
        for peer in options.peers
    }
    results = defaultdict(
        list, {name: [run_in_subprocess(*job)] for name, job in peer_jobs.items()}
    )
    best = min(peer_jobs, key=lambda name: results[name][0][0][0])
    settings = ("--method", "bim", "--steps", options.steps)
    settings += ("--eps", BIM["eps"], "--step-size", BIM["step_size"])
    mlat_job = (run_mlat, problem[0], *settings)
    jobs = {"mlat --precision fp32": (*mlat_job, "--precision", "fp32"), "mlat": mlat_job}
    if tuned_batch:
        name = f"{peer_jobs[best][1]}, autocast and channels-last, batch {tuned_batch}"
        jobs[name] = (*peer_jobs[best][:-2], tuned_batch, True)
    if has_checkpoint(backbone):
        jobs["mlat --early-stop"] = (*mlat_job, "--early-stop")
    else:  # The gradients of every failure are tested, which no peer does.
        jobs["mlat, harder goals"] = (run_mlat, get_harder_targets(problem[0]), *settings)
    for round_index in range(options.rounds):
        if round_index:
            results[best].append(run_in_subprocess(*peer_jobs[best]))
        for name, job in jobs.items():
            results[name].append(run_in_subprocess(*job))
    speed = {
        name: image_count / statistics.median(run[0][0] for run in runs)
        for name, runs in results.items()
    }
    for name, runs in results.items():
        print_row(
            f"{backbone}, {size} px",
            name,
            f"{speed[name]:.3g}",
            f"{speed[name] / max(speed[peer] for peer in peer_jobs):.2f}",
            f"{max(run[1] for run in runs):.2f}",
            f"{runs[0][0][1]}/{image_count}",
        )


def compare_success(directory, images):
    """Compare precisions on the random type, where some attacks fail."""
    (targets, _), _ = run_in_subprocess(
        prepare_targets, directory, "resnet18", 224, images, "random"
    )
    print_heading(f"resnet18, random, {images} images", "Success")
    for precision in ("auto", "fp32"):
        (_, successes), _ = run_in_subprocess(
            run_mlat, targets, "--method", "bim", "--precision", precision
        )
        print_row(f"mlat --precision {precision}", f"{successes}/{images}")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--only", nargs="+", default=[*SETTINGS, "success"], choices=[*SETTINGS, "success"]
    )
    parser.add_argument("--rounds", type=int, default=3, help="repetitions; the median is reported")
    parser.add_argument(
        "--scale", type=int, default=1, help="multiplies the image count; try 32 on a GPU"
    )
    parser.add_argument("--steps", type=int, default=BIM["steps"], help="BIM's steps")
    parser.add_argument("--peers", nargs="+", default=PEERS, choices=PEERS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        print_heading("Model", "Library", "Images/s", "Ratio", "Peak GiB", "Success")
        for name in options.only:
            if name in SETTINGS:
                compare_speed(name, Path(scratch) / name, options)
        if VOC and "success" in options.only:
            compare_success(Path(scratch) / "success", 50 * options.scale)


if __name__ == "__main__":
    main()
