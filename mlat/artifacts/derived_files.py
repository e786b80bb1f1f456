"""The metadata that a result file copies from the file that it was derived from."""

from dataclasses import asdict, replace
from hashlib import sha256
from pathlib import Path
from typing import Any

from mlat.artifacts.filesystem import create_path_reference, get_relative_path
from mlat.artifacts.header import create_header
from mlat.artifacts.result_reader import ResultFile
from mlat.hashing import compute_digest


def copy_sample(source: ResultFile, path: Path) -> dict[str, Any]:
    """Return the `sample` attribute of `source`, if any, with paths relative to `path`."""
    if (sample := source.sample) is None:
        return {}
    data_paths = [get_relative_path(data_path, path) for data_path in source.data_paths]
    return {"sample": asdict(replace(sample, data_paths=data_paths))}


def create_run_provenance(run: ResultFile, path: Path) -> dict[str, Any]:
    """Return the attributes of a derived file at `path` that change when `run` is moved."""
    return {"run_file": create_path_reference(run.path, path), **copy_sample(run, path)}


def hash_run(run: ResultFile) -> str:
    """Hash `run.identity` and the logits, so that a rerun with other results has a new hash."""
    return compute_digest(run.identity, sha256(run.read_column("logits").tobytes()).hexdigest())


def create_derived_header(
    kind: str, run: ResultFile, path: Path, inputs: dict[str, str]
) -> dict[str, Any]:
    """Return the header of a file derived from `run`, with a copy of the run's metadata."""
    return create_header(kind, run.seed, {"run": run.identity, **inputs}) | {
        "targets": run.read_json("targets"),
        "attack": run.read_json("attack"),
        **{name: run.read_json(name) for name in ["method_properties"] if run.has_attribute(name)},
        **create_run_provenance(run, path),
    }
