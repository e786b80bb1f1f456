"""Select the fastest backend whose gradient agrees with the model's own."""

import logging
from collections.abc import Iterator
from itertools import product

import torch
from torch import Tensor, nn

from mlat.errors import MlatError, create_unknown_error, get_first_line, is_out_of_memory
from mlat.gradients.autograd import AutogradBackend
from mlat.gradients.base import GradientBackend
from mlat.gradients.names import BACKEND_NAMES
from mlat.models.base import ModelCapabilities
from mlat.models.classifier import Classifier
from mlat.runtime.precision import disable_reduced_precision

logger = logging.getLogger(__name__)

# In bf16 a few ReLUs switch, which lowers a deep network's cosine by 0.1 to 0.3 and does not
# weaken an attack. An incorrect rewrite gives about 0.
MIN_GRADIENT_COSINE = {"fp32": 0.99, "int8": 0.99, "bf16": 0.5}
PROBE_NOISE_WEIGHT = 0.02


def _probe_backend(backend: GradientBackend, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the logits, and the gradient of a fixed random combination of them."""
    with disable_reduced_precision(images.device):
        logits, vjp = backend.linearize(images)
        weights = torch.randn(logits.shape, generator=torch.Generator().manual_seed(0))
        return logits, vjp(weights.to(logits)).flatten().double()


def _probe_module(module: nn.Module, images: Tensor) -> tuple[Tensor, Tensor]:
    try:
        return _probe_backend(AutogradBackend(module), images)
    except RuntimeError as error:
        if is_out_of_memory(error):
            raise
        raise MlatError(
            f"The model has no gradient with respect to its input: {get_first_line(error)}. "
            "Remove any no_grad, detach or numpy step from its forward."
        ) from error


def _list_candidates(
    capabilities: ModelCapabilities, requested: str, precision: str
) -> Iterator[tuple[str, str]]:
    """Yield pairs of a backend's name and a precision, the fastest first."""
    if precision == "int8" and (requested == "autograd" or not capabilities.has_static_weights):
        precision = "fp32"  # int8 needs constant weights, which only a frozen copy has.
    precisions = dict.fromkeys([precision, "fp32"])
    if requested != "auto":
        yield from product([requested], precisions if precision == "int8" else [precision])
    elif capabilities.has_static_weights:
        candidates = list(product(("fused", "unfused"), precisions))
        # bf16 saves more time than fusion does, and int8 less.
        yield from sorted(candidates, key=lambda candidate: candidate[1] != "bf16")
        yield "autograd", "fp32"
    else:
        yield from product(["autograd"], precisions)


def _create_backend(
    module: nn.Module,
    capabilities: ModelCapabilities,
    name: str,
    precision: str,
    sample: Tensor,
    *,
    smooth_relu: bool,
) -> GradientBackend:
    if name == "autograd":
        # Patching a module is not thread-safe, and a static model may have several workers.
        may_patch = not capabilities.is_thread_safe
        return AutogradBackend(module, precision, smooth_relu=smooth_relu and may_patch)
    if not (capabilities.has_static_weights and isinstance(module, Classifier)):
        raise MlatError("it needs a frozen model: pass `freeze=True`, or use load_model")

    from mlat.gradients.fused.backend import FusedBackend

    return FusedBackend(
        module, precision, sample.shape[1:], fuse=name == "fused", smooth_relu=smooth_relu
    )


def _check_agreement(
    backend: GradientBackend, sample: Tensor, reference: tuple[Tensor, Tensor]
) -> None:
    expected_logits, expected_gradient = reference
    logits, gradient = _probe_backend(backend, sample)
    cosine = torch.cosine_similarity(expected_gradient, gradient, dim=0, eps=1e-30)
    logit_error = (logits - expected_logits).norm() / expected_logits.norm().clamp_min(1)
    min_cosine = MIN_GRADIENT_COSINE[backend.precision]
    if not (cosine >= min_cosine and logit_error <= 1 - min_cosine):
        raise MlatError(f"its gradient disagrees with the model's (cosine {cosine:.2f})")


def select_backend(
    module: nn.Module,
    capabilities: ModelCapabilities,
    sample: Tensor,
    precision: str,
    name: str = "auto",
    *,
    smooth_relu: bool = False,
) -> GradientBackend:
    """Return a backend that agrees with `module` on `sample`. A fallback is logged as a warning.

    Args:
        module: The module to differentiate, from images in [0, 1] to logits.
        capabilities: Those of its model.
        sample: Images to verify the backend on, (N, C, H, W) in [0, 1].
        precision: fp32, bf16 or int8.
        name: One of `BACKEND_NAMES`. Any but "auto" falls back only from int8 to fp32.
        smooth_relu: Whether the backend must support `relu_smoothing`.
    """
    if name not in BACKEND_NAMES:
        raise create_unknown_error("backend", name, BACKEND_NAMES)
    if precision != "bf16":
        # A flat image has ties in max pooling, where rounding selects among valid gradients.
        noise = torch.rand(sample.shape, generator=torch.Generator().manual_seed(0))
        sample = sample.lerp(noise.to(sample), PROBE_NOISE_WEIGHT)
    reference = _probe_module(module, sample)
    failure = ""
    for candidate in _list_candidates(capabilities, name, precision):
        try:
            backend = _create_backend(
                module, capabilities, *candidate, sample, smooth_relu=smooth_relu
            )
            if candidate != ("autograd", "fp32"):
                _check_agreement(backend, sample, reference)
        except Exception as error:  # The traced user code may raise any exception type.
            failure = failure or get_first_line(error)
            continue
        # With no BatchNorm to fold, the unfused backend is as fast as the fused one.
        has_batch_norm = any(isinstance(item, nn.BatchNorm2d) for item in module.modules())
        if failure and (candidate != ("unfused", precision) or has_batch_norm):
            logger.warning(f"Using {' '.join(candidate)} gradients, which are slower: {failure}.")
        return backend
    raise MlatError(f"`backend` {name} can't run the model in {precision}: {failure}.")
