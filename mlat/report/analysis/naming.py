"""Give each model and data set a unique name. The other analyses group by these names."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal, cast

import numpy as np

from mlat.artifacts.filesystem import resolve_relative_path
from mlat.artifacts.result_reader import ResultFile
from mlat.report.analysis.grouping import get_field_values, group_by
from mlat.report.paths import find_unique_suffixes
from mlat.report.schema import FileMetadata, Transfer
from mlat.typing import Array

DATE_FORMATS = ("%Y-%m-%d", "%Y-%m-%d %H:%M UTC", "%Y-%m-%d %H:%M:%S UTC")
LOGIT_TOLERANCE = 1e-3  # The last digits of a logit vary with the batch size and the device.


@dataclass(frozen=True)
class Origin:
    """A result's creation time and inputs.

    `run` is the identity of its run or audit. The arrays are set for a run with no `data_hash`.
    """

    record: FileMetadata
    run: str
    created: datetime
    model_paths: tuple[Path, ...]
    data_paths: tuple[Path, ...]
    data_hash: str | None
    digests: Array | None
    examined_logits: Array | None


@dataclass
class _Reference:
    """A use of the model or data set `key`, whose `name` goes in `origin.record[field]`."""

    origin: Origin
    field: Literal["model", "victim", "data"]
    name: str
    key: str
    paths: tuple[Path, ...] = ()
    split: str = ""


def read_origin(file: ResultFile, record: FileMetadata) -> Origin:
    """Return the origin of `file`, whose metadata is `record`."""
    sample = file.sample
    model_files = file.model_reference
    module_file = record["model"].partition(":")[0].rpartition(".")[2] + ".py"
    model_files += [path for path in file.model_sources if Path(path).name == module_file]
    needs_rows = sample is None and file.kind == "run"
    return Origin(
        record,
        str(record.get("run", file.identity)),
        file.created or datetime.fromtimestamp(file.path.stat().st_mtime, UTC),
        tuple(resolve_relative_path(path, file.path) for path in model_files[:1]),
        tuple(file.data_paths),
        sample.data_hash if sample else None,
        file.read_column("digest") if needs_rows else None,
        file.read_array("examined_logits") if needs_rows else None,
    )


def _have_same_prefix(first: Array | None, second: Array | None, tolerance: float = 0) -> bool:
    if first is None or second is None or first.shape[1:] != second.shape[1:]:
        return False
    first, second = first[: len(second)], second[: len(first)]
    if not tolerance:
        return np.array_equal(first, second)
    return np.allclose(first, second, tolerance, tolerance)


def _has_different_data(first: Origin, second: Origin) -> bool:
    """The seed fixes the image order, so on equal data one sample is a prefix of the other."""

    def have_equal_fields(*fields: str) -> bool:
        return get_field_values(first.record, fields) == get_field_values(second.record, fields)

    if not have_equal_fields("model_hash", "seed"):
        return False
    has_same_goals = have_equal_fields("title", "eligible")
    if has_same_goals and not _have_same_prefix(first.digests, second.digests):
        return True
    return not _have_same_prefix(first.examined_logits, second.examined_logits, LOGIT_TOLERANCE)


def _infer_data_keys(origins: Sequence[Origin]) -> dict[str, str]:
    """Map each run that has no `data_hash` to a key that is equal for runs on the same data."""
    keys = {}
    runs = [origin for origin in origins if origin.digests is not None]
    for same_name in group_by(runs, lambda run: (run.record["data"], run.record["split"])):
        clusters: list[list[Origin]] = []
        for run in sorted(same_name, key=lambda run: run.created):
            compatible = (
                cluster
                for cluster in clusters
                if not any(_has_different_data(run, member) for member in cluster)
            )
            if not (cluster := next(compatible, [])):
                clusters.append(cluster)
            cluster.append(run)
            keys[run.run] = cluster[0].run
    return keys


def _unify_audit_keys(references: Sequence[_Reference]) -> None:
    """Give the audits of one path the key of its runs, if neither kind has several keys.

    An audit hashes the files' contents and a run their status, so the two are never equal.
    """
    for group in group_by(references, lambda item: (item.name, item.split, item.paths)):
        run_keys = {item.key for item in group if "run" in item.origin.record}
        audit_keys = {item.key for item in group if "run" not in item.origin.record}
        if len(run_keys) == len(audit_keys) == 1:
            (run_key,) = run_keys
            for reference in group:
                reference.key = run_key


def _format_dates(times: Sequence[datetime]) -> list[str]:
    """Format ascending `times` in the shortest format that is unique, or else number them."""
    for date_format in DATE_FORMATS:
        dates = [time.astimezone(UTC).strftime(date_format) for time in times]
        if len(set(dates)) == len(dates):
            return dates
    return [f"{date}, #{number}" for number, date in enumerate(dates, 1)]


def _qualify_name(references: Sequence[_Reference]) -> None:
    """If `references` with one name differ in key, add each key's path and earliest date."""
    ordered = sorted(references, key=lambda reference: reference.origin.created)
    groups = group_by(ordered, lambda reference: (reference.key, reference.split))
    group_paths = [next((item.paths for item in group if item.paths), ()) for group in groups]
    has_unique_splits = len({group[0].split for group in groups}) == len(groups)
    if has_unique_splits and len(set(group_paths) - {()}) < 2:
        return
    name = ordered[0].name
    suffixes = find_unique_suffixes(path for paths in group_paths for path in paths)
    function = "".join(name.partition(":")[1:]) if ordered[0].field != "data" else ""
    new_names = [
        "+".join(map(suffixes.__getitem__, paths)) + function
        if paths and len(suffixes) > 1
        else name
        for paths in group_paths
    ]
    for indices in group_by(range(len(groups)), new_names.__getitem__):
        dates = _format_dates([groups[index][0].origin.created for index in indices])
        for index, date in zip(indices, dates, strict=True):
            for reference in groups[index]:
                reference.name = f"{new_names[index]} ({date})"


def _assign_qualified_names(references: Sequence[_Reference]) -> None:
    for same_name in group_by(references, lambda reference: reference.name):
        _qualify_name(same_name)
    # A qualified name can collide with another name. The second pass adds only dates.
    for reference in references:
        reference.paths = ()
    for same_name in group_by(references, lambda reference: reference.name):
        _qualify_name(same_name)
    for reference in references:
        # Only a transfer has references with the field "victim".
        cast(Transfer, reference.origin.record)[reference.field] = reference.name


def assign_unique_names(origins: Sequence[Origin]) -> None:
    """Set `model`, `victim` and `data` in the record of each of `origins`."""
    inferred_keys = _infer_data_keys(origins)
    models = []
    data_sets = []
    for origin in origins:
        record = origin.record
        models.append(
            _Reference(origin, "model", record["model"], record["model_hash"], origin.model_paths)
        )
        if "victim" in record:
            transfer = cast(Transfer, record)
            models.append(_Reference(origin, "victim", transfer["victim"], transfer["victim_hash"]))
        key = origin.data_hash or inferred_keys.get(origin.run, origin.run)
        data_sets.append(
            _Reference(origin, "data", record["data"], key, origin.data_paths, record["split"])
        )
    first_names: dict[str, str] = {}
    for reference in models:
        reference.name = first_names.setdefault(reference.key, reference.name)
    _assign_qualified_names(models)
    _unify_audit_keys(data_sets)
    _assign_qualified_names(data_sets)
