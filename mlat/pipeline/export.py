"""Save a run's images as PNG files, and evaluate the saved files."""

import csv
import logging
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from io import BytesIO
from pathlib import Path, PurePosixPath
from shutil import rmtree
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from PIL import Image

from mlat.arguments import to_list
from mlat.artifacts.csv_cells import escape_csv_formula
from mlat.artifacts.filesystem import (
    check_path_writable,
    lock_output,
    sanitize_filename,
    write_file_atomically,
)
from mlat.artifacts.result_reader import AttackInfo, ResultFile, read_result
from mlat.artifacts.result_search import find_result_files
from mlat.attacks.norms import NORMS
from mlat.attacks.quantization import round_within_budget
from mlat.data.images import load_pixels
from mlat.data.pixels import convert_to_image
from mlat.data.resizing import invert_crop
from mlat.errors import MlatError
from mlat.goals.stored import read_criterion
from mlat.metrics import compute_distortions, convert_thresholds_to_logits
from mlat.models.base import Model, count_model_workers, score_pixels
from mlat.models.loaders.registry import ModelLike, to_model_source
from mlat.pipeline.export_directory import (
    CSV_NAME,
    FAILED_DIRECTORY,
    TEMPORARY_PREFIX,
    check_no_collision,
    check_outside_data,
    check_ownership,
    list_exported_images,
)
from mlat.pipeline.inputs import resolve_model
from mlat.progress import Watcher, forward_notes
from mlat.runtime.batching import choose_batch_size, split_batches
from mlat.runtime.devices import choose_device
from mlat.runtime.parallel import map_parallel
from mlat.typing import Array, PathLike, Rows

logger = logging.getLogger(__name__)


def _round_to_uint8(clean: Array, delta: Array, norm: str, eps: float | None) -> Array:
    """Return 8-bit images within `eps` of `clean`. Arrays are (N, C, H, W), in 0-255 units."""
    flat_delta = torch.from_numpy(delta).double().flatten(1)
    rounded = round_within_budget(flat_delta, NORMS[norm], None if eps is None else 255 * eps)
    return np.asarray((clean + rounded.numpy().reshape(clean.shape)).clip(0, 255).astype(np.uint8))


def _create_file_names(run: ResultFile) -> list[str]:
    """Number the names, since distinct ids can be equal after sanitizing."""
    ids = run.read_column("id")
    digit_count = len(str(run.row_count))
    stems = (sanitize_filename(PurePosixPath(name).stem) for name in ids)
    return [f"{row + 1:0{digit_count}}-{stem}.png" for row, stem in enumerate(stems)]


def _save_and_score_images(
    model: Model, quality: int, task: tuple[Rows, Array, list[Path]]
) -> tuple[Rows, Array, Array, Array]:
    """Return the rows, the pixels read back from PNG, their logits and the JPEG logits."""
    rows, images, paths = task
    size, preprocessing = model.card.size, model.card.preprocessing
    saved = []
    compressed = []
    for pixels, path in zip(images, paths, strict=True):
        image = invert_crop(convert_to_image(pixels), preprocessing)
        jpeg = BytesIO()
        image.save(path, compress_level=1)
        image.save(jpeg, "JPEG", quality=quality)
        saved.append(load_pixels(path, size, preprocessing))
        compressed.append(load_pixels(partial(Image.open, jpeg), size, preprocessing))
    return (
        rows,
        np.stack(saved),
        score_pixels(model, np.stack(saved)),
        score_pixels(model, np.stack(compressed)),
    )


def _save_images(
    run: ResultFile, model: Model, directory: Path, quality: int, watch: Watcher
) -> Iterator[dict[str, Any]]:
    """Save each image in `directory`, and yield its row of the CSV."""
    settings = run.read_record("attack", AttackInfo).settings
    names = _create_file_names(run)
    labels = run.read_array("labels")
    thresholds = convert_thresholds_to_logits(run.read_array("thresholds"))

    def create_task(rows: Rows) -> tuple[Rows, Array, list[Path]]:
        clean = run.read_column("clean", rows)
        delta = run.read_column("delta", rows)
        images = _round_to_uint8(clean, delta, settings["norm"], settings["eps"])
        return rows, images, [directory / names[row] for row in rows]

    def format_labels(masks: Array) -> list[object]:
        return [escape_csv_formula("; ".join(labels[mask])) for mask in masks]

    batch_size = choose_batch_size(None, model.card.size, model.device, count_model_workers(model))
    tasks = map(create_task, split_batches(np.arange(run.row_count), batch_size))
    scored = map_parallel(
        partial(_save_and_score_images, model, quality), tasks, count_model_workers(model)
    )
    with watch.task("Saving", run.row_count) as advance, closing(scored):
        for rows, saved, logits, jpeg_logits in scored:
            criterion = read_criterion(run, rows)
            success = criterion.is_satisfied(torch.from_numpy(logits))
            files = [
                names[row] if is_success else f"{FAILED_DIRECTORY}/{names[row]}"
                for row, is_success in zip(rows, success, strict=True)
            ]
            columns = {
                "id": map(escape_csv_formula, run.read_column("id", rows)),
                "file": files,
                "success": success.tolist(),
                "success_jpeg": criterion.is_satisfied(torch.from_numpy(jpeg_logits)).tolist(),
                "success_in_run": run.read_column("success", rows).tolist(),
                "attacked": format_labels(run.read_column("attacked", rows)),
                "clean_labels": format_labels(run.read_column("clean_logits", rows) >= thresholds),
                "saved_labels": format_labels(logits >= thresholds),
                **compute_distortions(saved.astype(np.float32) - run.read_column("clean", rows)),
            }
            for values in zip(*columns.values(), strict=True):
                yield dict(zip(columns, values, strict=True))
            advance(len(rows))


