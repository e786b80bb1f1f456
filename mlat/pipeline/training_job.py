"""The steps that `train`, `extend` and `harden` have in common, from the options to saving."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlat.arguments import check_sample_options
from mlat.artifacts.filesystem import check_output_absent, lock_output
from mlat.artifacts.model_file import ModelCard, write_model
from mlat.data.dataset import MultiLabelDataset
from mlat.metrics import tune_thresholds
from mlat.models.classifier import Classifier
from mlat.models.loaders.model_file import create_file_backed_model
from mlat.models.torch_model import TorchModel
from mlat.pipeline.evaluate import predict_split, score_model
from mlat.progress import Watcher, forward_notes
from mlat.runtime.devices import choose_device
from mlat.runtime.distributed import DistributedContext
from mlat.training.adversarial.recipes import AdversarialSettings, choose_validation_limit
from mlat.training.adversarial.trainer import AdversarialTrainer
from mlat.training.checkpoint import Checkpoint
from mlat.training.config import TrainingConfig
from mlat.training.datasets import BatchSource, StreamingDataset, cache_pixels
from mlat.training.losses import compute_bce_loss
from mlat.training.splits import shard_splits
from mlat.training.trainer import Trainer
from mlat.typing import GroundTruth, PathLike


@dataclass(frozen=True)
class TrainingJob:
    """The arguments of one call of a training stage. Plain training has no `settings`."""

    config: TrainingConfig
    settings: AdversarialSettings | None
    output: Path
    force: bool
    device: torch.device
    watch: Watcher
    distributed: DistributedContext

    def lock_output(self) -> AbstractContextManager[None]:
        """Lock `output` against other training jobs. Only rank 0 holds the lock."""
        return nullcontext() if self.distributed.rank else lock_output(self.output, self.output)

    def create_checkpoint(self, job_digest: str) -> Checkpoint:
        return Checkpoint(self.output, job_digest, self.distributed)

    def create_trainer(
        self,
        ground_truth: GroundTruth,
        precision: str,
        loss: Callable[[Tensor, Tensor], Tensor] = compute_bce_loss,
    ) -> Trainer:
        seed = self.config.seed
        return Trainer(
            ground_truth, loss, self.device, precision, seed, self.watch, self.distributed
        )

    def create_adversarial_trainer(self, trainer: Trainer) -> AdversarialTrainer:
        """Return `trainer` with attacks, and with cross-entropy in place of its own loss."""
        assert self.settings
        fields = vars(replace(trainer, loss=compute_bce_loss))
        return AdversarialTrainer(**fields, settings=self.settings)

    def shard_splits(
        self, data: MultiLabelDataset, card: ModelCard
    ) -> tuple[StreamingDataset, StreamingDataset]:
        """Return this process's shards of the training and validation splits."""
        limit = choose_validation_limit(len(data.splits["train"])) if self.settings else None
        return shard_splits(data, card, self.watch, self.distributed, limit)

    def cache_splits(
        self, data: MultiLabelDataset, card: ModelCard
    ) -> tuple[BatchSource, BatchSource]:
        """Return the result of `shard_splits`, decoded once if it fits the cache."""
        train, val = self.shard_splits(data, card)
        return cache_pixels(train, self.output.parent), cache_pixels(val, self.output.parent)

    def save_model(
        self,
        card: ModelCard,
        classifier: Classifier,
        data: MultiLabelDataset,
        tuning_ground_truth: GroundTruth | None,
        checkpoint: Checkpoint,
        inputs: dict[str, str],
    ) -> TorchModel:
        """Score and write the model on rank 0, delete `checkpoint`, and return it on every rank.

        With `tuning_ground_truth` of shape (N, K), first tune the thresholds of the last K outputs.
        The `inputs` digests are stored in the file header.
        """
        model = create_file_backed_model(self.output, card, classifier, self.device)

        def write_final_card() -> ModelCard:
            final = card
            if tuning_ground_truth is not None:
                thresholds = _tune_last_thresholds(model, data, tuning_ground_truth, self.watch)
                final = replace(final, thresholds=thresholds)
            metrics = score_model(replace(model, card=final), data, None, self.watch)
            final = replace(final, metrics=metrics)
            if not self.force:
                check_output_absent(self.output)
            write_model(self.output, final, model.module.state_dict(), self.config.seed, inputs)
            checkpoint.delete_file()
            return final

        return replace(model, card=self.distributed.broadcast_from_rank_zero(write_final_card))


def _tune_last_thresholds(
    model: TorchModel, data: MultiLabelDataset, ground_truth: GroundTruth, watch: Watcher
) -> tuple[float, ...]:
    """Return all thresholds. An output whose column is all ignored keeps its own."""
    thresholds = model.card.thresholds
    fixed_count = len(thresholds) - ground_truth.shape[1]
    rows, logits = predict_split(model, data, "val", watch)
    tuned = tune_thresholds(logits[:, fixed_count:], ground_truth[rows])
    is_known = (ground_truth >= 0).any(0)
    last_thresholds = np.where(is_known, tuned, thresholds[fixed_count:]).tolist()
    return (*thresholds[:fixed_count], *last_thresholds)


@contextmanager
def start_training_job(
    options: Mapping[str, Any],
    output: PathLike,
    watch: Watcher | None,
    distributed: DistributedContext,
    *,
    force: bool,
) -> Iterator[TrainingJob]:
    """Validate `options`, the fields of `TrainingConfig`, and forward notes to `watch`."""
    config = TrainingConfig.from_keywords(**options)
    check_sample_options(None, config.seed)
    settings = config.resolve_adversarial_settings()
    with forward_notes(watch) as watch:
        device = choose_device(config.device)
        yield TrainingJob(config, settings, Path(output), force, device, watch, distributed)
