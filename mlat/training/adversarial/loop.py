"""The adversarial training loop, which keeps the best robust epoch and recovers from a collapse."""

import logging
import math
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from mlat.models.classifier import Classifier
from mlat.training.adversarial import collapse, validation
from mlat.training.adversarial.distillation import create_teacher
from mlat.training.adversarial.formatting import format_validation_scores
from mlat.training.adversarial.recipes import PGD_STEP_COUNT
from mlat.training.adversarial.trainer import AdversarialTrainer
from mlat.training.adversarial.tuning import choose_reduced_size, is_batch_normalized
from mlat.training.checkpoint import Checkpoint, log_resumption
from mlat.training.datasets import BatchSource
from mlat.training.optimization import create_optimizer
from mlat.training.recipes import Recipe
from mlat.training.trainer import check_finite_loss, copy_weights, find_best_epoch

logger = logging.getLogger(__name__)

# With no BatchNorm to restore the scale of its activations, a body diverges at the full rate.
UNNORMALIZED_BACKBONE_RATE = 0.05


@dataclass
class _State:
    """The progress that a checkpoint stores beside the network and the optimizer.

    Attributes:
        step: The finished steps of the current epoch.
        history: The validation figures of each finished epoch.
        best: The weights of the best epoch that is not collapsed.
        rollback: The `epoch`, `step` and `weights` of the last collapse check that passed.
        collapse: The `epoch` and `step` at which a collapse was detected.
    """

    step: int = 0
    history: list[dict[str, Any]] = field(default_factory=list)
    best: dict[str, Tensor] | None = None
    rollback: dict[str, Any] | None = None
    collapse: dict[str, int] | None = None

    def find_best_epoch(self) -> int:
        scores = [-1.0 if item["is_collapsed"] else item["robust_map"] for item in self.history]
        return find_best_epoch([item["robust_loss"] for item in self.history], scores)


@dataclass
class _Job:
    """One call of `harden_network`. Its epoch is the length of `state.history`."""

    trainer: AdversarialTrainer
    network: Classifier
    optimizer: torch.optim.Optimizer
    train: BatchSource
    val: BatchSource
    recipe: Recipe
    checkpoint: Checkpoint
    state: _State

    def run_epochs(self) -> None:
        state = self.state
        if state.collapse:
            self.trainer = self.trainer.switch_to_pgd()
        elif state.rollback is None:
            self._save_rollback(0, 0)
        while len(state.history) < self.recipe.epochs:
            self._run_epoch(len(state.history))
            self.checkpoint.save_state(vars(state), self.network, self.optimizer)

    def _run_epoch(self, epoch: int) -> None:
        """Finish and validate `epoch`, unless a collapse rolls the state back."""
        trainer, state, recipe = self.trainer, self.state, self.recipe
        image_counts = trainer.distributed.all_gather_objects(len(self.train.rows))
        batch_size = trainer.get_local_batch_size(recipe)
        step_count = math.ceil(max(image_counts) / batch_size)
        title = f"Epoch {epoch + 1}/{recipe.epochs}"
        remaining_images = max(0, len(self.train.rows) - state.step * batch_size)
        with trainer.watch.task(title, remaining_images) as advance:
            for image_count in trainer.train_epoch(
                self.network, self.optimizer, self.train, recipe, epoch, state.step
            ):
                state.step += 1
                advance(image_count)
                if state.step % collapse.CHECK_INTERVAL_STEPS == 0:
                    progress = (epoch + state.step / step_count) / recipe.epochs
                    has_passed = self._run_collapse_check(progress, epoch, state.step)
                    if not has_passed and self._roll_back(progress):
                        return
                if self.checkpoint.is_due:
                    self.checkpoint.save_state(vars(state), self.network, self.optimizer)
        progress = (epoch + 1) / recipe.epochs
        has_passed = self._run_collapse_check(progress, epoch + 1, 0)
        if not has_passed and self._roll_back(progress):
            return
        pair_count = validation.choose_pair_count(sum(image_counts))
        scores = trainer.validate_robustness(self.network, self.val, recipe, pair_count)
        check_finite_loss(scores["robust_loss"], epoch, recipe)
        state.history.append(scores | {"is_collapsed": not has_passed})
        state.step = 0
        if has_passed and state.find_best_epoch() == epoch:
            state.best = copy_weights(self.network)
        logger.info(f"{title}: {format_validation_scores(scores)}")

    def _save_rollback(self, epoch: int, step: int) -> None:
        self.state.rollback = {"epoch": epoch, "step": step, "weights": copy_weights(self.network)}

    def _run_collapse_check(self, progress: float, epoch: int, step: int) -> bool:
        """Return whether the network passes, and if so make `step` of `epoch` the rollback."""
        recipe = self.trainer.settings.recipe
        if recipe.attack_step_count > 1 or recipe.clean_weight == 1:  # No one-step attack counts.
            return True
        if self.trainer.detect_collapse(self.network, self.val, self.recipe, progress):
            return False
        self._save_rollback(epoch, step)
        return True

    def _roll_back(self, progress: float) -> bool:
        """Restore the last weights that passed and switch to PGD. Return whether it did so."""
        # A fragile network fails the check too, until it has adapted to the growing budget.
        if progress <= self.trainer.settings.recipe.ramp_fraction:
            return False
        state = self.state
        rollback = state.rollback
        assert rollback is not None
        state.collapse = {"epoch": len(state.history) + 1, "step": state.step}
        logger.warning(
            f"One-step training collapsed by step {state.step} of epoch {len(state.history) + 1}. "
            f"Repeating from step {rollback['step'] + 1} of epoch {rollback['epoch'] + 1} "
            f"with {PGD_STEP_COUNT} attack steps, which is slower."
        )
        self.network.load_state_dict(rollback["weights"])
        self.optimizer.state.clear()  # Its momentum points toward the collapse.
        del state.history[rollback["epoch"] :]
        state.step = rollback["step"]
        state.rollback = None
        self.trainer = self.trainer.switch_to_pgd()
        return True


