"""The settings that decide whether PGD reproduces paper 2, and JSMA paper 1.

python benchmarks/paper_methods.py pgd MODEL...   # Models from `mlat train --from`.
python benchmarks/paper_methods.py jsma MODEL...
"""

import argparse
from pathlib import Path

from harness import format_count, print_heading, print_row, read_columns

from mlat import api

PAPER_2_EPS = 0.004
PGD_VARIANTS = {
    "pgd, paper 1's steps": {"method": "pgd", "steps": 30, "step_size": 0.001},
    "pgd, 100 steps": {"method": "pgd", "steps": 100},
    "pgd": {"method": "pgd"},
    "auto": {"method": "auto"},
}
JSMA_VARIANTS = {
    "Equation 13": {"method": "jsma"},
    "near_threshold": {"method": "jsma", "method_options": {"near_threshold": True}},
}


def measure_pgd(model, directory, **sample_options):
    """Yield the count behind SR_G for each of `PGD_VARIANTS`."""
    targets = api.draw_targets(
        model=model, type="hide-nodes", goal="gmla-beta", output=directory, **sample_options
    )
    for options in PGD_VARIANTS.values():
        runs = api.attack(targets, eps=PAPER_2_EPS, output=directory / "runs", **options)
        (verification,) = api.verify(runs, output=directory / "runs")
        is_flipped, is_consistent = read_columns(verification, "flipped", "global_consistent")
        yield format_count(is_flipped & is_consistent)


def measure_jsma(model, directory, **sample_options):
    """Yield the successes on `hide-single` for each of `JSMA_VARIANTS`."""
    targets = api.draw_targets(
        model=model, type="hide-single", eligible="correct", output=directory, **sample_options
    )
    for options in JSMA_VARIANTS.values():
        (run,) = api.attack(targets, output=directory / "runs", **options)
        yield format_count(*read_columns(run, "success"))


def main():
    parts = {"pgd": (measure_pgd, PGD_VARIANTS), "jsma": (measure_jsma, JSMA_VARIANTS)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("method", choices=parts)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--limit", type=int, default=24)
    parser.add_argument("--split")
    parser.add_argument("--output", type=Path, default=Path("studies/paper-methods"))
    options = parser.parse_args()
    measure_counts, variants = parts[options.method]
    print_heading("Model", *variants)
    for model in options.models:
        directory = options.output / model.stem
        counts = measure_counts(model, directory, limit=options.limit, split=options.split)
        print_row(model.stem, *counts)


if __name__ == "__main__":
    main()
