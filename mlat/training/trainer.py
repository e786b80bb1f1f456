"""The training loop, with validation, best-epoch selection and checkpoints."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from mlat.errors import MlatError
from mlat.metrics import compute_average_precision, compute_optional_mean
from mlat.models.classifier import Classifier
from mlat.progress import Watcher
from mlat.runtime.batching import OutOfMemoryRetry
from mlat.runtime.distributed import SINGLE_PROCESS, DistributedContext
from mlat.runtime.precision import choose_precision
from mlat.training.augmentation import augment_images
from mlat.training.checkpoint import Checkpoint, log_resumption
from mlat.training.datasets import BatchSource
from mlat.training.optimization import compute_learning_rate, create_optimizer, set_learning_rate
from mlat.training.recipes import Recipe
from mlat.training.seeding import use_seed
from mlat.typing import Array, FloatArray, GroundTruth, Rows

logger = logging.getLogger(__name__)

MAX_FP32_SIDE = 32


def choose_training_precision(name: str, device: torch.device, size: tuple[int, int]) -> str:
    """Return fp32 or bf16 for weight gradients on images of `size`."""
    # oneDNN's bf16 weight gradient is incorrect for a strided layer on a feature map of width 1.
    if name == "auto" and device.type == "cpu" and min(size) <= MAX_FP32_SIDE:
        return "fp32"
    return choose_precision(name, device)


@contextmanager
def _explain_batch_norm_error() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        if "more than 1 value per channel" not in str(error):
            raise
        raise MlatError(
            "At this `size`, the backbone's BatchNorm needs at least 2 images per step and "
            "process. Raise `batch_size` or `size`."
        ) from error


@dataclass(frozen=True)
class Trainer:
    """Fits a whole classifier on pixels, or a head on features.

    Under torchrun, every process trains on one shard, and the gradients are averaged.
    """

    ground_truth: GroundTruth
    loss: Callable[[Tensor, Tensor], Tensor]
    device: torch.device
    precision: str
    seed: int
    watch: Watcher
    distributed: DistributedContext = SINGLE_PROCESS
    retry: OutOfMemoryRetry = field(default_factory=OutOfMemoryRetry)

    def get_local_batch_size(self, recipe: Recipe) -> int:
        return math.ceil(recipe.batch_size / self.distributed.world_size)

    def _prepare_inputs(self, network: nn.Module, inputs: Array, *, augment: bool) -> Tensor:
        """Move `inputs` to the device. A classifier's uint8 pixels become floats in [0, 1]."""
        batch = torch.from_numpy(inputs).to(self.device)
        if not isinstance(network, Classifier):
            return batch
        batch = augment_images(batch) if augment else batch
        return batch.contiguous(memory_format=torch.channels_last) / 255

    def _extract_features(self, network: Classifier, images: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.precision == "bf16"):
            return network.extract_features(images).float()

    def _compute_logits(self, network: nn.Module, batch: Tensor, dropout: float = 0.0) -> Tensor:
        if isinstance(network, Classifier):
            batch, network = self._extract_features(network, batch), network.head
        logits: Tensor = network(F.dropout(batch.float(), dropout))
        return logits

    def _get_ground_truth(self, rows: Array) -> Tensor:
        return torch.from_numpy(self.ground_truth[rows]).to(self.device)

    def _set_training_mode(self, network: nn.Module, recipe: Recipe) -> None:
        network.train(not recipe.warm_start)

    def _compute_loss(
        self,
        network: nn.Module,
        recipe: Recipe,
        batch: Tensor,
        rows: Rows,
        progress: float,
    ) -> Tensor:
        """Return the mean loss of `batch`, after the fraction `progress` of the training."""
        logits = self._compute_logits(network, batch, recipe.dropout)
        return self.loss(logits, self._get_ground_truth(rows))

    def _accumulate_gradients(
        self,
        network: nn.Module,
        recipe: Recipe,
        rows: Array,
        inputs: Array,
        progress: float,
        chunks: list[slice],
    ) -> Tensor:
        """Backpropagate one batch in `chunks`, and return the mean loss."""
        network.zero_grad()
        total_loss = torch.zeros((), device=self.device)
        for chunk in chunks:
            batch = self._prepare_inputs(network, inputs[chunk], augment=recipe.augment)
            with _explain_batch_norm_error():
                loss = self._compute_loss(network, recipe, batch, rows[chunk], progress)
            loss = loss * (len(rows[chunk]) / len(rows))
            loss.backward()
            total_loss += loss.detach()
        return total_loss

    def train_epoch(
        self,
        network: nn.Module,
        optimizer: torch.optim.Optimizer,
        dataset: BatchSource,
        recipe: Recipe,
        epoch: int,
        start_step: int,
    ) -> Iterator[int]:
        """Run the steps of `epoch` after the first `start_step`, and yield their image counts."""
        batch_size = self.get_local_batch_size(recipe)
        image_count = max(self.distributed.all_gather_objects(len(dataset.rows)))
        if image_count % batch_size == 1 and image_count > 1:
            image_count -= 1  # BatchNorm requires more than one sample per batch.
        step_count = math.ceil(image_count / batch_size)
        # Per-epoch and per-step seeds make a resumed run identical to an uninterrupted one.
        with use_seed(hash((self.seed, epoch)), self.device):
            order = np.resize(torch.randperm(len(dataset.rows)).numpy(), image_count)
        # A shard with unreadable images repeats, so that all ranks run `step_count` steps.
        pass_count = step_count if self.distributed.world_size > 1 else 1
        stream = chain.from_iterable(
            dataset.iterate_batches(order, batch_size) for _ in range(pass_count)
        )
        self._set_training_mode(network, recipe)
        for step, (rows, inputs) in islice(enumerate(stream), start_step, step_count):
            elapsed_epochs = epoch + (step * batch_size + len(rows) / 2) / image_count
            set_learning_rate(optimizer, compute_learning_rate(recipe, elapsed_epochs))
            progress = elapsed_epochs / recipe.epochs
            with use_seed(hash((self.seed, epoch, step, self.distributed.rank)), self.device):
                loss = self.retry(
                    partial(self._accumulate_gradients, network, recipe, rows, inputs, progress),
                    len(rows),
                )
            gradients = (
                parameter.grad for parameter in network.parameters() if parameter.grad is not None
            )
            statistics = (buffer for name, buffer in network.named_buffers() if "running_" in name)
            self.distributed.all_reduce_mean(chain([loss], gradients, statistics))
            check_finite_loss(loss.item(), epoch, recipe)
            if recipe.clip:
                nn.utils.clip_grad_norm_(network.parameters(), recipe.clip)
            optimizer.step()
            yield len(rows)

    @torch.no_grad()
    def _predict_split(
        self, network: nn.Module, val: BatchSource, recipe: Recipe
    ) -> tuple[Rows, FloatArray]:
        """Return the rows and the logits of the validation shards of all processes."""

        def predict_logits(inputs: Array, chunks: list[slice]) -> Tensor:
            tensors = (
                self._prepare_inputs(network, inputs[chunk], augment=False) for chunk in chunks
            )
            return torch.cat([self._compute_logits(network, batch) for batch in tensors]).cpu()

        network.eval()
        local_results = [
            (rows, self.retry(partial(predict_logits, inputs), len(rows)))
            for rows, inputs in val.iterate_batches(
                np.arange(len(val.rows)), self.get_local_batch_size(recipe)
            )
        ]
        results = list(chain.from_iterable(self.distributed.all_gather_objects(local_results)))
        rows = np.concatenate([rows for rows, _ in results])
        return rows, torch.cat([logits for _, logits in results]).numpy()

    def score_logits(self, rows: Rows, logits: FloatArray) -> tuple[float, float]:
        """Return the loss and the mAP of the `logits` of `rows`."""
        ground_truth = self.ground_truth[rows]
        columns = zip(logits.T, ground_truth.T, strict=True)
        score = compute_optional_mean([compute_average_precision(*column) for column in columns])
        loss = self.loss(torch.from_numpy(logits), torch.from_numpy(ground_truth))
        return loss.item(), score or 0.0

    def fit_network(
        self,
        network: nn.Module,
        train: BatchSource,
        val: BatchSource,
        recipe: Recipe,
        checkpoint: Checkpoint | None = None,
    ) -> dict[str, Any]:
        """Train `network`, and restore the epoch with the best validation mAP.

        Resumes from `checkpoint` if it exists. Returns `best_epoch`, `epochs_run` and `val_map`.
        """
        optimizer = create_optimizer(network, recipe)
        state: dict[str, Any] = {"losses": [], "scores": [], "best": None, "step": 0}
        if checkpoint and checkpoint.has_file():
            state = checkpoint.restore_state(network, optimizer)
            log_resumption(len(state["losses"]), state["step"])

        losses = state["losses"]
        scores = state["scores"]
        log_prefix = "Head epoch" if recipe.frozen else "Epoch"
        log_interval = math.ceil(recipe.epochs / 5) if recipe.frozen else 1
        start_epoch = len(losses)
        batch_size = self.get_local_batch_size(recipe)
        finished_images = start_epoch * len(train.rows) + state["step"] * batch_size
        remaining_images = recipe.epochs * len(train.rows) - finished_images
        with self.watch.task("Training", remaining_images) as advance:
            for epoch in range(start_epoch, recipe.epochs):
                if recipe.patience and losses and epoch - np.argmin(losses) > recipe.patience:
                    break
                start_step = state["step"]
                for image_count in self.train_epoch(
                    network, optimizer, train, recipe, epoch, start_step
                ):
                    state["step"] += 1
                    advance(image_count)
                    if checkpoint and checkpoint.is_due:
                        checkpoint.save_state(state, network, optimizer)
                loss, score = self.score_logits(*self._predict_split(network, val, recipe))
                check_finite_loss(loss, epoch, recipe)
                losses.append(loss)
                scores.append(score)
                if find_best_epoch(losses, scores) == epoch:
                    state["best"] = copy_weights(network)
                state["step"] = 0
                if checkpoint:
                    checkpoint.save_state(state, network, optimizer)
                if (epoch + 1) % log_interval == 0:
                    logger.info(
                        f"{log_prefix} {epoch + 1}/{recipe.epochs}:"
                        f" validation loss {losses[-1]:.4f}, mAP {score:.3f}"
                    )
        network.load_state_dict(state["best"])
        best_epoch = find_best_epoch(losses, scores)
        return {
            "best_epoch": best_epoch + 1,
            "epochs_run": len(losses),
            "val_map": scores[best_epoch],
        }


def copy_weights(network: nn.Module) -> dict[str, Tensor]:
    return {name: tensor.to("cpu", copy=True) for name, tensor in network.state_dict().items()}


def find_best_epoch(losses: list[float], scores: list[float]) -> int:
    # mAP saturates on easy or small datasets, so the loss breaks ties.
    return max(range(len(scores)), key=lambda epoch: (round(scores[epoch], 3), -losses[epoch]))


def check_finite_loss(loss: float, epoch: int, recipe: Recipe) -> None:
    if not math.isfinite(loss):
        raise MlatError(
            f"The loss became {loss} in epoch {epoch + 1}, so no model was saved. "
            f"Try a `learning_rate` below {recipe.learning_rate:g}, or "
            '`precision="fp32"`.'
        )
