"""Whole jobs on a GPU, on random weights: 30-step MIM beside torchattacks, and other commands.

Each job runs in a new process, so its time includes CUDA's start-up. torchattacks is timed on one
warm batch, and its rate is extrapolated to the whole job. Its first step, with any compilation,
is shown as its start-up. mlat's start-up is a job of one step on one image.
"""

import argparse
import tempfile
from pathlib import Path

from harness import (
    VOC,
    get_harder_targets,
    load_plain_problem,
    prepare_random_targets,
    prepare_targets,
    print_heading,
    print_row,
    run_command,
    run_in_subprocess,
    run_mlat,
    time_call,
)

# The input size, and the batch size of torchattacks.
BACKBONES = {
    "resnet101": (448, 64),
    "resnet50": (224, 250),
    "convnext_tiny": (224, 250),
    "vit_base_patch16_224": (224, 250),
}
PEER_VARIANTS = ("plain", "autocast", "compiled")
MIM = {"eps": 0.03, "step_size": 0.001, "steps": 30}
TRIAL_STEPS = 6


def time_peer(targets, weights, backbone, variant):
    """Return the seconds of the first step, and those that 30 steps would take on all images."""
    import peers
    import torch

    model, images, target = load_plain_problem(targets, weights, backbone)
    if variant != "plain":
        model = peers.AutocastModel(model)
    if variant == "compiled":
        model = torch.compile(model)
    batch = [tensor[: BACKBONES[backbone][1]] for tensor in (images, target)]

    def run_attack(steps):
        return peers.MIM["torchattacks"](model, *batch, **MIM | {"steps": steps}).cpu()

    first, one_step, many_steps = (time_call(run_attack, n)[0] for n in (1, 1, 1 + TRIAL_STEPS))
    batch_seconds = one_step + (many_steps - one_step) / TRIAL_STEPS * (MIM["steps"] - 1)
    return first, batch_seconds * len(images) / len(batch[0])


def compare_speed(directory, backbone, image_count, times_other_jobs):
    size = BACKBONES[backbone][0]
    (targets, weights), _ = run_in_subprocess(
        prepare_random_targets, directory, backbone, size, image_count
    )
    print_heading(f"{backbone}, {size} px, {image_count} images", "Start-up", "Seconds", "Ratio")
    times = {
        f"torchattacks, {variant}": run_in_subprocess(
            time_peer, targets, weights, backbone, variant
        )[0]
        for variant in PEER_VARIANTS
    }
    model = ("--model", directory / "model.safetensors", "--data", VOC or "shapes")
    minimal_job = ("--type", "extreme", "--eligible", "all", "--limit", 1, "--steps", 1)
    output = ("-o", directory / "output", "--force")
    startup, _ = run_in_subprocess(
        run_command, "attack", *model, *minimal_job, "--method", "mim", *output
    )
    for goals, path in (("goals", targets), ("harder goals", get_harder_targets(targets))):
        (seconds, success_count), _ = run_in_subprocess(run_mlat, path, "--method", "mim")
        times[f"mlat with its start-up, {success_count} {goals} met"] = (
            startup,
            seconds,
        )
    for name, (startup, seconds) in times.items():
        ratio = times["torchattacks, plain"][1] / seconds
        print_row(name, f"{startup:.1f}", f"{seconds:.1f}", f"{ratio:.2f}")
    if not times_other_jobs:
        return
    training = ("train", "--backbone", backbone, "--size", size, "--no-pretrained", "--epochs", 1)
    trained_model = ("-o", directory / "trained.safetensors", "--force")
    for name, arguments in {
        "auto": ("attack", targets, *output),
        "minimal": ("attack", targets, "--method", "minimal", *output),
        "an epoch of train": (*training, *trained_model),
        "audit": ("audit", "--model", trained_model[1], *output),
        "an adversarial epoch": (*training, "--adversarial", "2/255", *trained_model),
    }.items():
        print_row(f"mlat, {name}", "", f"{run_in_subprocess(run_command, *arguments)[0]:.1f}", "")


def count_successes(directory, images):
    targets, _ = prepare_targets(directory, "resnet18", 224, images, "random")
    return {
        (precision, eps): run_mlat(
            targets, "--method", "mim", "--precision", precision, "--eps", eps
        )[1]
        for eps in (0.03, 0.005)
        for precision in ("auto", "fp32")
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backbones", nargs="+", choices=BACKBONES, default=BACKBONES)
    parser.add_argument("--all-jobs", action="store_true", help="Also time the other commands.")
    parser.add_argument("--images", type=int, default=1000)
    parser.add_argument("--only", choices=("speed", "success"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        for backbone in options.backbones if options.only != "success" else ():
            directory = Path(temporary_directory) / backbone
            compare_speed(directory, backbone, options.images, options.all_jobs)
        if options.only != "speed" and VOC:
            success_counts, _ = run_in_subprocess(
                count_successes, Path(temporary_directory) / "success", options.images
            )
            print_heading("The VOC checkpoint, random", "Budget", "Successes")
            for (precision, eps), count in success_counts.items():
                print_row(f"mlat --precision {precision}", eps, f"{count}/{options.images}")


if __name__ == "__main__":
    main()
