"""The attacks of a training step. They compute no weight gradient and evaluate no candidate."""

from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from mlat.attacks.norms import LINF, Norm
from mlat.gradients.base import linearize_function

PGD_DISTANCE_FACTOR = 2.5  # The steps' total length, as a multiple of eps.

# From logits to the gradient of the attack's objective with respect to them. Both are (N, K).
ObjectiveGradient = Callable[[Tensor], Tensor]


def compute_error_signs(ground_truth: Tensor) -> Tensor:
    """Return the direction of an error in each logit: -1 if present, +1 if absent, 0 if ignored."""
    return (ground_truth == 0).float() - (ground_truth > 0).float()


def sample_label_signs(ground_truth: Tensor) -> Tensor:
    """Return `compute_error_signs` with one label left per image, present or absent at even odds.

    An image that has labels of only one kind gets one of those.
    """
    signs = compute_error_signs(ground_truth)
    preferred_signs = (torch.rand_like(signs[:, :1]) - 0.5).sign()
    keys = torch.rand_like(signs) + signs.abs() + (signs == preferred_signs)
    return signs * torch.zeros_like(signs).scatter_(1, keys.argmax(1, keepdim=True), 1)


@dataclass(frozen=True)
class TrainingAttack:
    """Attacks on a live network. Images are (N, C, H, W) in [0, 1], best with channels last."""

    compute_logits: Callable[[Tensor], Tensor]
    norm: Norm
    eps: float

    def _sample_noise(self, vectors: Tensor) -> Tensor:
        """Return points of the unit ball, on the device. In L2, its volume lies at the surface."""
        if self.norm is LINF:
            return torch.empty_like(vectors).uniform_(-1, 1)
        return self.norm.normalize(torch.randn_like(vectors))

    def _compute_direction(
        self, vectors: Tensor, images: Tensor, objective_gradient: ObjectiveGradient
    ) -> Tensor:
        logits, vjp = linearize_function(self.compute_logits, _unflatten(vectors, images))
        gradient = _flatten(vjp(objective_gradient(logits)))
        return self.norm.compute_steepest_direction(gradient.nan_to_num(0, 0, 0))

    def run_n_fgsm(
        self, images: Tensor, objective_gradient: ObjectiveGradient, noise_factor: float = 2
    ) -> Tensor:
        """De Jorge et al., "Make Some Noise" (2022): noise, one step of eps, and no projection."""
        noisy = _flatten(images)
        if noise_factor:
            noisy = noisy.add(self._sample_noise(noisy), alpha=noise_factor * self.eps).clamp_(0, 1)
        direction = self._compute_direction(noisy, images, objective_gradient)
        return _unflatten(noisy.add(direction, alpha=self.eps).clamp_(0, 1), images)

    def run_pgd(
        self, images: Tensor, objective_gradient: ObjectiveGradient, step_count: int
    ) -> Tensor:
        """Madry et al., "Towards Deep Learning Models Resistant to Adversarial Attacks" (2018)."""
        clean = _flatten(images)
        bounds = (self.eps, -clean, 1 - clean)
        step_size = PGD_DISTANCE_FACTOR * self.eps / step_count
        delta = self.norm.project_onto_ball(self.eps * self._sample_noise(clean), *bounds)
        for _ in range(step_count):
            direction = self._compute_direction(clean + delta, images, objective_gradient)
            delta = self.norm.project_onto_ball(delta.add_(direction, alpha=step_size), *bounds)
        return _unflatten(clean + delta, images)


def _flatten(images: Tensor) -> Tensor:
    return images.permute(0, 2, 3, 1).flatten(1)  # A view, if channels are last.


def _unflatten(vectors: Tensor, images: Tensor) -> Tensor:
    _, channel_count, height, width = images.shape
    return vectors.view(-1, height, width, channel_count).permute(0, 3, 1, 2)
