"""The registry of `import_model`'s sources. An importer's module is loaded on first use.

To add an importer, write a module with a function `(source, ImportOptions) -> ImportedNetwork`,
and list it in `IMPORTERS`.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from torch import nn

from mlat.artifacts.model_file import ModelCard, broadcast_values
from mlat.data.preprocessing import DEFAULT_PREPROCESSING, Preprocessing
from mlat.data.preprocessing_options import override_preprocessing
from mlat.errors import MlatError, format_list
from mlat.models.architectures import IMPORTED
from mlat.models.loaders.hub_files import CONFIG_FILE, read_config

HUB_NAME = re.compile(r"(hf[-_]hub:)?[\w.-]+/[\w.-]+(@[\w.-]+)?")
TRANSFORMERS_NAME = re.compile(r"(?!timm/)[^:]+/.+")
# Each applies to some sources only, which list it in `ImportedNetwork.used_options`.
SOURCE_OPTIONS = (
    *("prefix", "transform_input", "prompt"),
    *("word_vectors", "csra_lambda", "head_activation", "head_pooling"),
)
CHECKPOINT_SUFFIXES = {".bin", ".ckpt", ".onnx", ".pt", ".pth", ".safetensors", ".tar"}


InputDefaults = tuple[tuple[int, int], Sequence[float], Sequence[float]]  # Size, mean and std.


@dataclass(frozen=True)
class ImportOptions:
    """The arguments of `import_model` that describe the network, and its dataset's labels."""

    backbone: str | None = None
    labels: Sequence[str] | None = None
    data_labels: Sequence[str] = ()
    size: tuple[int, int] | None = None
    mean: Sequence[float] | None = None
    std: Sequence[float] | None = None
    thresholds: Sequence[float] | None = None
    prefix: str | None = None
    transform_input: bool | None = None
    is_mean_stored: bool = False  # `mean` comes from the checkpoint, and not from the caller.
    prompt: str | None = None
    word_vectors: Path | None = None
    csra_lambda: float | None = None
    head_activation: str | None = None
    head_pooling: str | None = None
    model_output: str | None = None
    preprocessing: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class ImportedNetwork:
    """An importer's result.

    Attributes:
        network: From normalized images to logits, with its weights loaded.
        cards: The candidate cards, the most probable first, keyed by the note that explains each.
            The one that scores best is stored.
        source_digest: A hash of the source, for the file's provenance.
        needs_thresholds: Its logits are uncalibrated, so thresholds are fitted on the dataset.
        variants: By the keys of `cards`, the networks that replace `network`.
        ambiguity_message: If set, no card is a default: it is raised unless the scores select one.
        used_options: The members of `SOURCE_OPTIONS` that apply to the network.
        min_map_gain: If positive, a later card is chosen only if its mAP exceeds the first one's
            by this much, and is well above chance.
    """

    network: nn.Module
    cards: dict[str, ModelCard]
    source_digest: str
    needs_thresholds: bool = False
    variants: Mapping[str, nn.Module] = field(default_factory=dict)
    ambiguity_message: str = ""
    used_options: Collection[str] = ()
    min_map_gain: float = 0.0


ImportFunction = Callable[[str, ImportOptions], ImportedNetwork]


@dataclass(frozen=True)
class Importer:
    """A predicate that selects sources, and the import string of the function that reads them."""

    accepts: Callable[[str, ImportOptions], bool]
    function: str


def _is_timm_directory(source: str, options: ImportOptions) -> bool:
    try:
        return "architecture" in json.loads(Path(source, CONFIG_FILE).read_bytes())
    except (OSError, ValueError, TypeError):
        return False


def _is_timm_name(source: str, options: ImportOptions) -> bool:
    from mlat.models.backbones import is_backbone

    if options.backbone or Path(source).suffix.lower() in CHECKPOINT_SUFFIXES:
        return False
    return bool(HUB_NAME.fullmatch(source)) or is_backbone(source)


def is_onnx_file(source: str) -> bool:
    return Path(source).suffix.lower() == ".onnx" and Path(source).is_file()


def _is_transformers_model(source: str, options: ImportOptions) -> bool:
    if Path(source).exists():
        return Path(source, CONFIG_FILE).is_file()
    if not _is_timm_name(source, options) or not TRANSFORMERS_NAME.fullmatch(source):
        return False
    return "architecture" not in read_config(source)  # The key of timm's configs.


# The first importer that accepts a source is used.
IMPORTERS = {
    "timm directory": Importer(_is_timm_directory, "mlat.models.loaders.timm_hub:import_network"),
    "transformers": Importer(
        _is_transformers_model, "mlat.models.loaders.transformers_model:import_network"
    ),
    "ONNX": Importer(
        lambda source, options: is_onnx_file(source), "mlat.models.loaders.onnx_file:import_network"
    ),
    "checkpoint": Importer(
        lambda source, options: Path(source).is_file(),
        "mlat.models.loaders.checkpoint:import_network",
    ),
    "timm Hub": Importer(_is_timm_name, "mlat.models.loaders.timm_hub:import_network"),
}


def find_importer(source: str, options: ImportOptions) -> ImportFunction:
    """Return the function that imports `source`."""
    for importer in IMPORTERS.values():
        if importer.accepts(source, options):
            function: ImportFunction = resolve_name(importer.function)
            return function
    raise MlatError(f"There is no checkpoint at {source}. Check the path.")


def create_imported_card(
    backbone: str,
    stored_labels: Sequence[str] | None,
    defaults: InputDefaults,
    options: ImportOptions,
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
) -> ModelCard:
    """Return a card. `options` override `stored_labels`, `defaults` and `preprocessing`.

    `defaults` is (size, mean, std), with one mean for each input channel of the network.
    """
    labels = options.labels or stored_labels or options.data_labels
    if not labels:
        raise MlatError("The outputs have no names. Give labelled `data`, or `labels` in order.")
    default_size, mean, std = defaults
    size = options.size or default_size
    if preprocessing.resize_size:  # Another size keeps the crop's fraction.
        sides = zip(preprocessing.resize_size, size, default_size, strict=True)
        height, width = (resized * side // default for resized, side, default in sides)
        preprocessing = replace(preprocessing, resize_size=(height, width))
    if len(mean) == 1:
        preprocessing = replace(preprocessing, channels="grey")
    value_range = preprocessing.value_range
    preprocessing = override_preprocessing(preprocessing, size, options.preprocessing)
    if len(mean) < preprocessing.channel_count:
        raise MlatError('The network has one input channel, so it needs `channels="grey"`.')
    if preprocessing.value_range != value_range:  # The defaults are in other units.
        mean, std = (0.0,) * len(mean), (1.0,) * len(mean)
    if options.mean and max(options.mean) > preprocessing.value_range[1]:
        raise MlatError(
            f"`mean` is {format_list(options.mean)}, but pixels end at "
            f"{preprocessing.value_range[1]:g}. If they end at 255, set `value_range` to 0,255."
        )
    return ModelCard(
        arch=IMPORTED,
        backbone=backbone,
        labels=tuple(labels),
        size=size,
        mean=broadcast_values(options.mean or mean, len(mean)),
        std=broadcast_values(options.std or std, len(mean)),
        thresholds=broadcast_values(options.thresholds or (0.5,), len(labels)),
        preprocessing=preprocessing,
    )
