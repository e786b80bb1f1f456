"""The error, the rate parser and the checks that both gates use."""

import math
import shlex
from collections.abc import Iterable, Iterator
from fractions import Fraction

from mlat.errors import MlatError
from mlat.report.schema import FileMetadata, Summary

MAX_UNREADABLE_FRACTION = 0.05


class GateViolationError(MlatError):
    """A measured figure violates a gate's limit. `violations` has one line per figure."""

    def __init__(self, heading: str, violations: list[str]) -> None:
        super().__init__(heading, violations)
        self.heading = heading
        self.violations = violations

    def __str__(self) -> str:
        return "\n".join([self.heading, *self.violations])


def parse_rate_limit(value: float | str, parameter: str = "fail_above") -> float:
    """Convert 0.1, "0.1", "1/10" or "10%" to a fraction in [0, 1). Errors name `parameter`."""
    text = str(value).strip()
    is_percent = text.endswith("%")
    try:
        number = float(Fraction(text.removesuffix("%")) if "/" in text else text.removesuffix("%"))
    except (ValueError, ArithmeticError):
        number = math.nan
    if not is_percent and 1 <= number < 100:
        raise MlatError(
            f"`{parameter}` {text} is ambiguous. Write {number:g}% or {number / 100:g} for "
            f"{number:g} in 100."
        )
    # Rounding keeps a rate of exactly 2.9% from exceeding a limit of 2.9%.
    limit = round(number / 100, 15) if is_percent else number
    if not 0 <= limit < 1:
        raise MlatError(
            f"`{parameter}` takes a rate from 0 to below 100%, such as 0.1 or 10%, not {text!r}."
        )
    return limit


def format_removal_command(records: Iterable[FileMetadata]) -> str:
    """Return the shell command that deletes the files of `records`."""
    files = [record["file"] for record in records]
    return shlex.join(
        ["rm", *(str(file.path if file.startswith(".../") else file) for file in files)]
    )


def check_unreadable_inputs(summary: Summary) -> Iterator[str]:
    """Yield a reason not to pass if an input could not be read."""
    if summary["left_out"]:
        yield (
            f"results are missing. {summary['left_out'][0]}\n"
            "Finish or remove the files that were left out, or name the files to check."
        )


def check_unreadable_images(records: Iterable[FileMetadata]) -> Iterator[str]:
    """Yield a reason not to pass for each of `records` with too many unreadable images."""
    for record in records:
        unreadable_count = record["sample"]["unreadable"] or 0
        total_count = unreadable_count + (record["sample"]["examined"] or 0)
        if unreadable_count > MAX_UNREADABLE_FRACTION * total_count:
            yield (
                f"{unreadable_count:,} of the {total_count:,} images of {record['file']} were "
                f"unreadable, which is over {MAX_UNREADABLE_FRACTION:.0%}.\n"
                "Restore them or remove them from the data set, then recreate that file."
            )
