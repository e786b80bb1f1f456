"""The harden stage: train an existing model adversarially."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

from mlat.artifacts.default_paths import DEFAULT_MODEL, HARDENED_MODEL
from mlat.artifacts.filesystem import check_path_writable, is_same_file
from mlat.artifacts.model_file import ModelCard
from mlat.data.dataset import MultiLabelDataset
from mlat.data.fingerprints import compute_data_fingerprint
from mlat.data.label_matrix import IGNORED
from mlat.data.loading import align_ground_truth, open_sources
from mlat.errors import MlatError, format_list
from mlat.hashing import compute_digest
from mlat.hierarchy.graph import Graph
from mlat.models.loaders.model_file import load_model_file
from mlat.models.torch_model import TorchModel
from mlat.pipeline.inputs import restore_sources, serialize_sources
from mlat.pipeline.training_job import TrainingJob, start_training_job
from mlat.progress import Watcher
from mlat.report.views.formatting import format_budget
from mlat.runtime.distributed import SINGLE_PROCESS, DistributedContext
from mlat.training.adversarial.loop import harden_network
from mlat.training.config import TrainingConfig
from mlat.training.recipes import Recipe
from mlat.training.splits import (
    append_abstract_ground_truth,
    check_training_data,
    require_labels,
)
from mlat.training.trainer import choose_training_precision
from mlat.typing import GroundTruth, PathLike

logger = logging.getLogger(__name__)

# Options that the existing model determines.
FIXED_OPTIONS = ("arch", "backbone", "size", "pretrained", "glove")


def harden(
    source: PathLike,
    *,
    output: PathLike | None = None,
    force: bool = False,
    watch: Watcher | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    **options: Any,
) -> TorchModel:
    """Save an adversarially trained copy of a model, with the same outputs and preprocessing.

    Repeating an interrupted call resumes from its checkpoint.

    Args:
        source: The model file to start from (`--from` on the command line). It is never replaced.
        output: The model file to write. By default model.safetensors, or hardened.safetensors if
            that is `source`.
        force: Whether to overwrite `output`.
        watch: Receives notes and progress.
        distributed: The process group, under torchrun.
        **options: The fields of `TrainingConfig`, except `graph` and FIXED_OPTIONS. `adversarial`
            is required, and `data` defaults to the model's data.
    """
    source = Path(source)
    if output is None:
        output = HARDENED_MODEL if is_same_file(Path(DEFAULT_MODEL), source) else DEFAULT_MODEL
    with start_training_job(options, output, watch, distributed, force=force) as job:
        return _harden_model(job, source)


def _create_ground_truth(model: TorchModel, data: MultiLabelDataset) -> GroundTruth:
    """Return a column per output of `model`. A constant output's is ignored, so it stays one."""
    card = model.card
    matrix, is_labelled = align_ground_truth(data, card.labels, warn=False)
    graph = Graph.from_json(card.graph) if card.graph and card.abstract else None
    ground_truth = append_abstract_ground_truth(matrix.to_dense(), card.labels, graph)
    constant_outputs = set(model.constant_outputs)
    ground_truth[:, list(constant_outputs)] = IGNORED
    if unlabelled := [
        name
        for index, name in enumerate(card.labels)
        if not is_labelled[index] and index not in constant_outputs
    ]:
        logger.warning(
            f"{data.name} has no ground truth for {format_list(unlabelled)}. These outputs are "
            "not hardened, and lose accuracy as the shared layers change."
        )
    return ground_truth


def _resolve_recipe(config: TrainingConfig, card: ModelCard, data: MultiLabelDataset) -> Recipe:
    """A model from `train` passes on its augmentation, and whether it had pretrained weights."""
    if config.augment is None and card.training.get("augment") is False:
        config = replace(config, augment=False)
    is_pretrained = card.training.get("pretrained") is not False
    config = replace(config, backbone=card.backbone, size=card.size, pretrained=is_pretrained)
    return replace(config.resolve_recipe(data), warm_start=False)


def _harden_model(job: TrainingJob, source: Path) -> TorchModel:
    config, settings, output = job.config, job.settings, job.output
    if not settings:
        raise MlatError("harden needs `adversarial`, a budget such as 2 / 255.")
    if config.graph is not None:
        raise MlatError(
            "`source` takes `graph` or `adversarial`, not both. Add the graph first, then harden "
            "the result."
        )
    config.check_default_options(FIXED_OPTIONS)
    if is_same_file(output, source):
        raise MlatError(
            f"{output} is the `source` model, which hardening never replaces. "
            "Set `output` to another path."
        )
    base = load_model_file(source, job.device)
    precision = choose_training_precision(config.precision, job.device, base.card.size)
    check_path_writable(output, force=job.force)
    sources = config.data or restore_sources(base.card, source)
    data = open_sources(sources)
    require_labels(data)
    card = replace(base.card, data=serialize_sources(sources, output))
    ground_truth = _create_ground_truth(base, data)
    check_training_data(data, ground_truth, card.outputs, job.distributed)
    recipe = _resolve_recipe(config, card, data)
    inputs = {"model": base.fingerprint, "data": compute_data_fingerprint(data, ["train", "val"])}
    job_digest = compute_digest(inputs, asdict(recipe), asdict(settings), config.seed, precision)
    checkpoint = job.create_checkpoint(job_digest)
    trainer = job.create_adversarial_trainer(job.create_trainer(ground_truth, precision))
    logger.info(
        f"Hardening {base.name} ({precision}) with {len(data.splits['train']):,} images of "
        f"{data.name}, against {format_budget({'norm': settings.norm, 'eps': settings.eps})}."
    )
    with job.lock_output():
        splits = job.cache_splits(data, card)
        history = harden_network(trainer, base.module, *splits, recipe, checkpoint)
        card = replace(card, training={"recipe": config.recipe, **asdict(recipe), **history})
        return job.save_model(card, base.module, data, ground_truth, checkpoint, inputs)
