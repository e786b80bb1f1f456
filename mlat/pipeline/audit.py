"""Audit models, and write one file for each."""

import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from mlat.arguments import check_sample_options, to_list
from mlat.artifacts.audit_file import AuditInfo
from mlat.artifacts.default_paths import DEFAULT_MODEL, RUNS_DIRECTORY
from mlat.artifacts.filesystem import create_filename
from mlat.artifacts.header import create_header
from mlat.artifacts.result_reader import ResultFile, SampleInfo, read_result
from mlat.artifacts.result_writer import Output, RowWriter, write_result
from mlat.artifacts.stale_files import mark_file_stale
from mlat.attacks.adaptive_options import AdaptiveOptions
from mlat.attacks.runner import AttackRunner
from mlat.auditing.driver import AuditSample, JournalEntry, run_audit
from mlat.auditing.settings import DEFAULT_LIMIT, AuditSettings, resolve_settings
from mlat.auditing.tasks import Findings
from mlat.data.label_matrix import IGNORED
from mlat.data.preprocessing import describe_preprocessing
from mlat.data.source import DataLike, DataSource, to_data_sources
from mlat.errors import MlatError
from mlat.hashing import compute_digest
from mlat.models.base import Model, compute_finite_logits
from mlat.models.loaders.arguments import Size
from mlat.models.loaders.registry import ModelLike, ModelSource, open_model, to_model_source
from mlat.pipeline.audit_images import AuditImages, sample_dataset, sample_loader
from mlat.pipeline.inputs import (
    create_model_provenance,
    list_data_paths,
    open_model_and_data,
    restore_sources,
)
from mlat.pipeline.jobs import Job, is_single_file_output, run_jobs, schedule_jobs
from mlat.pipeline.staleness import (
    SPOT_CHECK_ROW_COUNT,
    are_logits_close,
    compute_probe_logits,
    fingerprint_gradients,
    hash_image,
    reproduces_gradients,
)
from mlat.pipeline.workers import coordinate_ranks, create_audit_workers
from mlat.progress import Watcher, forward_notes
from mlat.runtime.batching import choose_batch_size
from mlat.runtime.devices import choose_device
from mlat.runtime.distributed import SINGLE_PROCESS, DistributedContext
from mlat.runtime.precision import choose_gradient_precision
from mlat.seeding import derive_image_seed
from mlat.typing import PathLike, Rows

logger = logging.getLogger(__name__)

# Part of an audit's identity. Raise it when the attacks change, so that no old audit is reused.
ALGORITHM_VERSION = 4
# A partial file holds its journal in datasets with this prefix, with a row per image and pass.
JOURNAL_PREFIX = "journal_"


@dataclass(frozen=True)
class _AuditSpec:
    runner: AttackRunner
    settings: AuditSettings
    images: AuditImages
    sample: AuditSample
    sources: Sequence[DataSource]


