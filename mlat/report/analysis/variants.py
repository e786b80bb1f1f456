"""Short names that distinguish runs of one method with different settings."""

from collections.abc import Mapping, Sequence
from copy import copy
from typing import TypeVar

from mlat.report.analysis.grouping import get_field_values, group_by
from mlat.report.schema import ResultMetadata

Result = TypeVar("Result", bound=ResultMetadata)


def _format_setting(name: str, value: object) -> str:
    """Return the text to append to a method's name, which is empty for a disabled setting."""
    option_name = name.replace("_", "-")
    if isinstance(value, bool):
        return option_name if value else ""
    if isinstance(value, str):
        return value
    if isinstance(value, list):
        return "+".join(map(str, value))
    if value is None or (name == "smoothing" and not value):
        return ""
    return f"{option_name}={value:.4g}" if isinstance(value, float) else f"{option_name}={value}"


def _assign_names(
    records: Sequence[ResultMetadata], settings: Sequence[Mapping[str, object]]
) -> None:
    names = [record["method"] for record in records]
    for indices in group_by(range(len(names)), names.__getitem__):
        for setting in dict.fromkeys(name for index in indices for name in settings[index]):
            if any(
                len({str(settings[index].get(setting)) for index in same_name}) > 1
                for same_name in group_by(indices, names.__getitem__)
            ):
                for index in indices:
                    suffix = _format_setting(setting, settings[index].get(setting))
                    names[index] = f"{names[index]} {suffix}".strip()
    for record, name in zip(records, names, strict=True):
        record["name"] = name


def assign_variant_names(records: Sequence[ResultMetadata]) -> None:
    """Set each record's `name` to its method, plus the settings that distinguish it."""
    _assign_names(records, [record["settings"] for record in records])


def _get_settings_without_budget(record: ResultMetadata, *, keep_steps: bool) -> dict[str, object]:
    settings = dict(record["settings"])
    del settings["eps"]
    # The defaults of `steps` and `step_size` are functions of eps.
    if not keep_steps:
        settings["steps"] = settings["annealed_steps"] = None
    if record["settings"].has_default_step_size:
        settings["step_size"] = None
    return settings


def rename_runs_without_budget(records: Sequence[Result], *fields: str) -> list[Result]:
    """Return copies whose `name` omits the budget, for a view that shows it separately.

    The values of `fields` are added to the names where they differ.
    """
    copies = [copy(record) for record in records]
    # One explicit `steps` may equal the default at only some budgets, so this is per method.
    methods_with_explicit_steps = {
        record["method"] for record in records if not record["settings"].has_default_steps
    }
    settings = [
        _get_settings_without_budget(
            record, keep_steps=record["method"] in methods_with_explicit_steps
        )
        | dict(zip(fields, get_field_values(record, fields), strict=True))
        for record in records
    ]
    _assign_names(copies, settings)
    return copies
