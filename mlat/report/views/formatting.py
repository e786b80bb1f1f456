"""Format numbers and names as text, identically in every output format."""

from collections.abc import Mapping
from typing import Self, cast

from mlat.artifacts.result_reader import format_title
from mlat.report.schema import (
    DISTORTION_FIELDS,
    Budget,
    Comparison,
    Distortions,
    Interval,
    Ranking,
    Rate,
    Scores,
    Subject,
    Task,
)

NORM_LABELS = {"linf": "Linf", "l2": "L2", "l1": "L1"}
DISTORTION_HEADINGS = ("L1", "L2", "Linf", "RMSD", "mean")
# From the values of `change` in JSON and CSV to the words in tables and charts.
CHANGE_VERBS = {"hide": "hide", "forge": "add"}
MAX_NAMED_LABELS = 3  # In a verdict.
JOINERS = "\u200c\u200d"  # Invisible, but part of Persian and Indic words and of emoji.
POPULATION_DESCRIPTIONS = {
    "attacked": "whose attacked labels the model predicts correctly",
    "correct": "that the model labels correctly",
    "consistent": "whose predictions satisfy the graph's rules",
    "all": "",
}


def format_percent(fraction: float | None) -> str:
    """Return a whole percentage. Only an exact 0 or 1 gives 0% or 100%."""
    if fraction is None:
        return "n/a"
    text = f"{fraction:.0%}"
    return text if fraction in (0, 1) else {"0%": "<1%", "100%": ">99%"}.get(text, text)


class RateCell(str):
    """A rate with its counts, such as `45% 9/20`. HTML draws `fraction` as a bar."""

    fraction: float | None

    def __new__(cls, rate: Rate) -> Self:
        text = f"{format_percent(rate['rate'])} {rate['successes']}/{rate['images']}"
        cell = super().__new__(cls, text)
        cell.fraction = rate["rate"]
        return cell


def get_score(scores: Scores, metric: str) -> tuple[float | None, Interval | None]:
    """Return the value and the interval of `metric`, which are None if `scores` lacks it."""
    return cast(Mapping[str, float], scores).get(metric), scores["intervals"].get(metric)


def format_score(value: float | None) -> str:
    """Return a score in [0, 1] with three decimals."""
    return "n/a" if value is None else f"{value:.3f}"


class ScoreCell(str):
    """A score with its interval, such as `0.450 [0.40, 0.51]`. HTML styles the two parts."""

    fraction: float | None

    def __new__(
        cls,
        value: float | None,
        interval: Interval | None,
        *,
        with_interval: bool = True,
        is_signed: bool = False,
    ) -> Self:
        text = "-" if value is None else f"{value:+z.3f}" if is_signed else format_score(value)
        if interval and with_interval:
            number_format = "+z.3f" if is_signed else ".2f"
            text += f" [{interval[0]:{number_format}}, {interval[1]:{number_format}}]"
        cell = super().__new__(cls, text)
        cell.fraction = value
        return cell


def format_interval(rate: Rate) -> str:
    """Return the confidence interval of `rate` in percent, such as `26-66`.

    Rounding never gives `0-0` or `100-100`, which would claim certainty.
    """
    if not (bounds := rate["interval"]):
        return "n/a"
    return f"{min(100 * bounds[0], 99):.0f}-{max(100 * bounds[1], 1):.0f}"


def format_distortion(value: float | None) -> str:
    """Return `value` in at most six characters, for a table cell."""
    if value is None:
        return "-"
    if 0 < value < 0.001:
        return f"{value:.1e}".replace("e-0", "e-")
    if value < 0.1:
        return f"{value:.4f}"
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def format_distortion_cells(distortions: Distortions) -> list[str]:
    """Return the cells under `DISTORTION_HEADINGS`."""
    return [format_distortion(distortions[name]) for name in DISTORTION_FIELDS]


def format_number(number: float, digit_count: int = 3) -> str:
    """Return `number` with `digit_count` significant digits and no exponent."""
    return f"{float(f'{number:.{digit_count}g}'):.10f}".rstrip("0").rstrip(".")


def format_count(count: int, noun: str) -> str:
    """Return `1 image` or `1,000 images`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def get_display_scale(norm: str) -> int:
    """Return the factor for showing a value of `norm`. Linf is shown in 8-bit levels."""
    return 255 if norm == "linf" else 1


def format_norm_value(norm: str, value: float | None, digit_count: int = 3) -> str:
    """Return `value` in the display unit of `norm`, such as `0.75/255`."""
    if value is None:
        return "n/a"
    scale = get_display_scale(norm)
    return format_number(value * scale, digit_count) + ("" if scale == 1 else f"/{scale}")


def format_audit_budget(norm: str, eps: float) -> str:
    """Return `eps` in the display unit of `norm`, with enough digits for a gate to select it."""
    return format_norm_value(norm, eps, 5)


def format_eps(norm: str, eps: float) -> str:
    """Return `eps` as an option's value: `0.03`, or `8/255` if that notation is shorter."""
    decimal = f"{eps:.6g}"
    levels = f"{eps * 255:.6g}"
    return f"{levels}/255" if norm == "linf" and len(levels) < len(decimal) - 2 else decimal


def format_budget(budget: Budget) -> str:
    """Return `Linf 0.03`, `Linf 8/255` or `Linf, no limit`."""
    norm, eps = budget["norm"], budget["eps"]
    return NORM_LABELS[norm] + (", no limit" if eps is None else f" {format_eps(norm, eps)}")


def format_comparison_title(record: Comparison | Ranking) -> str:
    """Return the type and goal, and whether the methods are query attacks."""
    return record["title"] + (", query attacks" if record["query_attacks"] else "")


def format_subject(subject: Subject) -> str:
    """Return the model, data set and split, and the seed unless it is 0."""
    seed = f", seed {subject['seed']}" if subject["seed"] else ""
    return f"{subject['model']} on {subject['data']} {subject['split']}{seed}"


def format_population(task: Task) -> str:
    """Return a description of the eligible images."""
    return f"{task['split']} images {POPULATION_DESCRIPTIONS[task['eligible']]}".strip()


def format_task(task: Task) -> str:
    """Return the type with its argument and goal, such as `hide-nodes:2, mla-beta`."""
    return format_title(task["type"], task["nodes"] or task["label"], task["goal"])


def replace_control_characters(text: str) -> str:
    """Replace line breaks and other unprintable characters, as in a label, with spaces."""
    return "".join(
        character if character.isprintable() or character in JOINERS else " " for character in text
    )


def format_code_point(character: str) -> str:
    """Return the placeholder for a `character` that the font lacks."""
    return f"[U+{ord(character):04X}]"
