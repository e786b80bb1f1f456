"""Translate a transformers image processor to a model card's preprocessing, and verify it."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from mlat.artifacts.model_file import ModelCard
from mlat.data.preprocessing import Preprocessing
from mlat.data.resizing import fit_image
from mlat.errors import MlatError, get_first_line
from mlat.models.loaders.arguments import to_size
from mlat.models.loaders.importers import ImportOptions, InputDefaults, create_imported_card
from mlat.models.transformers_config import import_transformers
from mlat.typing import FloatArray

PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
# Landscape and portrait, with sides whose crop offsets need rounding.
PROBE_SIZES = ((301, 414), (517, 262))
LEVIT_CROP_FRACTION = 224 / 256  # Fixed in the code of its processor.


def _process_image(processor: Any, image: Image.Image, channel_count: int) -> FloatArray:
    """Return the network's input, (channels, height, width), for an RGB `image`."""
    image = image.convert("L" if channel_count == 1 else "RGB")
    values: FloatArray = processor(image, return_tensors="pt")["pixel_values"][0].double().numpy()
    return values


def _measure_normalization(
    processor: Any, channel_count: int
) -> tuple[list[float], list[float], bool]:
    """Return the mean, the deviation and whether the order is BGR, from images of one colour.

    Measuring covers every field that has an effect, such as EfficientNet's second division.
    """

    def process_color(color: str) -> FloatArray:
        values = _process_image(processor, Image.new("RGB", (64, 64), color), channel_count)
        return values[:, values.shape[1] // 2, values.shape[2] // 2]

    black, white, red = map(process_color, ("black", "white", "red"))
    std = 1 / (white - black)
    is_bgr = channel_count == 3 and bool((red - black)[2] * std[2] > 0.5)
    means, stds = ([float(f"{value:.6g}") + 0 for value in row] for row in (-black * std, std))
    return means, stds, is_bgr


def _list_geometries(processor: Any, size: tuple[int, int]) -> Iterator[Preprocessing]:
    """Yield the resizing rules that the fields of `processor` can mean, by its class."""
    sides = dict(processor.size)
    edge = sides.get("shortest_edge")
    height, width = sides.get("height") or edge or size[0], sides.get("width") or edge or size[1]
    interpolation: Any = Image.Resampling(processor.resample).name.lower()
    for fraction in (1, getattr(processor, "crop_pct", None) or LEVIT_CROP_FRACTION):
        resize_size = (int(height / fraction), int(width / fraction))
        for resize in ("stretch", "crop"):
            yield Preprocessing(
                resize=resize,
                interpolation=interpolation,
                resize_size=None if resize_size == size else resize_size,
                crop_rounding="floor",
                resampler="torch" if processor.backend == "torchvision" else "pillow",
            )


def _translate_processor(
    processor: Any, channel_count: int
) -> tuple[InputDefaults, Preprocessing | None]:
    """Return (size, mean, std), and the preprocessing that reproduces `processor`, if one does."""
    generator = np.random.default_rng(0)
    images = [
        Image.fromarray(generator.integers(0, 256, (*size, 3), dtype=np.uint8))
        for size in PROBE_SIZES
    ]
    expected = [_process_image(processor, image, channel_count) for image in images]
    size = to_size(expected[0].shape[1:])
    mean, std, is_bgr = _measure_normalization(processor, channel_count)

    def reproduces_values(
        preprocessing: Preprocessing, image: Image.Image, values: FloatArray
    ) -> bool:
        pixels = np.atleast_3d(np.asarray(fit_image(image, size, preprocessing)))
        pixels = pixels[..., ::-1] if is_bgr else pixels
        expected_pixels = 255 * (values.transpose(1, 2, 0) * std + mean)
        return pixels.shape == expected_pixels.shape and np.allclose(
            pixels, expected_pixels, atol=0.1
        )

    for geometry in _list_geometries(processor, size):
        preprocessing = replace(
            geometry, channels="grey" if channel_count == 1 else "bgr" if is_bgr else "rgb"
        )
        if all(
            reproduces_values(preprocessing, *pair) for pair in zip(images, expected, strict=True)
        ):
            return (size, mean, std), preprocessing
    return (size, mean, std), None


def has_processor(directory: Path) -> bool:
    """Return whether an image processor is saved in `directory`."""
    return any((directory / name).is_file() for name in PROCESSOR_FILES)


def load_processor(
    directory: Path, config: Any, channel_count: int, options: ImportOptions
) -> tuple[InputDefaults, Preprocessing]:
    """Return the (size, mean, std) and the preprocessing of the processor in `directory`."""
    try:
        processor = import_transformers().AutoImageProcessor.from_pretrained(
            directory, config=config, trust_remote_code=False, local_files_only=True
        )
        defaults, preprocessing = _translate_processor(processor, channel_count)
    except Exception as error:  # transformers raises many types for an invalid config.
        raise MlatError(
            f"Can't use the model's image processor: {get_first_line(error)}. Correct "
            f"{PROCESSOR_FILES[0]}, or remove it and give `size`, `mean` and `std`."
        ) from error
    if preprocessing is None and not (options.size and "resize" in options.preprocessing):
        raise MlatError(
            f"No resize and centre crop to a fixed size reproduces {type(processor).__name__}. "
            "Give `size` and `resize`."
        )
    return defaults, preprocessing or Preprocessing()


def create_processor_card(
    directory: Path, config: Any, backbone: str, labels: list[str] | None, options: ImportOptions
) -> ModelCard:
    """Return the card of the model with `config`, from the processor in `directory`."""
    vision_config = getattr(config, "vision_config", config)
    channel_count = vision_config.num_channels
    if not has_processor(directory):
        size = options.size or getattr(vision_config, "image_size", None)
        if not (size and options.mean and options.std):
            raise MlatError(
                f"The model has no {PROCESSOR_FILES[0]}. Save its processor beside it with "
                "save_pretrained, or give `size`, `mean` and `std`."
            )
        stated = (to_size(size), [0.0] * channel_count, [1.0] * channel_count)
        return create_imported_card(backbone, labels, stated, options)
    defaults, preprocessing = load_processor(directory, config, channel_count, options)
    return create_imported_card(backbone, labels, defaults, options, preprocessing)
