"""File names, output checks, locks, atomic writes and relative path references."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PureWindowsPath

from mlat.data.paths import ABSOLUTE_PATH
from mlat.errors import MlatError, get_first_line

# A path starts a word, or follows `-o`, `--option=`, `scheme:` or a comma.
_PATH_IN_WORD = re.compile(rf"(^-o|^|[=,]|(?<=\w\w):)({ABSOLUTE_PATH.pattern}[^,]+)")


def strip_absolute_paths(command: str) -> str:
    """Replace each absolute path in a shell command with `.../` and its last component."""
    try:
        words = shlex.split(command)
    except ValueError:  # An edited file may contain unbalanced quotes.
        words = command.split()
    stripped = [
        _PATH_IN_WORD.sub(
            lambda match: f"{match[1]}.../{PureWindowsPath(match[2].lstrip('/')).name}", word
        )
        for word in words
    ]
    return command if stripped == words else shlex.join(stripped)


def sanitize_filename(text: str) -> str:
    """Return at most 32 characters of `text` that are valid in a file name on any file system."""
    return re.sub(r"[^\w.+-]+", "_", text).strip("._-")[:32] or "_"


def create_filename(*words: str, identity: str) -> str:
    return "-".join([*map(sanitize_filename, words), identity[:10]]) + ".h5"


def check_path_writable(path: Path, *, force: bool) -> None:
    """Raise MlatError if `path` is not writable, or if it exists and `force` is False."""
    if path.is_dir():
        raise MlatError(f"{path} is a directory. Set `output` to a file name.")
    if path.exists() and not path.is_file():  # An atomic write would replace the device or pipe.
        raise MlatError(f"{path} is not a regular file. Set `output` to a file name.")
    if path.exists() and not force:
        raise MlatError(
            f"{path} already exists. Pass `force=True` to replace it, or choose another `output`."
        )
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise MlatError(
            f"Can't write {path}: {get_first_line(error)}. Choose another `output`."
        ) from error
    if not os.access(path.parent, os.W_OK):
        raise MlatError(f"Can't write {path}: its directory is read-only. Choose another `output`.")


def is_same_file(path: Path, other: Path) -> bool:
    """Return whether both paths name one existing file, also through a link."""
    path, other = path.resolve(), other.resolve()  # `new/../a` exists only once `new` is created.
    return path.exists() and other.exists() and path.samefile(other)


def check_output_not_input(path: Path, inputs: Iterable[Path]) -> None:
    """Raise MlatError if `path` is one of `inputs`, which even `force` must not replace."""
    if any(is_same_file(path, source) for source in inputs):
        raise MlatError(f"{path} is this command's input. Choose another `output`.")


def check_output_absent(path: Path) -> None:
    """Raise MlatError if another process created `path` while the job was running."""
    if path.exists():
        raise MlatError(
            f"Another process created {path}, so it was not replaced. Move it and run "
            "the same command again; the partial result is kept."
        )


@contextmanager
def lock_output(partial_path: Path, output: Path) -> Iterator[None]:
    """Hold an exclusive lock on `partial_path`. Clusters often disable HDF5's file locking."""
    from filelock import FileLock, Timeout

    path = partial_path.with_name(f".{partial_path.name}.lock")
    try:
        lock = FileLock(path).acquire(blocking=False)
    except Timeout:
        raise MlatError(f"Another process is writing {output}. Wait for it to finish.") from None
    with lock:
        try:
            yield
        finally:
            with suppress(OSError):  # Windows cannot delete an open file.
                path.unlink()


@contextmanager
def write_file_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename it to `path` unless the block raises."""
    temporary_path = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield temporary_path
        if not temporary_path.is_symlink():
            with temporary_path.open("rb+") as file:
                # Without fsync, a power failure could leave an empty file at `path`.
                os.fsync(file.fileno())
        temporary_path.replace(path)
    finally:
        temporary_path.unlink(missing_ok=True)


def get_relative_path(target: Path, referring_file: Path) -> str:
    """Return the path of `target` relative to the directory of `referring_file`."""
    return Path(os.path.relpath(target.resolve(), referring_file.parent.resolve())).as_posix()


def resolve_relative_path(stored_path: str, referring_file: Path) -> Path:
    """Return the absolute path of a result of `get_relative_path`."""
    return (referring_file.resolve().parent / stored_path).resolve()


def create_path_reference(target: Path, referring_file: Path) -> list[str]:
    """Return the relative path of `target` in a list. Older files add an absolute path."""
    return [get_relative_path(target, referring_file)]


def resolve_path_reference(reference: list[str], referring_file: Path) -> list[Path]:
    """Return the paths in `reference` that exist, resolved relative to `referring_file`."""
    paths = [resolve_relative_path(stored_path, referring_file) for stored_path in reference]
    return [path for path in dict.fromkeys(paths) if path.exists()]
