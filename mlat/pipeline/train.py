"""The train stage: train a model on a dataset."""

import logging
from dataclasses import asdict, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import torch
from torch import nn

from mlat.artifacts.default_paths import DEFAULT_MODEL
from mlat.artifacts.filesystem import check_path_writable
from mlat.artifacts.graph_file import read_graph
from mlat.artifacts.model_file import ModelCard, serialize_card
from mlat.data.dataset import MultiLabelDataset
from mlat.data.fingerprints import compute_data_fingerprint
from mlat.data.loading import open_sources
from mlat.data.preprocessing import DEFAULT_PREPROCESSING
from mlat.data.preprocessing_options import override_preprocessing
from mlat.errors import MlatError, get_choice
from mlat.hashing import compute_digest, compute_file_digest
from mlat.hierarchy.graph import Graph
from mlat.models.architectures import ARCHITECTURES
from mlat.models.classifier import Classifier
from mlat.models.factory import create_classifier
from mlat.models.heads import GraphHead, compute_label_adjacency
from mlat.models.torch_model import TorchModel
from mlat.pipeline.inputs import serialize_sources
from mlat.pipeline.training_job import TrainingJob, start_training_job
from mlat.progress import Watcher
from mlat.report.views.formatting import format_budget
from mlat.runtime.distributed import SINGLE_PROCESS, DistributedContext
from mlat.runtime.precision import choose_precision
from mlat.training.adversarial.loop import harden_network
from mlat.training.checkpoint import Checkpoint
from mlat.training.fine_tuning import fine_tune_classifier, fit_head, warm_start_head
from mlat.training.label_embeddings import compute_wordnet_vectors, read_glove_vectors
from mlat.training.recipes import Recipe
from mlat.training.seeding import use_seed
from mlat.training.splits import append_abstract_ground_truth, check_training_data
from mlat.training.trainer import Trainer, choose_training_precision
from mlat.typing import GroundTruth, PathLike

logger = logging.getLogger(__name__)


def train(
    *,
    output: PathLike = DEFAULT_MODEL,
    force: bool = False,
    watch: Watcher | None = None,
    distributed: DistributedContext = SINGLE_PROCESS,
    **options: Any,
) -> TorchModel:
    """Train and save a model. Repeating an interrupted call resumes from its checkpoint.

    Args:
        output: The model file to write.
        force: Whether to overwrite `output`.
        watch: Receives notes and progress.
        distributed: The process group, under torchrun.
        **options: The fields of `TrainingConfig`, such as `data`, `epochs` and `adversarial`.
    """
    with start_training_job(options, output, watch, distributed, force=force) as job:
        return _train_model(job)


def _create_graph_head(
    width: int, card: ModelCard, graph: Graph | None, ground_truth: GroundTruth, glove: Path | None
) -> GraphHead:
    if glove:
        vectors = read_glove_vectors(glove, card.outputs)
    else:
        vectors = compute_wordnet_vectors(card.outputs, graph)
    logger.info(f"Label vectors: {vectors.shape[1]} dimensions, from {glove or 'WordNet'}.")
    adjacency = compute_label_adjacency(torch.from_numpy(ground_truth > 0))
    return GraphHead(width, torch.from_numpy(vectors), adjacency)


def _create_card(
    job: TrainingJob, recipe: Recipe, data: MultiLabelDataset, graph: Graph | None
) -> ModelCard:
    from mlat.models.backbones import get_default_preprocessing  # Importing timm takes seconds.

    config = job.config
    size, mean, std = get_default_preprocessing(recipe.backbone)
    size = recipe.size or size
    preprocessing = override_preprocessing(DEFAULT_PREPROCESSING, size, config.preprocessing)
    if preprocessing.value_range != DEFAULT_PREPROCESSING.value_range:
        # The backbone's `mean` and `std` assume values from 0 to 1.
        mean, std = (0.0,) * 3, (1.0,) * 3
    abstract = tuple(graph.abstract) if graph else ()
    return ModelCard(
        arch=config.arch,
        backbone=recipe.backbone,
        labels=data.labels,
        size=size,
        mean=mean,
        std=std,
        preprocessing=preprocessing,
        patch_tokens_only=ARCHITECTURES[config.arch].pooling != "native",
        thresholds=(0.5,) * (len(data.labels) + len(abstract)),
        abstract=abstract,
        graph=graph.to_json() if graph else None,
        data=serialize_sources(config.data, job.output),
    )


