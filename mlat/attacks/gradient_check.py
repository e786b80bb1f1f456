"""Detect failures that come from a useless gradient, by comparing it with finite differences.

The differences are those of the unmodified float32 model near the clean image, so the result does
not depend on the method's strength.
"""

import copy
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn

from mlat.attacks.context import Batch, Record
from mlat.goals.criteria import DisjunctiveCriterion, TopK
from mlat.gradients.autograd import AutogradBackend
from mlat.gradients.base import GradientBackend, linearize_function
from mlat.models.base import DifferentiableModel
from mlat.models.stochastic_model import get_stochastic_model
from mlat.runtime.batching import BatchPadder
from mlat.runtime.executor import raise_if_cancelled
from mlat.runtime.precision import disable_reduced_precision

# Per-pixel step sizes, tried in order. A true gradient passes at a short one. A straight-through
# gradient of a quantizer passes only at a long one.
STEP_SIZES = (1 / 2048, 1 / 4096, 4 / 255, 16 / 255)
# Moves the base point off ties in max pooling, which flat image regions produce.
JITTER = 1 / 255
# Along the gradient's sign: the largest ratio between the measured and the predicted change.
MAX_CHANGE_RATIO = 4.0
# Along a random direction: the largest error, in standard deviations of the predicted change.
MAX_RANDOM_ERROR = 1.5
RELATIVE_ROUNDING_ERROR = 1e-6
# From this many gradients on, the check is a small fraction of an image's cost and always runs.
MIN_GRADIENTS_FOR_FULL_CHECK = 20
# Per image, of the outputs through which a goal could be met: those screened, and those tested.
MAX_SCREENED_ALTERNATIVE_COUNT = 50
MAX_TESTED_ALTERNATIVE_COUNT = 3


def _select_alternatives(batch: Batch, constant_outputs: Sequence[int]) -> Tensor:
    """Return a mask, (N, outputs), of the alternatives with the highest clean margins."""
    assert isinstance(batch.criterion, DisjunctiveCriterion)
    margins = batch.criterion.compute_alternative_margins(batch.clean_logits)
    margins[:, list(constant_outputs)] = -torch.inf
    indices = margins.topk(min(MAX_SCREENED_ALTERNATIVE_COUNT, margins.shape[1])).indices
    is_alternative = margins.isfinite()
    return is_alternative & torch.zeros_like(is_alternative).scatter_(1, indices, True)


def _find_dominant_outputs(batch: Batch, logits: Tensor, margin_indices: Tensor) -> Tensor:
    """Return, for each image, the output on which its margin `margin_indices` depends most."""
    if isinstance(batch.criterion, TopK):  # It depends equally on the k-th other output.
        return margin_indices
    margins, vjp = linearize_function(batch.criterion.compute_margins, logits)
    return vjp(torch.zeros_like(margins).scatter_(1, margin_indices[:, None], 1)).abs().argmax(1)