def _create_sample(
    model: Model, images: AuditImages, seed: int, batch_size: int | None
) -> AuditSample:
    def read_images(rows: Rows) -> torch.Tensor:
        return torch.from_numpy(images.pixels[rows])

    label_count = len(model.card.labels)
    if images.ground_truth is not None and images.ground_truth.shape[1] != label_count:
        raise MlatError(
            f"{model.name} has {label_count} labels, but the ground truth has "
            f"{images.ground_truth.shape[1]} columns."
        )
    if images.pixels.shape[2:] != model.card.size:
        raise MlatError(
            f"{model.name} takes images of size {model.card.size}, not {images.pixels.shape[2:]}. "
            "Resize them first."
        )
    rows = np.arange(len(images.ids))
    batch_count = -(-len(rows) // choose_batch_size(batch_size, model.card.size, model.device))
    batches = (
        read_images(part).to(model.device) / 255 for part in np.array_split(rows, batch_count)
    )
    logits = torch.cat([compute_finite_logits(model, batch) for batch in batches])
    ground_truth = (logits >= model.threshold_logits).cpu().numpy().astype(np.int8)
    ground_truth[:, label_count:] = IGNORED  # Abstract outputs are not audited.
    if images.ground_truth is not None:
        ground_truth[:, :label_count] = images.ground_truth
    if (ground_truth == IGNORED).all():
        raise MlatError(f"The sampled images of {images.data_name} have only unknown labels.")
    seeds = [derive_image_seed(seed, image_id, "attack") for image_id in images.ids]
    return AuditSample(logits.cpu().numpy(), ground_truth, seeds, read_images)


def _plan_audit(spec: _AuditSpec) -> Job[_AuditSpec]:
    model, images = spec.runner.model, spec.images
    content = [
        int(hash_image(*row))
        for row in zip(images.ids, images.pixels, spec.sample.ground_truth, strict=True)
    ]
    identity = compute_digest(
        "audit",
        ALGORITHM_VERSION,
        model.fingerprint,
        (spec.settings.norm, spec.settings.budgets, spec.settings.seed),
        choose_gradient_precision(spec.runner.gradients.precision, model.device),
        (images.data_name, images.split, images.ground_truth is None, images.unreadable_count),
        content,
        *sorted(spec.settings.adaptive.to_json().items()),
    )
    return Job(spec, identity, create_filename(model.name, "audit", identity=identity))


def _get_provenance(spec: _AuditSpec, path: Path) -> dict[str, Any]:
    images = spec.images
    sample = SampleInfo(
        examined=len(images.ids),
        eligible=len(images.ids),
        unreadable=images.unreadable_count,
        data_hash=images.data_hash,
        data_paths=list_data_paths(spec.sources, path),
    )
    return {"sample": asdict(sample), **create_model_provenance(spec.runner.model, path)}


def _is_current(spec: _AuditSpec, file: ResultFile) -> bool:
    """The identity covers the images and the model's files; this covers the rest."""
    model, pixels = spec.runner.model, spec.images.pixels[:SPOT_CHECK_ROW_COUNT]
    clean_logits = spec.sample.clean_logits[:, : len(model.card.labels)]
    return (
        are_logits_close(file.read_array("clean_logits"), clean_logits)
        and file.has_dataset("probe_logits")
        and are_logits_close(file.read_array("probe_logits"), compute_probe_logits(model, pixels))
        and reproduces_gradients([model], file, pixels)
    )


def _read_journal(writer: RowWriter) -> Iterator[JournalEntry]:
    if row_count := writer.progress[0]:
        columns = writer.read_rows(JOURNAL_PREFIX, row_count)
        pass_indices, rows = columns.pop("pass_index"), columns.pop("row")
        findings = Findings(**columns)
        for index in np.unique(pass_indices):
            selected = np.flatnonzero(pass_indices == index)
            yield JournalEntry(int(index), rows[selected], findings.select_rows(selected))


def _append_entry(writer: RowWriter, entry: JournalEntry) -> None:
    start = writer.progress[0]
    pass_indices = np.full(len(entry.rows), entry.pass_index)
    columns = vars(entry.findings) | {"pass_index": pass_indices, "row": entry.rows}
    writer.write_rows(start, **{JOURNAL_PREFIX + name: array for name, array in columns.items()})
    writer.save_progress(start + len(entry.rows))


def _write_audit(
    spec: _AuditSpec, output: Output, *, watch: Watcher, distributed: DistributedContext
) -> None:
    runner, images, sample = spec.runner, spec.images, spec.sample
    model = runner.model
    labels = slice(len(model.card.labels))
    inputs = {"model": model.fingerprint, "data": images.data_hash}
    header = create_header("audit", spec.settings.seed, inputs)
    with write_result(output, header, partial(_is_current, spec)) as writer:
        if any(writer.progress):
            logger.info(f"Resuming {output.path}.")
        else:
            pixels = images.pixels[:SPOT_CHECK_ROW_COUNT]
            writer.write_attributes(gradient_fingerprints=fingerprint_gradients([model], pixels))
            writer.write_rows(
                0,
                id=images.ids,
                digest=images.digests,
                labels=model.card.labels,
                thresholds=model.card.thresholds[labels],
                ground_truth=sample.ground_truth[:, labels],
                clean_logits=sample.clean_logits[:, labels],
                probe_logits=compute_probe_logits(model, pixels),
            )
        result = run_audit(
            runner,
            spec.settings,
            sample,
            watch,
            journal=_read_journal(writer),
            append_entry=partial(_append_entry, writer),
            remote_workers=create_audit_workers(distributed, runner, spec.settings),
        )
        findings = result.findings
        writer.write_rows(
            0,
            audited_labels=result.is_audited[labels],
            worst_logits=findings.worst_logits[..., labels],
            joint_logits=findings.joint_logits[..., labels],
            min_budgets=findings.min_budgets[:, labels],
            step_counts=findings.step_counts[..., labels],
            masked=findings.masked[:, labels],
            gradients=findings.gradients,
        )
        info = AuditInfo(
            model=model.name,
            model_hash=model.fingerprint,
            data=images.data_name,
            split=images.split,
            is_labelled=images.ground_truth is not None,
            norm=spec.settings.norm,
            eps=list(spec.settings.budgets),
            preprocessing=describe_preprocessing(model.card.size, model.card.preprocessing),
            notes=result.notes,
            checks=asdict(result.checks),
        )
        writer.write_attributes(
            audit=asdict(info),
            backend=result.backend.name if result.backend else "none",
            precision=result.backend.precision if result.backend else "fp32",
            **_get_provenance(spec, output.path),
        )
        writer.delete_datasets(JOURNAL_PREFIX)


def _is_data_loader(data: object) -> bool:
    path_types = (str, os.PathLike, DataSource)
    if isinstance(data, list | tuple):
        return not all(isinstance(item, path_types) for item in data)
    return not (data is None or isinstance(data, path_types))


def _open_for_loader(source: ModelSource, images: AuditImages, device: str) -> Model:
    """A module or function defaults to the loader's image size and to numbered outputs."""
    if not callable(source.source) or not source.is_code:
        model = open_model(source, choose_device(device))
        if images.pixels.shape[1] != (channel_count := model.card.image_shape[0]):
            raise MlatError(f"{model.name} takes images with {channel_count} channel(s).")
        return model

    from mlat.models.loaders.torch_module import wrap_module

    _, channel_count, height, width = images.pixels.shape
    return wrap_module(
        source.source,
        choose_device(device),
        labels=source.labels,
        size=(height, width) if source.size is None else source.size,
        thresholds=source.thresholds,
        model_output=source.model_output,
        preprocessing=source.preprocessing,
        channel_count=channel_count,
        number_outputs=True,
    )


@coordinate_ranks
def audit(
    model: ModelLike | Sequence[ModelLike] = DEFAULT_MODEL,
    data: DataLike | Iterable[Any] | None = None,
    *,
    split: str | None = None,
    limit: int = DEFAULT_LIMIT,
    seed: int = 0,
    norm: str = "linf",
    eps: float | Sequence[float] | None = None,
    straight_through: bool | None = None,
    eot_draws: int | None = None,
    query_fallback: bool | None = None,
    labels: Sequence[str] | None = None,
    size: Size | None = None,
    model_output: str | None = None,
    precision: str = "auto",
    device: str = "auto",
    batch_size: int | None = None,
    output: PathLike | None = None,
    force: bool = False,
    watch: Watcher | None = None,
    on_audit_finished: Callable[[Path], object] | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
) -> list[Path]:
    """Write an audit file per model, and return the paths. `summarise` gives their figures.

    A finished audit is reused, and a partial one resumed.

    Args:
        model: A path, an import string, a module, a `ModelSource` or a loaded `Model`; or several.
        data: Paths or `DataSource`s; by default, the first model's data. Or a data loader that
            yields images, (N, C, H, W) in [0, 1] or uint8, alone or with their ground truth,
            (N, labels), in which 1 is present, 0 absent and -1 unknown.
        split: train, val or test. By default test, else val.
        limit: The number of images to sample.
        seed: Seeds the sample and the attacks.
        norm: linf or l2.
        eps: One budget or several, for pixels in [0, 1]. By default, three that depend on `norm`.
        straight_through: Whether to use a straight-through gradient. By default, where needed.
        eot_draws: The draws of a stochastic model per gradient. 1 turns averaging off.
        query_fallback: Whether to attack with queries too. By default, where no gradient helps.
        labels: The output names of a module that has none.
        size: The input size of a module that has none: one side, or (height, width).
        model_output: What a module returns: logits or probabilities. By default, it is detected.
        precision: fp32, bf16, int8 or auto, for gradients.
        device: auto, cpu, cuda or cuda:N.
        batch_size: Images per batch. By default, it depends on the device.
        output: An .h5 file or a directory. By default, runs/.
        force: Whether to replace existing files.
        watch: Receives notes and progress.
        on_audit_finished: Receives the path of each audit when it is finished.
        distributed: The context from `initialize_process_group`, under torchrun.
    """
    adaptive = AdaptiveOptions(straight_through, eot_draws, query_fallback)
    settings = resolve_settings(norm, eps, seed, adaptive)
    check_sample_options(limit, seed)
    choose_gradient_precision(precision, choose_device(device))
    model_sources = [
        to_model_source(item, labels=labels, size=size, model_output=model_output)
        for item in to_list(model)
    ]
    is_single_file_output(output, len(model_sources))
    with forward_notes(watch) as watch:
        loader: Any = data if _is_data_loader(data) else None
        if loader is not None and split is not None:
            raise MlatError("`split` has no effect on a data loader. Remove it.")
        loader_images = None if loader is None else sample_loader(loader, limit, seed)
        sources = [] if loader_images else to_data_sources(data)  # type: ignore[arg-type]
        jobs = []
        for source in model_sources:
            if images := loader_images:
                loaded = _open_for_loader(source, images, device)
            else:
                loaded, dataset = open_model_and_data(source, sources, device)
                # Later models use the same data, so that their audits can be compared.
                sources = sources or restore_sources(loaded.card, loaded.path)
                images = sample_dataset(dataset, loaded.card, split, limit, seed)
            runner = AttackRunner(loaded, precision=precision, batch_size=batch_size)
            sample = _create_sample(loaded, images, seed, batch_size)
            jobs.append(_plan_audit(_AuditSpec(runner, settings, images, sample, sources)))
        scheduled = schedule_jobs(jobs, output, RUNS_DIRECTORY, (), force=force)
        for spec, job_output in scheduled:
            if job_output.is_finished:
                with read_result(job_output.path) as file:
                    is_current = _is_current(spec, file)
                if not is_current:
                    mark_file_stale(job_output.path)

        def report_finished_audit(path: Path, is_reused: bool) -> None:
            if is_reused:
                logger.info(f"{path} was finished earlier.")
            if on_audit_finished:
                on_audit_finished(path)

        write = partial(_write_audit, watch=watch, distributed=distributed)
        return run_jobs(scheduled, write, _get_provenance, report_finished_audit)