def _fit_classifier(
    job: TrainingJob,
    trainer: Trainer,
    classifier: Classifier,
    data: MultiLabelDataset,
    card: ModelCard,
    recipe: Recipe,
    checkpoint: Checkpoint,
) -> dict[str, Any]:
    """Train in the mode that `recipe` and `job.settings` select, and return the history."""
    if recipe.frozen:
        shards = job.shard_splits(data, card)
        return fit_head(trainer, classifier, classifier.head, shards, recipe, checkpoint)
    splits = job.cache_splits(data, card)
    if not job.settings:
        return fine_tune_classifier(trainer, classifier, splits, recipe, checkpoint)
    if recipe.warm_start:
        warm_start_head(trainer, classifier, splits, recipe, checkpoint)
    adversarial_trainer = job.create_adversarial_trainer(trainer)
    return harden_network(adversarial_trainer, classifier, *splits, recipe, checkpoint)


def _train_model(job: TrainingJob) -> TorchModel:
    config, settings, device = job.config, job.settings, job.device
    arch = get_choice("arch", config.arch, ARCHITECTURES)
    if config.glove and not arch.label_graph:
        raise MlatError(f'`glove` is for `arch="ml-gcn"`; {config.arch} uses no label vectors.')
    choose_precision(config.precision, device)  # Reject an invalid name before reading the data.
    check_path_writable(job.output, force=job.force)
    graph = read_graph(config.graph) if config.graph else None
    data = open_sources(config.data)
    recipe = config.resolve_recipe(data)
    ground_truth = append_abstract_ground_truth(data.ground_truth, data.labels, graph)
    outputs = (*data.labels, *(graph.abstract if graph else ()))
    check_training_data(data, ground_truth, outputs, job.distributed)
    card = _create_card(job, recipe, data, graph)
    precision = choose_training_precision(config.precision, device, card.size)
    inputs = {
        "data": compute_data_fingerprint(data, ["train", "val"]),
        "graph": compute_digest(card.graph),
    }
    if config.glove and config.glove.is_file():
        inputs["glove"] = compute_file_digest(config.glove)
    identity = [serialize_card(card), asdict(recipe), inputs, config.seed, precision]
    against = ""
    if settings:
        identity.append(asdict(settings))
        against = f", against {format_budget({'norm': settings.norm, 'eps': settings.eps})}"
    checkpoint = job.create_checkpoint(compute_digest(*identity))
    trainer = job.create_trainer(ground_truth, precision, resolve_name(arch.loss))
    initialization = "pretrained" if recipe.pretrained else "random"
    logger.info(
        f"Training {config.arch} on {recipe.backbone} ({initialization} weights, {precision}) with "
        f"{len(data.splits['train']):,} images of {data.name}{against}."
    )
    with job.lock_output(), use_seed(config.seed, device):
        classifier = create_classifier(card, pretrained=recipe.pretrained)
        if arch.label_graph:
            assert isinstance(classifier.head, nn.Linear)
            train_ground_truth = ground_truth[data.splits["train"]]
            width = classifier.head.in_features
            classifier.head = _create_graph_head(
                width, card, graph, train_ground_truth, config.glove
            )
        classifier.to(device)
        history = _fit_classifier(job, trainer, classifier, data, card, recipe, checkpoint)
        if isinstance(classifier.head, GraphHead):
            classifier.head = classifier.head.fold_to_linear()
            history["label_vectors"] = config.glove.name if config.glove else "WordNet"
        card = replace(card, training={"recipe": config.recipe, **asdict(recipe), **history})
        tunes_thresholds = config.tune_thresholds or arch.tuned_thresholds or settings is not None
        tuning_ground_truth = ground_truth if tunes_thresholds else None
        return job.save_model(card, classifier, data, tuning_ground_truth, checkpoint, inputs)
