"""Sample eligible images, and select a goal for each."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from mlat.arguments import check_sample_options, to_list
from mlat.artifacts.default_paths import DEFAULT_MODEL, TARGETS_DIRECTORY
from mlat.artifacts.filesystem import create_filename, create_path_reference
from mlat.artifacts.header import create_header
from mlat.artifacts.result_reader import SampleInfo, TargetInfo, read_result
from mlat.artifacts.result_writer import Output, write_result
from mlat.artifacts.stale_files import mark_file_stale
from mlat.data.dataset import MultiLabelDataset
from mlat.data.fingerprints import hash_data_metadata
from mlat.data.images import require_images
from mlat.data.loading import align_ground_truth, choose_split, shuffle_split
from mlat.data.source import DataLike, DataSource, to_data_sources
from mlat.errors import MlatError, format_list
from mlat.goals.selection import NEEDS_GROUND_TRUTH, GoalSelector, create_selectors
from mlat.goals.spec import GoalSpec
from mlat.hashing import compute_digest
from mlat.labels import match_labels
from mlat.models.base import Model
from mlat.models.loaders.arguments import Size
from mlat.models.loaders.registry import ModelLike, to_model_source
from mlat.pipeline.inputs import list_data_paths, open_model_and_data, restore_sources
from mlat.pipeline.jobs import Job, is_single_file_output, run_jobs, schedule_jobs
from mlat.pipeline.live_sample import LiveSample
from mlat.pipeline.targets_builder import TargetsBuilder, TargetsSpec, score_images
from mlat.progress import Watcher, forward_notes
from mlat.runtime.batching import choose_batch_size
from mlat.typing import GroundTruth, PathLike

logger = logging.getLogger(__name__)

DEFAULT_LIMIT = 1000


@dataclass(frozen=True)
class SamplingOptions:
    """Which images to sample, and their goals. `draw_targets` describes the fields."""

    data: Sequence[DataSource]
    split: str | None
    goal_spec: GoalSpec
    limit: int | None
    seed: int

    def __post_init__(self) -> None:
        check_sample_options(self.limit, self.seed)


def create_goal_spec(
    type: str | Sequence[str] | None,
    goal: str | Sequence[str] | None,
    label: str | None,
    nodes: int | Sequence[int] | None,
    eligible: str | None,
    k: int | Sequence[int] | None,
) -> GoalSpec:
    """Return the goal keywords of `draw_targets` as a `GoalSpec`."""
    types = GoalSpec.types if type is None else [name.lower() for name in to_list(type)]
    goals = GoalSpec.goals if goal is None else [name.lower() for name in to_list(goal)]
    node_counts, k_values = ([] if value is None else to_list(value) for value in (nodes, k))
    return GoalSpec(types, goals, label, node_counts, eligible, k_values)


def _create_ground_truth_reader(
    model: Model, data: MultiLabelDataset, eligible: str | None
) -> Callable[[int], GroundTruth]:
    """Return a function from a row to its ground truth by model label, IGNORED if unknown."""
    # As in the papers, `correct` counts a `difficult` object as absent.
    ground_truth, _ = align_ground_truth(
        data, model.card.labels, difficult_as_absent=eligible == "correct"
    )
    return ground_truth.__getitem__


def _create_target_info(
    model: Model, data: MultiLabelDataset, split: str, selector: GoalSelector
) -> TargetInfo:
    return TargetInfo(
        model=model.name,
        model_hash=model.fingerprint,
        data=data.name,
        split=split,
        type=selector.type_name,
        goal=selector.goal_name,
        eligible=selector.eligible,
        label=selector.label,
        nodes=selector.count,
        size=list(model.card.size),
        abstract=list(model.card.abstract),
        graph=model.card.graph,
    )


def draw_targets(
    *,
    model: ModelLike = DEFAULT_MODEL,
    data: DataLike | None = None,
    split: str | None = None,
    type: str | Sequence[str] | None = None,
    label: str | None = None,
    nodes: int | Sequence[int] | None = None,
    k: int | Sequence[int] | None = None,
    goal: str | Sequence[str] | None = None,
    eligible: str | None = None,
    limit: int | None = None,
    seed: int = 0,
    labels: Sequence[str] | None = None,
    size: Size | None = None,
    model_output: str | None = None,
    device: str = "auto",
    batch_size: int | None = None,
    output: PathLike | None = None,
    force: bool = False,
    watch: Watcher | None = None,
) -> list[Path]:
    """Write a targets file per type, goal and node count, and return the paths.

    Each image is scored once for all files.

    Args:
        model: A path, an import string, a module, a `ModelSource`, or a loaded `Model`.
        data: Paths or `DataSource`s. By default, the data that the model file names.
        split: train, val or test. By default test, else val.
        type: Which outputs to flip: one name or several. By default, hide-single.
        label: The label of the types reduction and augmentation.
        nodes: How many outputs to flip, for the types that take a count: one or several.
        k: For top-k, the number of highest scores to remove the labels from. By default, 3.
        goal: What else must flip or hold: one name or several. By default, exact.
        eligible: Which images may be sampled. The default depends on `type`.
        limit: The maximum number of images per file. By default, 1,000.
        seed: Seeds the sample and the attacks on it.
        labels: The output names of a module that has none.
        size: The input size of a module that has none: one side, or (height, width).
        model_output: What a module returns: logits or probabilities. By default, it is detected.
        device: auto, cpu, cuda or cuda:N.
        batch_size: Images per batch. By default, it depends on the device.
        output: An .h5 file or a directory. By default, targets/.
        force: Whether to replace existing files.
        watch: Receives notes and progress.
    """
    goal_spec = create_goal_spec(type, goal, label, nodes, eligible, k)
    options = SamplingOptions(to_data_sources(data), split, goal_spec, limit, seed)
    is_single_file_output(output, len(goal_spec.list_combinations()))
    source = to_model_source(model, labels=labels, size=size, model_output=model_output)
    with forward_notes(watch) as watch:
        loaded_model, dataset = open_model_and_data(source, options.data, device)
        return draw_targets_for_model(
            loaded_model, dataset, options, output, batch_size=batch_size, force=force, watch=watch
        )


def draw_targets_for_model(
    model: Model,
    data: MultiLabelDataset,
    options: SamplingOptions,
    output: PathLike | None,
    *,
    batch_size: int | None,
    force: bool,
    watch: Watcher,
) -> list[Path]:
    """Run `draw_targets` with a loaded model and dataset."""
    limit, seed = int(options.limit or DEFAULT_LIMIT), int(options.seed)
    batch_size = choose_batch_size(batch_size, model.card.size, model.device)
    split = choose_split(data, options.split)
    require_images(data, data.splits[split])
    goal_spec, is_labelled = options.goal_spec, bool(data.labels)
    matches = match_labels(model.card.labels, data.labels)
    if is_labelled and goal_spec.eligible in (None, "attacked") and set(matches) == {None}:
        is_labelled = False
        logger.warning(
            f"{data.name} has none of the model's labels ({format_list(model.card.labels, 4)}), "
            "so no prediction is checked against ground truth."
        )
    selectors = create_selectors(goal_spec, model, is_labelled=is_labelled)
    needs_ground_truth = any(selector.eligible in NEEDS_GROUND_TRUTH for selector in selectors)
    read_ground_truth = (
        _create_ground_truth_reader(model, data, goal_spec.eligible) if needs_ground_truth else None
    )
    order = shuffle_split(data, split, seed)
    inputs = {"model": model.fingerprint, "data": hash_data_metadata(data, split)}
    jobs = []
    for selector in selectors:
        info = _create_target_info(model, data, split, selector)
        identity = compute_digest(asdict(info), inputs, limit, seed)
        name = create_filename(info.model, info.type, identity=identity)
        jobs.append(Job(TargetsSpec(selector, info), identity, name))
    scheduled = schedule_jobs(jobs, output, TARGETS_DIRECTORY, (), force=force)
    sources = options.data or restore_sources(model.card, model.path)

    def create_provenance(sample: SampleInfo | None, path: Path) -> dict[str, Any]:
        """Return the attributes that are not in the identity, and are updated on reuse."""
        data_paths = list_data_paths(sources, path)
        return {
            "requested": [job.spec.info.title for job in jobs],
            "model_file": create_path_reference(model.path, path) if model.path else [],
            **({"sample": asdict(replace(sample, data_paths=data_paths))} if sample else {}),
        }

    def read_provenance(spec: TargetsSpec, path: Path) -> dict[str, Any]:
        with read_result(path) as stored:
            return create_provenance(stored.sample, path)

    live_sample = LiveSample(model, data, order, batch_size)
    for _, job_output in scheduled:
        if job_output.is_finished:
            with read_result(job_output.path) as stored:
                is_current = live_sample.reproduces_targets(stored)
            if not is_current:
                mark_file_stale(job_output.path)
    builders: list[TargetsBuilder] = []

    def open_builder(spec: TargetsSpec, job_output: Output) -> None:
        fields = create_header("targets", seed, inputs) | {
            "targets": asdict(spec.info),
            "preprocessing": asdict(model.card.preprocessing),
        }
        writer = stack.enter_context(
            write_result(job_output, fields, live_sample.reproduces_targets)
        )
        if not any(writer.progress):
            writer.write_rows(0, labels=model.card.outputs, thresholds=model.card.thresholds)
        builders.append(TargetsBuilder(spec, job_output.path, writer, limit, seed))
        if examined_count := builders[-1].examined_count:
            logger.info(f"Resuming {job_output.path} after {examined_count:,} images.")

    # All unfinished files stay open, so that one pass over the images fills them.
    with ExitStack() as stack:
        run_jobs(scheduled, open_builder, read_provenance)
        with watch.task("Drawing targets", limit * len(builders)) as advance:
            for images in score_images(model, data, order, builders, read_ground_truth, batch_size):
                for builder in builders:
                    previous_count = builder.drawn_count
                    builder.add_images(images)
                    advance(builder.drawn_count - previous_count)
        for builder in builders:
            builder.writer.keeps_file = builder.drawn_count > 0
            visited_count = len(order) if builder.remaining_count else builder.next_index
            sample = SampleInfo(
                examined=builder.examined_count,
                eligible=builder.drawn_count,
                unreadable=visited_count - builder.examined_count,
                data_hash=inputs["data"],
                data_paths=[],
            )
            builder.writer.write_attributes(**create_provenance(sample, builder.path))
    empty_specs = [builder.spec for builder in builders if not builder.drawn_count]
    if len(empty_specs) == len(scheduled):
        raise MlatError(builders[0].format_summary())
    for builder in builders:
        logger.log(
            logging.INFO if builder.drawn_count else logging.WARNING, builder.format_summary()
        )
    return [job_output.path for spec, job_output in scheduled if spec not in empty_specs]
