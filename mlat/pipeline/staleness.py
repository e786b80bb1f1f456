"""Compare stored results with the live model.

File hashes miss environment variables, installed libraries and custom backward passes, so a result
is reused only if the model still reproduces it.
"""

from collections.abc import Callable, Iterable, Mapping
from hashlib import blake2b

import numpy as np
import torch
from torch import Tensor

from mlat.artifacts.result_reader import ResultFile
from mlat.errors import is_out_of_memory
from mlat.models.base import Model, is_differentiable
from mlat.models.input_conversion import convert_images
from mlat.runtime.batching import choose_batch_size, split_batches
from mlat.runtime.precision import disable_reduced_precision
from mlat.typing import Array

SPOT_CHECK_ROW_COUNT = 8

PROJECTION_COUNT = 16

PROBE_AMPLITUDE = 4  # In 0-255 units.

GRADIENT_TOLERANCE = 1e-2  # Relative. Rounding can switch a few ReLUs on another device.


Fingerprints = Mapping[str, list[list[float]]]


def are_logits_close(stored: Array, live: Array) -> bool:
    """Whether two (rows, outputs) arrays differ by no more than float32 rounding."""
    if stored.shape != live.shape:
        return False
    magnitude = np.abs(np.nan_to_num(stored, posinf=0, neginf=0))
    # A logit that was recovered from a float32 probability is coarse near saturation, up to 17.
    saturation = np.where(magnitude < 18, 1.2e-7 * np.exp(magnitude.clip(max=16)), 0)
    tolerance = 1e-3 + 1e-4 * magnitude.max(1, keepdims=True) + saturation
    return bool(np.isclose(live, stored, rtol=0, atol=tolerance, equal_nan=True).all())


def select_checked_rows(model: Model, rows: Array) -> Array:
    """Return all `rows` for user code, and a subset for a model file, which is fully hashed."""
    return rows[:SPOT_CHECK_ROW_COUNT] if model.path else rows


def convert_stored_images(model: Model, clean: Array, delta: Array | None = None) -> Tensor:
    """Return stored pixels in [0, 1], with the model's input size and channels."""
    pixels = torch.from_numpy(clean).to(model.device).float()
    if delta is not None:
        pixels = pixels + torch.from_numpy(delta).to(model.device).float()
    return convert_images(pixels / 255, model.card)


def reproduces_logits(
    model: Model, file: ResultFile, rows: Array, read_pixels: Callable[[str, Array], Array]
) -> bool:
    """Whether `model` gives the `clean_logits` and `logits` that `file` has for `rows`."""
    for batch in split_batches(rows, choose_batch_size(None, model.card.size, model.device)):
        clean = read_pixels("clean", batch)
        for name in filter(file.has_dataset, ("clean_logits", "logits")):
            delta = read_pixels("delta", batch) if name == "logits" else None
            logits = model.compute_logits(convert_stored_images(model, clean, delta))
            if not are_logits_close(file.read_column(name, batch), logits.cpu().numpy()):
                return False
    return True


def compute_probe_logits(model: Model, pixels: Array) -> Array:
    """Return the logits of `pixels` with seeded noise, for a result that stores no perturbation.

    A defense, such as rounding to 8 bits, can leave the clean logits and their gradients unchanged.
    """
    noise = np.random.default_rng(0).uniform(-PROBE_AMPLITUDE, PROBE_AMPLITUDE, pixels.shape)
    images = convert_stored_images(model, (pixels + noise).clip(0, 255))
    return model.compute_logits(images).cpu().numpy()


def _project_gradient(model: Model, image: Tensor) -> list[float]:
    """Return seeded random projections of the input gradient of a random sum of the logits."""
    if not is_differentiable(model):
        return [0.0] * PROJECTION_COUNT
    generator = torch.Generator().manual_seed(0)
    pixels = convert_images(image[None].to(model.device) / 255, model.card).requires_grad_()
    weights = torch.randn(len(model.card.outputs), generator=generator).to(model.device)
    with torch.enable_grad(), disable_reduced_precision(model.device):
        try:
            total = (model.module(pixels.clone()) * weights).sum()
            (gradient,) = torch.autograd.grad(total, pixels)
        except RuntimeError as error:  # Not differentiable, which the attack repairs or reports.
            if is_out_of_memory(error):
                raise
            gradient = torch.zeros_like(pixels)
    values = gradient.flatten().cpu().double().nan_to_num(0, 0, 0)
    return [
        float(torch.randn(len(values), generator=generator).double() @ values)
        for _ in range(PROJECTION_COUNT)
    ]


def read_first_images(file: ResultFile) -> Array:
    return file.read_column("clean", slice(SPOT_CHECK_ROW_COUNT))


def fingerprint_gradients(models: Iterable[Model], pixels: Array) -> Fingerprints:
    """Return the projected gradients on `pixels` of each model in user code, by fingerprint."""
    images = torch.tensor(pixels)
    return {
        model.fingerprint: [_project_gradient(model, image) for image in images]
        for model in models
        if model.path is None
    }


def reproduces_gradients(models: Iterable[Model], run: ResultFile, pixels: Array) -> bool:
    """Whether `models` give the run's stored fingerprints on `pixels`."""
    stored = run.gradient_fingerprints
    live = fingerprint_gradients((model for model in models if model.fingerprint in stored), pixels)
    return all(
        np.shape(stored[identity]) == np.shape(projections)
        and (
            np.linalg.norm(np.subtract(stored[identity], projections), axis=1)
            <= GRADIENT_TOLERANCE * np.linalg.norm(projections, axis=1)
        ).all()
        for identity, projections in live.items()
    )


def hash_image(image_id: str, *arrays: Array) -> np.uint64:
    content = blake2b(image_id.encode(), digest_size=8)
    for array in arrays:
        content.update(array.tobytes())
    return np.uint64(int.from_bytes(content.digest(), "little"))
