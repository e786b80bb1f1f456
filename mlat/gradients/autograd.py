"""The backend that differentiates a module as it is."""

from functools import partial

import torch
from torch import Tensor, nn

from mlat.gradients.base import Linearization, linearize_function
from mlat.gradients.smooth_relu import patch_relus
from mlat.runtime.batching import BatchPadder
from mlat.runtime.precision import FORWARD_DTYPES


class AutogradBackend:
    """Uses `module` itself, so it follows weights that change. Low precision is by autocast."""

    name = "autograd"

    def __init__(
        self, module: nn.Module, precision: str = "fp32", *, smooth_relu: bool = False
    ) -> None:
        self.precision = precision
        self._module = module
        self._has_smooth_relu = smooth_relu
        self._padder = BatchPadder()

    def _compute_logits(self, images: Tensor) -> Tensor:
        dtype = FORWARD_DTYPES[self.precision]
        is_reduced = dtype != torch.float32
        # Inside a caller's autocast block, cached casts would outlive an optimizer step.
        with torch.autocast(
            images.device.type, dtype if is_reduced else None, is_reduced, cache_enabled=False
        ):
            # A user's module may call `view`, which needs the default memory format.
            logits: Tensor = self._module(images.contiguous())
        return logits.float()

    def linearize(self, images: Tensor, *, relu_smoothing: float = 0.0) -> Linearization:
        with patch_relus(self._module, relu_smoothing if self._has_smooth_relu else 0.0):
            return linearize_function(
                partial(self._padder.run_padded, self._compute_logits), images
            )
