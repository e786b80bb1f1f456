"""The steps that a report recommends after an audit, with their commands."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath

from mlat.artifacts.default_paths import DEFAULT_MODEL, HARDENED_MODEL
from mlat.report.analysis.audit_comparison import BUDGET_TOLERANCE
from mlat.report.schema import AuditSummary
from mlat.report.views.audit_findings import get_headline_scores
from mlat.report.views.formatting import format_count, format_eps, get_display_scale

COMMAND_NOTE = "Where a command lacks the audit's model or data options, add them."
MAX_USEFUL_INTERVAL_WIDTH = 0.1
# A budget that leaves this fraction of the clean mAP is too small to train against.
HARMLESS_MAP_RATIO = 0.9
# Below this fraction of the clean recall, a budget no longer distinguishes models.
MIN_USEFUL_RECALL_RATIO = 0.1


@dataclass(frozen=True)
class NextStep:
    """A recommendation, and the command that carries it out, if there is one."""

    text: str
    command: str = ""


def _format_budget_options(norm: str, budgets: list[float]) -> str:
    eps = ",".join(format_eps(norm, budget) for budget in budgets)
    return f"--eps {eps}" if norm == "linf" else f"--norm {norm} --eps {eps}"


def _recommend_comparison(audit: AuditSummary, source: str, output: str) -> NextStep:
    """The sample options are those of `audit`, so that it is reused."""
    words = ["mlat", "audit", "--model", source, "--model", output]
    words += [word for path in audit["hardening"]["data"] for word in ("--data", path)]
    for option, value, default in (
        ("--split", audit["split"] if audit["split"] in ("train", "val") else None, None),
        ("--limit", audit["images"], None),
        ("--seed", audit["seed"], 0),
    ):
        words += [] if value == default else [option, str(value)]
    budgets = _format_budget_options(audit["norm"], [item["eps"] for item in audit["robust"]])
    return NextStep(
        "Then compare both versions on the same images.",
        f"{shlex.join(words)} {budgets} | mlat report",
    )


def _choose_hardening_eps(audit: AuditSummary) -> float:
    """A larger budget costs clean accuracy, so take the middle one unless it does no harm."""
    candidates = audit["robust"][len(audit["robust"]) // 2 :]
    min_map = HARMLESS_MAP_RATIO * (audit["clean"]["map"] or 0)
    harmful_budgets = (item["eps"] for item in candidates if (item["map"] or 0) < min_map)
    return next(harmful_budgets, candidates[-1]["eps"])


def _recommend_hardening(audit: AuditSummary) -> Iterator[NextStep]:
    """Yield the steps that harden the model of `audit`, and compare both versions."""
    inputs, norm, eps = audit["hardening"], audit["norm"], _choose_hardening_eps(audit)
    budget = format_eps(norm, eps)
    if inputs["hardened_eps"].get(norm, 0) >= (1 - BUDGET_TOLERANCE) * eps:
        yield NextStep(
            f"The model is already trained against a budget of {budget} or more. For more "
            "robustness, repeat that training with more images or more --epochs."
        )
        return
    text = "Harden the model with adversarial training."
    if (source := inputs["model_file"]) is None:
        source = "imported.safetensors"
        text = (
            "Code and ONNX graphs can't be trained. Convert the model's checkpoint with "
            f"`mlat model import -o {source}`, then harden that with adversarial training."
        )
    output = HARDENED_MODEL
    if PurePosixPath(source).name != DEFAULT_MODEL:
        output = f"{PurePosixPath(source).stem.lstrip('-')}-{HARDENED_MODEL}"
    words = ["mlat", "train", "--from", source, "--adversarial", budget]
    words += [] if norm == "linf" else ["--norm", norm]
    if not inputs["has_training_data"]:
        paths = inputs["data"] if audit["is_labelled"] and inputs["data"] else ["LABELLED_IMAGES"]
        words += [word for path in paths for word in ("--data", path)]
    yield NextStep(text, shlex.join([*words, "-o", output]))
    yield _recommend_comparison(audit, source, output)


def _recommend_sample_size(audit: AuditSummary) -> Iterator[NextStep]:
    lower, upper = get_headline_scores(audit)["intervals"]["map"] or (0, 0)
    rare_count = sum(not label["has_enough_data"] for label in audit["labels"])
    if not audit["has_enough_data"] or upper - lower > MAX_USEFUL_INTERVAL_WIDTH:
        reason = "the intervals are wide"
    elif rare_count:
        reason = f"there is too little data to rank {format_count(rare_count, 'label')}"
    else:
        return
    limit = max(4 * audit["images"], 100)
    yield NextStep(f"Audit more images: {reason}.", f"mlat audit --limit {limit}")


def _recommend_budgets(audit: AuditSummary) -> Iterator[NextStep]:
    first = audit["robust"][0]
    if (first["recall"] or 0) < MIN_USEFUL_RECALL_RATIO * (audit["clean"]["recall"] or 0):
        median = audit["median_budget"] or first["eps"] / 4
        scale = get_display_scale(audit["norm"])
        center = float(f"{median * scale:.1g}") / scale
        options = _format_budget_options(audit["norm"], [center / 2, center, 2 * center])
        yield NextStep(
            "Audit smaller budgets, since recall is near zero at the smallest of these.",
            f"mlat audit {options}",
        )


def recommend_next_steps(audit: AuditSummary) -> Iterator[NextStep]:
    """Yield the next steps after `audit`. Most commands omit the model and data options."""
    robust = get_headline_scores(audit)
    if audit["doubts"]:
        yield NextStep(
            "Resolve the doubt before you quote these figures. If the model rounds, compresses or "
            "randomizes its input, or saturates its outputs, audit it without that step. If only "
            "a large budget has not converged, audit the smaller ones alone."
        )
    if not audit["is_labelled"]:
        yield NextStep("Audit labelled images, to measure accuracy under attack.")
    yield from _recommend_sample_size(audit)
    yield from _recommend_budgets(audit)
    rankable = (item for item in audit["labels"] if item["has_enough_data"] and item["detected"])
    if label := next(rankable, None):
        yield NextStep(
            f"Inspect attacks on {label['label']}, the weakest label that the model detects.",
            f"mlat attack --type reduction --label {shlex.quote(label['label'])} "
            + _format_budget_options(audit["norm"], [robust["eps"]]),
        )
    if (robust["recall"] or 0) < (audit["clean"]["recall"] or 0):
        yield from _recommend_hardening(audit)