def _list_output_paths(run: ResultFile, directory: Path) -> list[Path]:
    return [
        parent / name
        for name in _create_file_names(run)
        for parent in (directory, directory / FAILED_DIRECTORY)
    ]


def _check_output_directory(run: ResultFile, directory: Path, *, force: bool) -> None:
    check_outside_data(directory, run)
    check_ownership(directory)
    check_no_collision(directory, _list_output_paths(run, directory))
    check_path_writable(directory / CSV_NAME, force=force)


def _replace_export(directory: Path, source_directory: Path, records: list[dict[str, Any]]) -> None:
    for path in list_exported_images(directory):
        path.unlink(missing_ok=True)
    (directory / FAILED_DIRECTORY).mkdir(exist_ok=True)
    with (
        write_file_atomically(directory / CSV_NAME) as temporary_path,
        temporary_path.open("w", newline="", encoding="utf-8") as file,
    ):
        table = csv.DictWriter(file, list(records[0]))
        table.writeheader()
        table.writerows(records)
    for path in (directory / record["file"] for record in records):
        (source_directory / path.name).replace(path)


def _export_run(
    run: ResultFile, model: Model, directory: Path, quality: int, watch: Watcher
) -> None:
    """Export `run`. `directory` changes only after every image is saved and evaluated."""
    for stale_directory in directory.glob(f"{TEMPORARY_PREFIX}*"):  # Left by a killed export.
        rmtree(stale_directory, ignore_errors=True)
    with TemporaryDirectory(prefix=TEMPORARY_PREFIX, dir=directory) as temporary_directory:
        records = list(_save_images(run, model, Path(temporary_directory), quality, watch))
        check_no_collision(directory, _list_output_paths(run, directory))
        _replace_export(directory, Path(temporary_directory), records)
    png_count, jpeg_count, run_count = (
        sum(record[name] for record in records)
        for name in ("success", "success_jpeg", "success_in_run")
    )
    has_lost_successes = any(
        record["success_in_run"] and not record["success"] for record in records
    )
    logger.info(
        f"{directory}: {png_count}/{run.row_count} succeed as PNG ({run_count} did in the run), "
        f"and {jpeg_count} after JPEG at quality {quality}."
        + (
            f" The others are in {directory / FAILED_DIRECTORY}."
            if png_count < run.row_count
            else ""
        )
        + (
            " `mlat attack --quantize` finds successes that a PNG keeps."
            if has_lost_successes
            else ""
        )
    )
    if not any((directory / FAILED_DIRECTORY).iterdir()):
        (directory / FAILED_DIRECTORY).rmdir()


def export(
    runs: PathLike | Sequence[PathLike],
    output: PathLike = "images",
    *,
    model: ModelLike | None = None,
    jpeg_quality: int = 75,
    device: str = "auto",
    force: bool = False,
    watch: Watcher | None = None,
) -> list[Path]:
    """Save the adversarial images of `runs` as PNG files, and return the path of each run's CSV.

    Args:
        runs: Run files, or directories of them.
        output: A new or empty directory, or an earlier export. Several runs get one
            subdirectory each.
        model: The runs' model, if its file has moved or it is defined in code.
        jpeg_quality: From 1 to 100, for the `success_jpeg` column.
        device: The device on which the saved images are evaluated.
        force: Replace an earlier export.
        watch: Receives notes and progress.
    """
    if not 1 <= jpeg_quality <= 100:
        raise MlatError(f"`jpeg_quality` must be from 1 to 100, not {jpeg_quality}.")
    source = None if model is None else to_model_source(model)
    with forward_notes(watch) as watch:
        run_paths = find_result_files(to_list(runs), ["run"])
        paths = list(dict.fromkeys(path.resolve() for path in run_paths))
        directories = [
            Path(output, path.stem) if len(paths) > 1 else Path(output) for path in paths
        ]
        if len(set(directories)) < len(directories):
            raise MlatError("Two of the runs have the same file name. Export them one at a time.")
        check_ownership(Path(output))
        model_cache: dict[str, Model] = {}
        models = []
        for path, directory in zip(paths, directories, strict=True):
            with read_result(path, "run") as run:
                models.append(resolve_model(run, source, choose_device(device), model_cache))
                _check_output_directory(run, directory, force=force)
        for path, directory, run_model in zip(paths, directories, models, strict=True):
            with lock_output(directory / CSV_NAME, directory), read_result(path, "run") as run:
                # Another process may have written to the directory before the lock was acquired.
                _check_output_directory(run, directory, force=force)
                _export_run(run, run_model, directory, jpeg_quality, watch)
    return [directory / CSV_NAME for directory in directories]
