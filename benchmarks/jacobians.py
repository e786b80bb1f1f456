"""ML-DP, MLA-LP and JSMA: the LP solver against HiGHS, each method against a plain version of it,
and peak memory at 448 px with 80 labels."""

import argparse
import tempfile
from pathlib import Path

from harness import (
    VOC,
    load_plain_problem,
    prepare_random_targets,
    prepare_targets,
    print_heading,
    print_row,
    run_in_subprocess,
    run_mlat,
    time_call,
)

METHODS = ("ml-dp", "mla-lp", "jsma")


def solve_with_highs(jacobian, required):
    """Minimize t subject to `jacobian` @ r >= `required` and -t <= r <= t."""
    import numpy as np
    from scipy import optimize, sparse

    values = jacobian.shape[1]
    eye = sparse.eye(values)
    ones = np.ones((values, 1))
    rows = sparse.bmat([[-sparse.csr_matrix(jacobian), None], [eye, -ones], [-eye, -ones]])
    bounds = np.concatenate([-required, np.zeros(2 * values)])
    return optimize.linprog(np.append(np.zeros(values), 1), rows, bounds, bounds=(None, None))


def time_solvers(values, rows, with_highs):
    import numpy as np
    import torch

    from mlat.attacks.methods.min_norm_solvers import solve_min_linf

    random = np.random.default_rng(0)
    # As in real gradients, rows are correlated and magnitudes vary widely between pixels.
    jacobian = random.normal(size=(rows, values)) + random.normal(size=values) * random.normal(
        size=(rows, 1)
    )
    jacobian = (jacobian * random.lognormal(size=values)).astype(np.float32)
    required = random.uniform(1, 5, rows)
    runs = [time_call(solve_min_linf, torch.from_numpy(jacobian), required) for _ in range(5)]
    seconds = sorted(run[0] for run in runs)[2]
    size = runs[0][1][0].abs().max().item()
    if not with_highs:
        return f"{seconds:.3f}", "", "", ""
    baseline_seconds, exact = time_call(solve_with_highs, jacobian, required)
    return (
        f"{seconds:.4f}",
        f"{baseline_seconds:.1f}",
        f"{baseline_seconds / seconds:.0f}",
        f"{size / exact.fun - 1:.3%}",
    )


def compute_plain_step(method, jacobian, margins, signs, image, is_changed):
    import torch

    from mlat.attacks.methods import min_norm_solvers

    if method == "jsma":
        violated_sum = (signs[:, None] * jacobian)[margins <= 0].sum(0)
        scores = torch.where(violated_sum < 0, 0, violated_sum - jacobian[margins > 0].sum(0))
        top = scores.masked_fill(is_changed | (image >= 1), 0).topk(round(0.1 * len(image) / 40))
        return torch.zeros_like(image).index_fill(0, top.indices[top.values > 0], 0.015)
    # HiGHS would take hours at this size, so the plain version uses mlat's solver.
    solver = min_norm_solvers.solve_min_l2 if method == "ml-dp" else min_norm_solvers.solve_min_linf
    required = 0.05 - margins - 0.02 * margins.clamp_max(0)
    solution = solver(signs[:, None] * jacobian, required.double().cpu().numpy())
    return torch.zeros_like(image) if solution is None else solution[0]


def attack_plain_image(method, model, clean, target):
    """Attack one image, with one backward pass per row of the full Jacobian."""
    import torch

    image = clean.flatten()
    signs = torch.where(target, 1.0, -1.0)
    steps = 40 if method == "jsma" else 20
    for step in range(steps + 1):
        pixels = image.clone().requires_grad_()
        logits = model(pixels.view(1, *clean.shape))[0]
        if (success := bool(((logits >= 0) == target).all())) or step == steps:
            return success
        jacobian = torch.stack(
            [torch.autograd.grad(z, pixels, retain_graph=True)[0] for z in logits]
        )
        margins = signs * logits.detach()
        is_changed = image != clean.flatten()
        image = (
            image + compute_plain_step(method, jacobian, margins, signs, image, is_changed)
        ).clamp(0, 1)


def run_plain_attack(method, problem):
    model, images, target = load_plain_problem(*problem)
    pairs = list(zip(images, target, strict=True))
    return time_call(lambda: sum(attack_plain_image(method, model, *pair) for pair in pairs))


def compare_solver():
    """HiGHS solves only the smallest case: with 20 constraints it needs over six minutes."""
    print_heading("Values", "Constraints", "mlat, s", "HiGHS, s", "Ratio", "Above the optimum")
    for values, rows in ((12_288, 5), (12_288, 20), (602_112, 5), (602_112, 20)):
        print_row(
            f"{values:,}",
            rows,
            *run_in_subprocess(time_solvers, values, rows, values * rows < 100_000)[0],
        )


def compare_plain_implementation(directory):
    print_heading(
        "Method", "Images", "Plain, s", "mlat, s", "Ratio", "Plain successes", "mlat successes"
    )
    for method, images in zip(METHODS, (12, 12, 2), strict=True):
        (targets, weights), _ = run_in_subprocess(
            prepare_targets, directory, "resnet18", 224, images
        )
        (baseline_seconds, plain), _ = run_in_subprocess(
            run_plain_attack, method, (targets, weights, "resnet18")
        )
        (seconds, successes), _ = run_in_subprocess(run_mlat, targets, "--method", method)
        print_row(
            method,
            images,
            f"{baseline_seconds:.1f}",
            f"{seconds:.2f}",
            f"{baseline_seconds / seconds:.1f}",
            plain,
            successes,
        )


def measure_memory(directory):
    """The worst case: `extreme` needs all 80 rows. Two iterations reach the peak."""
    print_heading("ResNet-101, 448 px, 80 labels, extreme", "Peak GiB")
    (targets, _), _ = run_in_subprocess(prepare_random_targets, directory, "resnet101", 448, 2, 80)
    for method in METHODS:
        print_row(
            method,
            f"{run_in_subprocess(run_mlat, targets, '--method', method, '--steps', '2')[1]:.2f}",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ("solver", "plain", "memory")
    parser.add_argument("--only", nargs="+", default=parts, choices=parts)
    only = parser.parse_args().only
    with tempfile.TemporaryDirectory() as scratch:
        if "solver" in only:
            compare_solver()
        if "plain" in only and VOC:
            compare_plain_implementation(Path(scratch))
        if "memory" in only:
            measure_memory(Path(scratch))


if __name__ == "__main__":
    main()
