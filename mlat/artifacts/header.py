"""The header fields that are common to all of mlat's file formats."""

from collections.abc import Mapping
from contextvars import ContextVar
from pathlib import Path
from typing import Any

from mlat import __version__
from mlat.artifacts.filesystem import strip_absolute_paths
from mlat.errors import MlatError

FORMAT_VERSION = 1
# A model file has this version if it uses a field that version 1 lacks.
LATEST_MODEL_VERSION = 2

COMMAND: ContextVar[str] = ContextVar("command", default="Python API")


def create_header(kind: str, seed: int, inputs: Mapping[str, str]) -> dict[str, Any]:
    """Return the format and provenance fields. `inputs` maps each input's role to its hash."""
    return {
        "format": f"mlat-{kind}",
        "format_version": FORMAT_VERSION,
        "mlat_version": __version__,
        "command": strip_absolute_paths(COMMAND.get()),
        "seed": int(seed),
        "inputs": dict(inputs),
    }


def check_header(path: Path, fields: Mapping[str, Any], *kinds: str) -> str:
    """Return the file's kind, if it is one of `kinds` in a version that this release reads."""
    format_name = str(fields.get("format", ""))
    kind = format_name.removeprefix("mlat-")
    if kind == format_name or kind not in kinds:
        problem = "was not made by mlat" if kind == format_name else f"is a {kind} file"
        raise MlatError(f"{path} {problem}; a {' or '.join(kinds)} file is needed here.")
    version = fields.get("format_version")
    latest = LATEST_MODEL_VERSION if kind == "model" else FORMAT_VERSION
    versions = [str(number) for number in range(1, latest + 1)]
    if str(version) not in versions:
        raise MlatError(
            f"{path} has format version {version}, and this mlat reads {' and '.join(versions)}. "
            "Upgrade mlat."
        )
    return kind
