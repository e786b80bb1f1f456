"""The extend stage: add the abstract outputs of a graph to an existing model."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from mlat.artifacts.default_paths import DEFAULT_MODEL
from mlat.artifacts.filesystem import check_path_writable, is_same_file
from mlat.artifacts.graph_file import read_graph
from mlat.artifacts.model_file import ModelCard
from mlat.data.dataset import MultiLabelDataset
from mlat.data.fingerprints import compute_data_fingerprint
from mlat.data.loading import align_ground_truth, open_sources
from mlat.errors import MlatError
from mlat.hashing import compute_digest
from mlat.models.classifier import Classifier
from mlat.models.factory import create_head
from mlat.models.heads import ConcatenatedHead
from mlat.models.loaders.model_file import load_model_file
from mlat.models.torch_model import TorchModel
from mlat.pipeline.inputs import restore_sources, serialize_sources
from mlat.pipeline.training_job import TrainingJob, start_training_job
from mlat.progress import Watcher
from mlat.runtime.distributed import SINGLE_PROCESS, DistributedContext
from mlat.runtime.precision import choose_precision
from mlat.training.checkpoint import Checkpoint
from mlat.training.fine_tuning import fit_head
from mlat.training.seeding import use_seed
from mlat.training.splits import (
    append_abstract_ground_truth,
    check_training_data,
    require_labels,
)
from mlat.training.trainer import Trainer
from mlat.typing import PathLike

# Options that the existing model determines.
FIXED_OPTIONS = ("arch", "recipe", "backbone", "size", "pretrained", "frozen", "augment", "glove")


def extend(
    source: PathLike,
    *,
    output: PathLike = DEFAULT_MODEL,
    force: bool = False,
    watch: Watcher | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    **options: Any,
) -> TorchModel:
    """Train a graph's abstract outputs on frozen features. Existing outputs are unchanged.

    Args:
        source: The model file to extend (`--from` on the command line).
        output: The model file to write.
        force: Whether to overwrite `output`.
        watch: Receives notes and progress.
        distributed: The process group, under torchrun.
        **options: The fields of `TrainingConfig`, except FIXED_OPTIONS. `graph` is required, and
            `data` defaults to the model's data.
    """
    with start_training_job(options, output, watch, distributed, force=force) as job:
        return _extend_model(job, Path(source))


def _fit_abstract_head(
    job: TrainingJob,
    trainer: Trainer,
    classifier: Classifier,
    data: MultiLabelDataset,
    card: ModelCard,
    checkpoint: Checkpoint,
) -> nn.Module:
    """Return a head for `card.abstract`, trained on the frozen features of `classifier`."""
    recipe = replace(job.config, frozen=True, pretrained=True).resolve_recipe(data)
    with use_seed(job.config.seed, job.device):
        features = classifier.extract_features(torch.zeros(1, *card.image_shape, device=job.device))
        head = create_head(card.arch, features.shape[-1], len(card.abstract)).to(job.device)
        fit_head(trainer, classifier, head, job.shard_splits(data, card), recipe, checkpoint)
    return head


def _extend_model(job: TrainingJob, source: Path) -> TorchModel:
    config, output = job.config, job.output
    if job.settings:
        raise MlatError("extend takes no `adversarial`. Call harden on its result.")
    if config.graph is None:
        raise MlatError(
            "`source` needs `graph` or `adversarial`. Create a graph with "
            "`mlat graph build --model`."
        )
    config.check_default_options(FIXED_OPTIONS)
    precision = choose_precision(config.precision, job.device)
    graph = read_graph(config.graph)
    base = load_model_file(source, job.device)
    card = base.card
    classifier = base.module
    inputs = {"model": base.fingerprint}
    if card.abstract:
        raise MlatError(
            f"{source} already has abstract outputs. Set `source` to a model without them."
        )
    if is_same_file(output, source) and not job.force:
        raise MlatError(f"{output} is the `source` model. Set `output` to another path.")
    check_path_writable(output, force=job.force)
    sources = config.data or restore_sources(card, source)
    data = open_sources(sources)
    require_labels(data)
    ground_truth = append_abstract_ground_truth(
        align_ground_truth(data, card.labels)[0].to_dense(), card.labels, graph
    )
    abstract_ground_truth = ground_truth[:, len(card.labels) :]
    abstract = tuple(graph.abstract)
    card = replace(
        card,
        abstract=abstract,
        graph=graph.to_json(),
        extended=bool(abstract),
        thresholds=card.thresholds + (0.5,) * len(abstract),
        data=serialize_sources(sources, output),
    )
    inputs |= {
        "data": compute_data_fingerprint(data, ["train", "val"]),
        "graph": compute_digest(card.graph),
    }
    checkpoint = job.create_checkpoint(compute_digest(inputs, config))
    with job.lock_output():
        if abstract:
            check_training_data(data, abstract_ground_truth, abstract, job.distributed)
            trainer = job.create_trainer(abstract_ground_truth, precision)
            abstract_head = _fit_abstract_head(job, trainer, classifier, data, card, checkpoint)
            classifier.head = ConcatenatedHead(classifier.head, abstract_head)
        tuning_ground_truth = abstract_ground_truth if abstract and config.tune_thresholds else None
        return job.save_model(card, classifier, data, tuning_ground_truth, checkpoint, inputs)