def _warn_if_not_robust(trainer: AdversarialTrainer, val: BatchSource, robust_map: float) -> None:
    rows = np.concatenate(trainer.distributed.all_gather_objects(val.rows))
    constant_logits = np.zeros((len(rows), trainer.ground_truth.shape[1]), np.float32)
    _, chance_map = trainer.score_logits(rows, constant_logits)
    if chance_map and robust_map <= chance_map:  # An undefined mAP is 0.
        logger.warning(
            f"The model is not robust at this budget: about {robust_map:.3f} robust mAP, against "
            f"{chance_map:.3f} by chance. Try more `epochs`, more images or a lower `adversarial`."
        )


def harden_network(
    trainer: AdversarialTrainer,
    network: Classifier,
    train: BatchSource,
    val: BatchSource,
    recipe: Recipe,
    checkpoint: Checkpoint,
) -> dict[str, Any]:
    """Train `network`, restore the epoch with the best robust mAP, and return the history.

    The history includes the `backbone_rate` that was used. Resumes from `checkpoint` if it exists.
    """
    # The teacher needs the starting weights, so this precedes the restoring of a checkpoint.
    if recipe.pretrained:
        adversarial_recipe = trainer.settings.recipe
        if adversarial_recipe.distillation_weight:
            teacher = create_teacher(trainer, network, train, checkpoint.path.parent)
            trainer = replace(trainer, teacher=teacher)
        if adversarial_recipe.reduced_size_fraction:
            _, pixels = next(train.iterate_batches(np.arange(len(train.rows)), 1))
            trainer = replace(trainer, reduced_size=choose_reduced_size(network, pixels.shape[1:]))
        if not is_batch_normalized(network):
            recipe = replace(recipe, backbone_rate=UNNORMALIZED_BACKBONE_RATE)
    network.requires_grad_(True).to(memory_format=torch.channels_last)
    optimizer = create_optimizer(network, recipe)
    state = _State()
    if checkpoint.has_file():
        state = _State(**checkpoint.restore_state(network, optimizer))
        log_resumption(len(state.history), state.step)
    job = _Job(trainer, network, optimizer, train, val, recipe, checkpoint, state)
    job.run_epochs()
    assert state.best is not None  # The last epoch passed its check, or used PGD.
    network.load_state_dict(state.best)
    best_epoch = state.find_best_epoch()
    _warn_if_not_robust(trainer, val, state.history[best_epoch]["robust_map"])
    return {
        "best_epoch": best_epoch + 1,
        "epochs_run": len(state.history),
        "val_map": state.history[best_epoch]["map"],
        "backbone_rate": recipe.backbone_rate,
        "adversarial": {
            "eps": trainer.settings.eps,
            "norm": trainer.settings.norm,
            "clean_weight": trainer.settings.recipe.clean_weight,
            "val_robust_map": state.history[best_epoch]["robust_map"],
            "collapse": state.collapse,
            "history": state.history,
        },
    }
