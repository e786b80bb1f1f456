"""Convert the text of options to the values that the library takes."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from mlat.data.source import DataSource
from mlat.errors import MlatError, get_first_line

if TYPE_CHECKING:
    from mlat.models.loaders.registry import ModelSource


def split_list(text: str) -> list[str]:
    """Return the distinct items of the comma-separated `text`."""
    return list(dict.fromkeys(item.strip() for item in text.split(",") if item.strip()))


def parse_number(option: str, text: str) -> float:
    try:
        numerator, slash, denominator = text.partition("/")
        return float(numerator) / float(denominator if slash else 1)
    except (ValueError, ZeroDivisionError, OverflowError):
        raise MlatError(f"{option} takes a number such as 0.03 or 8/255, not {text!r}.") from None


def parse_numbers(option: str, text: str | None) -> list[float] | None:
    return None if text is None else [parse_number(option, item) for item in text.split(",")]


def parse_method_options(assignments: Sequence[str]) -> dict[str, str]:
    """Return the values of `--option NAME=VALUE` by name, with hyphens in names as underscores."""
    options: dict[str, str] = {}
    for assignment in assignments:
        name, separator, value = assignment.partition("=")
        name = name.strip().replace("-", "_")
        if not name or not separator:
            raise MlatError(f"--option takes NAME=VALUE, such as decay=0.9, not {assignment!r}.")
        if options.setdefault(name, value) != value:
            raise MlatError(f"--option {name} is both {options[name]!r} and {value!r}. Give one.")
    return options


def parse_size(text: str | None, option: str = "--size") -> tuple[int, int] | None:
    if text is None:
        return None
    sides = text.lower().split("x")
    if len(sides) > 2 or not all(side.isdecimal() and int(side) > 0 for side in sides):
        raise MlatError(f"{option} takes pixels, such as 224 or 224x320, not {text!r}.")
    return int(sides[0]), int(sides[-1])


def parse_labels(text: str | None) -> list[str] | None:
    if text is None:
        return None
    names = text.split(",")
    if len(names) == 1 and (Path(text).is_file() or text.endswith((".txt", ".names"))):
        try:
            names = Path(text).read_text(encoding="utf-8-sig").splitlines()
        except (OSError, UnicodeError) as error:
            raise MlatError(f"Can't read the labels in {text}: {get_first_line(error)}.") from error
    return [name.strip() for name in names if name.strip()]


def parse_model_source(
    model: str | None,
    labels: str | None,
    size: str | None,
    model_output: str | None = None,
    preprocessing: dict[str, Any] | None = None,
) -> "ModelSource":
    from mlat.models.loaders.registry import ModelSource

    if model == "":
        raise MlatError("A model's name is empty. Is a shell variable unset?")
    return ModelSource(
        model or ModelSource.source,
        parse_labels(labels),
        parse_size(size),
        model_output=model_output,
        preprocessing=preprocessing or None,
    )


def parse_model_sources(
    option_values: Sequence[str],
    labels: str | None,
    size: str | None,
    model_output: str | None = None,
    preprocessing: dict[str, Any] | None = None,
) -> list["ModelSource"]:
    """Parse a repeatable model option, whose values may be comma-separated."""
    names = [
        name
        for text in option_values
        for name in ([text] if Path(text).exists() else split_list(text))
    ]
    return [parse_model_source(name, labels, size, model_output, preprocessing) for name in names]


def parse_data_sources(paths: Sequence[str] | None, data_options: DataSource) -> list[DataSource]:
    if not paths and data_options != DataSource():
        raise MlatError("Options for reading data need --data. Name the data set too.")
    return [replace(data_options, path=path) for path in paths or ()]
