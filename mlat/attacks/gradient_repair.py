"""Decide whether a model's own gradient, a straight-through one or none can guide an attack."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from mlat.attacks.context import Batch
from mlat.attacks.gradient_check import GradientCheck
from mlat.errors import MlatError, is_out_of_memory
from mlat.gradients.autograd import AutogradBackend
from mlat.gradients.straight_through import StraightThrough
from mlat.models.base import DifferentiableModel, Model, is_differentiable
from mlat.models.classifier import Classifier
from mlat.models.randomness import SeededModule
from mlat.runtime.executor import raise_if_cancelled
from mlat.runtime.precision import disable_reduced_precision

logger = logging.getLogger(__name__)

MAX_TESTED_OUTPUT_COUNT = 8
# Long enough to cross the steps of a quantizer.
APPROXIMATE_STEP_SIZES = (2 / 255, 8 / 255, 32 / 255)
RANDOM_DIRECTION_COUNT = 3
# The smallest change along the gradient's sign, in root mean squares of those along random signs.
MIN_ADVANTAGE = 4.0


class ApproximateGradientCheck(GradientCheck):
    """Tests a gradient's direction only: a straight-through one has no exact magnitude."""

    def find_useless_gradients(
        self, images: Tensor, seeds: Sequence[int], output_indices: Tensor
    ) -> Tensor:
        """A useful gradient's sign raises the output far more than random signs change it."""
        is_useless = torch.ones(len(images), dtype=torch.bool, device=self._device)
        if not len(images):
            return is_useless
        gradient = self._compute_gradient(images, output_indices).nan_to_num(0, 0, 0)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        directions = [gradient.sign().float()] + [
            torch.stack([torch.randn(images.shape[1:], generator=item) for item in generators])
            .sign()
            .to(self._device)
            for _ in range(RANDOM_DIRECTION_COUNT)
        ]
        for step_size in APPROXIMATE_STEP_SIZES:
            if not len(rows := is_useless.nonzero()[:, 0]):
                break
            raise_if_cancelled()
            arguments = images[rows], output_indices[rows], gradient[rows]
            (_, measured, rounding_error), *others = (
                self._compute_changes(*arguments, step_size * item[rows]) for item in directions
            )
            noise = torch.stack([change for _, change, _ in others]).square().mean(0).sqrt()
            is_useless[rows] = ~(measured > MIN_ADVANTAGE * noise + rounding_error)
        return is_useless


@dataclass(frozen=True)
class GradientSource:
    """A gradient of a model, and the check of failures. `repair` is None for its own."""

    check: GradientCheck
    repair: nn.Module | None = None


def create_no_gradient_error(method: str, model: Model, *, is_attacked: bool) -> MlatError:
    """Return the error for a `model` without a gradient. It is a surrogate unless `is_attacked`."""
    message = f"{method} needs gradients, and {model.name} has none."
    if not is_attacked:
        return MlatError(message)
    alternatives = ['`method="auto"`'] if method != "auto" else []
    alternatives.append('`method="query"`')
    if is_differentiable(model):
        alternatives.append("`straight_through=True`")
    return MlatError(f"{message} Use {' or '.join(alternatives)}.")


def _create_repair(module: nn.Module, *, skips_preprocessing: bool) -> nn.Module:
    if isinstance(module, Classifier) and isinstance(seeded := module.body, SeededModule):
        inner = StraightThrough(seeded.module, skips_preprocessing=skips_preprocessing)
        return SeededModule(inner, seeded.generators, shares_draw=seeded.shares_draw)
    return StraightThrough(module, skips_preprocessing=skips_preprocessing)


class GradientSelector:
    """Tests the gradients of `model` on the first image of a job, each at most once."""

    def __init__(self, model: DifferentiableModel, first_image: Batch) -> None:
        self._model = model
        self._image = first_image.clean[:1].to(model.device) / 255
        self._seed = first_image.seeds[0]
        self._own = GradientSource(GradientCheck(model))
        logits = first_image.clean_logits[0].cpu().numpy()
        order = np.argsort(-logits, kind="stable")
        order = order[~np.isin(order, model.constant_outputs)]
        # From the highest logit to the lowest, at even intervals.
        self._outputs = order[:: max(1, -(-len(order) // MAX_TESTED_OUTPUT_COUNT))].tolist()

    def _count_useless_gradients(self, source: GradientSource, outputs: list[int]) -> int | None:
        """Return how many of `outputs` have a useless gradient, or None if there is no gradient."""
        device = self._model.device
        try:
            return sum(
                int(
                    source.check.find_useless_gradients(
                        self._image, [self._seed + output], torch.tensor([output], device=device)
                    )
                )
                for output in outputs
            )
        except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
            if is_out_of_memory(error):
                raise
            return None

    def _has_hidden_step(self) -> bool:
        repair = _create_repair(self._model.module, skips_preprocessing=False)
        try:
            with torch.enable_grad(), disable_reduced_precision(self._model.device):
                repair(self._image.clone().requires_grad_())
        except Exception:  # The user's code may raise any exception type.
            return True  # The full test then decides.
        return any(getattr(item, "has_found_step", False) for item in repair.modules())

    @cached_property
    def _has_own_gradient(self) -> bool:
        if self._model.capabilities.has_static_graph:
            return True
        try:
            with disable_reduced_precision(self._model.device):
                logits, vjp = AutogradBackend(self._model.module).linearize(self._image)
                vjp(torch.ones_like(logits))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            return False
        return True

    @cached_property
    def _own_useless_count(self) -> int | None:
        if (
            self._count_useless_gradients(self._own, self._outputs[:1]) == 0
            and not self._has_hidden_step()
        ):
            return 0
        return self._count_useless_gradients(self._own, self._outputs)

    @cached_property
    def _best_repair(self) -> tuple[int, GradientSource] | None:
        """The repair with the fewest useless gradients, and their number."""
        results = []
        for skips_preprocessing in (False, True):
            repair = _create_repair(self._model.module, skips_preprocessing=skips_preprocessing)
            source = GradientSource(ApproximateGradientCheck(self._model, repair), repair)
            if (count := self._count_useless_gradients(source, self._outputs)) is not None:
                results.append((count, source))
            if count == 0:
                break
        return min(results, key=lambda result: result[0], default=None)

    @cached_property
    def _automatic_source(self) -> GradientSource | None:
        if self._model.capabilities.has_static_graph:  # One of mlat's own architectures.
            return self._own
        own_count = self._own_useless_count
        if own_count != 0 and self._best_repair:
            count, source = self._best_repair
            if 2 * count <= len(self._outputs) and (own_count is None or count < own_count):
                logger.info(
                    f"{self._model.name} hides its gradient, so mlat uses a straight-through one."
                )
                return source
        return None if own_count is None else self._own

    def select_source(self, straight_through: bool | None) -> GradientSource | None:
        """Return the gradient that `straight_through` selects, or None if there is none."""
        if straight_through is None:
            return self._automatic_source
        if not straight_through:
            return self._own if self._has_own_gradient else None
        if self._best_repair is None:
            raise MlatError(
                f"`straight_through` found no path from the input of {self._model.name} to its "
                'output. Use `method="query"`.'
            )
        return self._best_repair[1]
