"""The scheduler of every stage that writes result files.

A stage plans a `Job` per result, passes them to `schedule_jobs`, which validates all outputs before
any work, and then to `run_jobs`, which skips the finished ones.
"""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from mlat.artifacts.default_paths import LATEST_RUN_LINK
from mlat.artifacts.derived_files import create_run_provenance
from mlat.artifacts.filesystem import (
    check_output_not_input,
    check_path_writable,
    write_file_atomically,
)
from mlat.artifacts.result_reader import SUFFIXES, read_result
from mlat.artifacts.result_writer import Output, update_attributes
from mlat.errors import MlatError, get_first_line
from mlat.typing import PathLike

logger = logging.getLogger(__name__)

Spec = TypeVar("Spec")


@dataclass(frozen=True)
class Job(Generic[Spec]):
    """One result file to compute.

    Attributes:
        spec: What the stage needs to compute it.
        identity: A digest of everything that determines its content.
        name: Its filename in an output directory.
    """

    spec: Spec
    identity: str
    name: str


def is_single_file_output(output: PathLike | None, result_count: int) -> bool:
    """Whether `output` is a result file's path; otherwise it is a directory."""
    if output is None or Path(output).is_dir():
        return False
    suffix = Path(output).suffix.lower()
    if suffix not in SUFFIXES:
        if suffix[1:].isalpha():
            raise MlatError(
                f"`output` {output} would not be an .h5 file. End it in .h5, or name a directory."
            )
        return False
    if result_count > 1:
        raise MlatError(
            f"`output` {output} is one file, but this makes {result_count}. Name a directory."
        )
    return True


def _create_output(path: Path, identity: str, inputs: Sequence[Path], *, force: bool) -> Output:
    if path == LATEST_RUN_LINK and path.is_symlink():  # Only the link is replaced.
        return Output(path, identity, may_replace=True, discards_partial=force)
    check_output_not_input(path, inputs)
    output = Output(path, identity, may_replace=force, discards_partial=force)
    if not output.is_finished:
        check_path_writable(path, force=force)
    return output


def schedule_jobs(
    jobs: Iterable[Job[Spec]],
    output: PathLike | None,
    default_directory: Path,
    inputs: Sequence[Path],
    *,
    force: bool,
) -> list[tuple[Spec, Output]]:
    """Return the spec and output of each distinct job. No output may be one of `inputs`."""
    distinct_jobs = list({job.identity: job for job in jobs}.values())
    is_file = is_single_file_output(output, len(distinct_jobs))
    base_path = Path(output or default_directory)
    scheduled = []
    for job in distinct_jobs:
        path = base_path if is_file else base_path / job.name
        scheduled.append((job.spec, _create_output(path, job.identity, inputs, force=force)))
    return scheduled


def run_jobs(
    scheduled: Sequence[tuple[Spec, Output]],
    write: Callable[[Spec, Output], object],
    get_provenance: Callable[[Spec, Path], Mapping[str, Any]],
    on_finished: Callable[[Path, bool], object] | None = None,
) -> list[Path]:
    """Call `write` for each unfinished job, and return the paths of all jobs.

    Args:
        scheduled: The result of `schedule_jobs`.
        write: Computes a result, or resumes a partial one.
        get_provenance: Returns the attributes outside a job's identity, which are updated in a
            reused file.
        on_finished: Receives each path, and whether the file was reused.
    """
    for spec, output in scheduled:
        if is_reused := output.is_finished:
            update_attributes(output.path, get_provenance(spec, output.path))
        else:
            write(spec, output)
        if on_finished:
            on_finished(output.path, is_reused)
    return [output.path for _, output in scheduled]


def read_run_provenance(run_path: Path, path: Path) -> dict[str, Any]:
    """Return the provenance of a file at `path` that derives from the run at `run_path`."""
    with read_result(run_path, "run") as run:
        return create_run_provenance(run, path)


def link_latest_run(run: Path) -> None:
    """Point `adv.h5` at a run. A regular file of that name is never replaced."""
    if LATEST_RUN_LINK.exists() and not LATEST_RUN_LINK.is_symlink():
        if not LATEST_RUN_LINK.samefile(run):
            logger.warning(
                f"{LATEST_RUN_LINK} is a regular file and was not replaced; the run is {run}."
            )
    elif LATEST_RUN_LINK.resolve() != run.resolve():
        try:
            with write_file_atomically(LATEST_RUN_LINK) as temporary_path:
                temporary_path.symlink_to(run)
        except OSError as error:
            logger.warning(f"Couldn't point {LATEST_RUN_LINK} at {run}: {get_first_line(error)}.")