class GradientCheck:
    """Decides which failures of one model are masked.

    A test costs more than a one-step attack. For such attacks each output is first screened on the
    run's first image, which depends on neither the batch size nor resumption. `module` gives the
    gradient, and is by default the model's own. A stochastic model is tested on one draw.
    """

    def __init__(self, model: DifferentiableModel, module: nn.Module | None = None) -> None:
        self._model = model
        self._device = model.device
        self._backend: GradientBackend = AutogradBackend(module or model.module)
        stochastic = get_stochastic_model(model)
        compute_logits = stochastic.compute_draw if stochastic else model.compute_logits
        self._compute_logits = partial(BatchPadder().run_padded, compute_logits)
        self._screening_results: dict[tuple[int, int], bool] = {}

    def replace_backend(self, backend: GradientBackend) -> "GradientCheck":
        """Return a check of the gradient of `backend`, this model's in fp32 or int8."""
        check = copy.copy(self)
        check._backend = backend
        return check

    def _compute_distinct_logits(self, images: Tensor) -> Tensor:
        """Evaluate equal adjacent images once. Tests of one image share their random step."""
        is_new = torch.ones(len(images), dtype=torch.bool, device=self._device)
        is_new[1:] = (images[1:] != images[:-1]).flatten(1).any(1)
        return self._compute_logits(images[is_new])[is_new.cumsum(0) - 1]

    def _compute_gradient(self, images: Tensor, output_indices: Tensor) -> Tensor:
        with disable_reduced_precision(self._device):
            logits, vjp = self._backend.linearize(images)
            return vjp(torch.zeros_like(logits).scatter_(1, output_indices[:, None], 1)).double()

    def _compute_changes(
        self, images: Tensor, output_indices: Tensor, gradient: Tensor, step: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the predicted and the measured central difference, and its rounding error."""
        endpoints = [(images + step).clamp(0, 1), (images - step).clamp(0, 1)]
        forward, backward = (
            self._compute_distinct_logits(endpoint).gather(1, output_indices[:, None])[:, 0]
            for endpoint in endpoints
        )
        predicted = (gradient * (endpoints[0] - endpoints[1])).flatten(1).sum(1)
        rounding_error = RELATIVE_ROUNDING_ERROR * (forward.abs() + backward.abs())
        return predicted, forward - backward, rounding_error

    def find_useless_gradients(
        self, images: Tensor, seeds: Sequence[int], output_indices: Tensor
    ) -> Tensor:
        """For each of `images`, (N, C, H, W) in [0, 1], test the gradient of one output.

        A step along the gradient's sign detects a zero, shattered or reversed gradient. A step
        along a random direction detects a partial one, which omits most of the output's dependence
        on the image. A useful gradient passes each test at one or more of `STEP_SIZES`.
        """
        is_aligned = torch.zeros(len(images), dtype=torch.bool, device=self._device)
        is_complete = is_aligned.clone()
        if not len(images):
            return is_aligned
        images = images.clamp(JITTER, 1 - JITTER)
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]

        def sample_noise(rows: Sequence[int]) -> Tensor:
            samples = [torch.rand(images.shape[1:], generator=generators[row]) for row in rows]
            return 2 * torch.stack(samples).to(self._device) - 1

        random_directions = sample_noise(range(len(images))).sign()
        for step_size in STEP_SIZES:
            pending = (~(is_aligned & is_complete)).nonzero()[:, 0]
            if not len(pending):
                break
            raise_if_cancelled()
            origin = images[pending] + JITTER * sample_noise(pending.tolist())
            gradient = self._compute_gradient(origin, output_indices[pending])
            # Every comparison below is false for a non-finite gradient, and the first for zero.
            if len(rows := pending[mask := ~is_aligned[pending]]):
                step = step_size * gradient[mask].nan_to_num(0).sign().float()
                predicted, measured, _ = self._compute_changes(
                    origin[mask], output_indices[rows], gradient[mask], step
                )
                ratio = measured / predicted
                is_aligned[rows] = (ratio > 1 / MAX_CHANGE_RATIO) & (ratio < MAX_CHANGE_RATIO)
            if len(rows := pending[mask := ~is_complete[pending]]):
                step = step_size * random_directions[rows]
                predicted, measured, rounding_error = self._compute_changes(
                    origin[mask], output_indices[rows], gradient[mask], step
                )
                tolerance = MAX_RANDOM_ERROR * 2 * step_size * gradient[mask].flatten(1).norm(dim=1)
                is_complete[rows] = (measured - predicted).abs() < tolerance + rounding_error
        return ~(is_aligned & is_complete)

    def _test_in_batches(
        self, batch: Batch, rows: Tensor, output_indices: Tensor, batch_size: int
    ) -> Tensor:
        """Return which pairs of `rows` of `batch` and `output_indices` have a useless gradient."""
        is_useless = torch.zeros(len(rows), dtype=torch.bool, device=self._device)
        for start in range(0, len(rows), batch_size):
            part = slice(start, start + batch_size)
            indices = rows[part].tolist()
            is_useless[part] = self.find_useless_gradients(
                batch.clean[indices].to(self._device) / 255,
                [batch.seeds[index] for index in indices],
                output_indices[part],
            )
        return is_useless

    def _screen_outputs(
        self, first_image: Batch, output_indices: list[int], batch_size: int
    ) -> Tensor:
        """Return which of `output_indices` have a useless gradient on `first_image`."""
        image_key = hash((first_image.clean.cpu().numpy().tobytes(), first_image.seeds[0]))
        results = self._screening_results
        if pending := sorted({item for item in output_indices if (image_key, item) not in results}):
            outputs = torch.tensor(pending, device=self._device)
            is_useless = self._test_in_batches(
                first_image, torch.zeros_like(outputs), outputs, batch_size
            )
            keys = [(image_key, index) for index in pending]
            results.update(zip(keys, is_useless.tolist(), strict=True))
        decisions = [results[image_key, index] for index in output_indices]
        return torch.tensor(decisions, dtype=torch.bool, device=self._device)

    def _test_alternatives(self, batch: Batch, has_failed: Tensor, first_image: Batch) -> Tensor:
        """Return the rows of `has_failed` in which an alternative output has a useless gradient."""
        batch_size = len(has_failed)
        is_suspect = _select_alternatives(batch, self._model.constant_outputs) & has_failed[:, None]
        screened = is_suspect.any(0).nonzero()[:, 0]
        is_suspect[:, screened] &= self._screen_outputs(first_image, screened.tolist(), batch_size)
        is_suspect &= is_suspect.cumsum(1) <= MAX_TESTED_ALTERNATIVE_COUNT
        rows, outputs = is_suspect.nonzero(as_tuple=True)
        return rows[self._test_in_batches(batch, rows, outputs, batch_size)]

    def find_masked_failures(self, batch: Batch, record: Record, first_image: Batch) -> Tensor:
        """Return which images of `batch` failed on a useless gradient, (N,).

        Two violated margins are tested: the lowest, and the least improved. If any of several
        outputs can meet the goal, those are screened too.
        """
        has_failed = ~record.success & (record.gradient_count > 0)
        if not has_failed.any():
            return has_failed
        is_masked = has_failed & ((record.stalled_count > 0) | record.logits.isnan().any(1))
        margins = batch.criterion.compute_margins(record.logits)
        clean_margins = batch.criterion.compute_margins(batch.clean_logits)
        gains = margins - clean_margins
        is_unflipped = (margins <= 0) & (clean_margins <= 0)
        lowest = margins.argmin(1)
        least_improved = gains.masked_fill(~is_unflipped, torch.inf).argmin(1)
        has_second_margin = is_unflipped.any(1) & (least_improved != lowest)
        margin_indices = torch.stack([lowest, least_improved], 1)
        is_candidate = torch.stack([has_failed, has_failed & has_second_margin], 1)
        rows, columns = (is_candidate & ~is_masked[:, None]).nonzero(as_tuple=True)
        outputs = torch.stack(
            [_find_dominant_outputs(batch, record.logits, item) for item in margin_indices.T], 1
        )[rows, columns]
        needs_test = record.gradient_count[rows] >= MIN_GRADIENTS_FOR_FULL_CHECK
        needs_test |= (is_unflipped & (gains <= 0))[rows, margin_indices[rows, columns]]
        screened = (~needs_test).nonzero()[:, 0]
        batch_size = len(has_failed)  # The attack has just fitted this many images in memory.
        needs_test[screened] = self._screen_outputs(
            first_image, outputs[screened].tolist(), batch_size
        )
        rows = rows[needs_test]
        is_masked[rows[self._test_in_batches(batch, rows, outputs[needs_test], batch_size)]] = True
        # The outputs of mlat's own architectures share a backbone, so none hides a gradient alone.
        has_static_graph = self._model.capabilities.has_static_graph
        if isinstance(batch.criterion, DisjunctiveCriterion) and not has_static_graph:
            is_masked[self._test_alternatives(batch, has_failed & ~is_masked, first_image)] = True
        return is_masked


def find_unresponsive_failures(batch: Batch, record: Record) -> Tensor:
    """Return the failures whose worst margin is NaN, or is still exactly the clean image's."""
    clean, final = (
        batch.criterion.compute_margins(logits).amin(1)
        for logits in (batch.clean_logits, record.logits)
    )
    return ~record.success & ((final == clean) | final.isnan())


def describe_masked_failures(count: int, *, is_query_attack: bool = False) -> str:
    if is_query_attack:
        return (
            f"{count} failed on a score that did not respond (rounded, constant or NaN), "
            "which is no sign of robustness"
        )
    return (
        f"{count} failed on a useless gradient (a zero or non-finite gradient, or one that "
        "finite differences contradict), which is no sign of robustness"
    )
