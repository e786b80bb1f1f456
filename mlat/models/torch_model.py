"""The Model implementation for torch modules."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

import torch
from torch import Tensor

from mlat.artifacts.model_file import ModelCard, hash_model
from mlat.metrics import convert_thresholds_to_logits
from mlat.models.base import ModelCapabilities
from mlat.models.classifier import Classifier
from mlat.models.constant_outputs import find_independent_outputs, find_zero_rows
from mlat.runtime.batching import OutOfMemoryRetry
from mlat.runtime.precision import disable_reduced_precision


@dataclass(frozen=True)
class CodeHashes:
    """A digest of a model's user code, and the SHA-256 of every file that it imports or reads."""

    digest: str = ""
    files: Mapping[Path, str] = field(default_factory=dict)


@dataclass(frozen=True)
class TorchModel:
    """A `DifferentiableModel`. `hash_code` hashes its user code, if any, and caches the result."""

    name: str
    card: ModelCard
    module: Classifier
    capabilities: ModelCapabilities
    path: Path | None = None
    hash_code: Callable[[], CodeHashes] = field(default=CodeHashes, compare=False, repr=False)
    channel_count: int = 3
    _retry: OutOfMemoryRetry = field(default_factory=OutOfMemoryRetry, compare=False, repr=False)

    @property
    def device(self) -> torch.device:
        return self.module.mean.device

    @property
    def source_files(self) -> Mapping[Path, str]:
        return self.hash_code().files

    @cached_property
    def threshold_logits(self) -> Tensor:
        return torch.from_numpy(convert_thresholds_to_logits(self.card.thresholds)).to(self.device)

    @cached_property
    def fingerprint(self) -> str:
        weights = (
            tensor.cpu().reshape(-1).view(torch.uint8).numpy().data
            for _, tensor in sorted(self.module.state_dict().items())
            if isinstance(tensor, Tensor)
        )
        return hash_model(self.card, weights, self.hash_code().digest)

    @cached_property
    def constant_outputs(self) -> tuple[int, ...]:
        if not self.capabilities.has_static_weights:  # Training may update a zero-initialized row.
            return ()
        mask = find_zero_rows(self.module.head)
        if mask is None:
            images = create_probe_images(self.card.size, self.channel_count, self.device)
            with disable_reduced_precision(self.device):
                mask = find_independent_outputs(self.module, images)
        return tuple(mask.nonzero().flatten().tolist())

    def compute_logits(self, images: Tensor) -> Tensor:
        is_channels_last = self.capabilities.accepts_channels_last
        memory_format = torch.channels_last if is_channels_last else torch.contiguous_format
        images = images.to(self.device).contiguous(memory_format=memory_format)
        with torch.no_grad(), disable_reduced_precision(self.device):
            return self._retry(
                lambda parts: torch.cat([self.module(images[part]) for part in parts]), len(images)
            )


def create_probe_images(size: tuple[int, int], channel_count: int, device: torch.device) -> Tensor:
    """Return two images of uniform noise, the same on every call."""
    generator = torch.Generator().manual_seed(0)
    return torch.rand(2, channel_count, *size, generator=generator).to(device)
