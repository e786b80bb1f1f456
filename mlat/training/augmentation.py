"""Data augmentation for training."""

import torch
import torch.nn.functional as F
from torch import Tensor

MIN_CROP_AREA = 0.5
MAX_ASPECT_FACTOR = 1.15


def augment_images(pixels: Tensor) -> Tensor:
    """Apply a random resized crop and horizontal flip to uint8 `pixels` of shape (N, C, H, W)."""
    height, width = pixels.shape[2:]
    result = torch.empty_like(pixels, memory_format=torch.channels_last)
    for index, (area, aspect, vertical, horizontal, flip) in enumerate(
        torch.rand(len(pixels), 5).tolist()
    ):
        scale = (MIN_CROP_AREA + (1 - MIN_CROP_AREA) * area) ** 0.5
        aspect_factor = MAX_ASPECT_FACTOR ** (2 * aspect - 1)
        crop_height = max(1, min(height, round(height * scale * aspect_factor)))
        crop_width = max(1, min(width, round(width * scale / aspect_factor)))
        top = round(vertical * (height - crop_height))
        left = round(horizontal * (width - crop_width))
        crop = pixels[index : index + 1, :, top : top + crop_height, left : left + crop_width]
        crop = crop.flip(3) if flip < 0.5 else crop
        # Only the CPU kernel interpolates uint8, and it is faster than the float kernel.
        crop = crop.float() if crop.is_cuda else crop
        result[index] = F.interpolate(crop, (height, width), mode="bilinear")[0]
    return result
