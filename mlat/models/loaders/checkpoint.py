"""Import a checkpoint of a timm or torchvision network, with its own head or another."""

import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from timm.data import IMAGENET_DEFAULT_MEAN
from torch import nn

from mlat.artifacts.model_file import ModelCard
from mlat.data.preprocessing import DEFAULT_PREPROCESSING, Preprocessing
from mlat.errors import MlatError
from mlat.hashing import compute_file_digest
from mlat.labels import match_labels
from mlat.models.backbones import (
    TORCHVISION,
    SpatialFeatureExtractor,
    create_network,
    fold_transform_input,
    get_default_preprocessing,
    is_backbone,
    probe_network,
)
from mlat.models.custom_heads import attach_head, create_headless_backbone
from mlat.models.loaders.head_layouts import PUBLISHED_SIZE, HeadLayout, convert_published_head
from mlat.models.loaders.importers import ImportedNetwork, ImportOptions, create_imported_card
from mlat.models.loaders.label_names import find_label_names
from mlat.models.loaders.legacy_keys import (
    INPLACE_ABN,
    NUMBERED_RESNET,
    OLD_DENSENET,
    convert_legacy_keys,
    infer_tresnet_arguments,
)
from mlat.models.loaders.mlp_heads import convert_mlp_head
from mlat.models.loaders.state_dicts import (
    BackboneNotFoundError,
    WeightMismatchError,
    Weights,
    create_key_error,
    drop_training_state,
    load_weights,
    restrict_state_dicts,
    select_network,
)
from mlat.models.loaders.stored_settings import apply_stored_settings
from mlat.models.loaders.unpickling import read_checkpoint

logger = logging.getLogger(__name__)

# These have the same keys in both libraries, and timm's default weights may use another size.
SHARED_LAYOUT = re.compile(r"(wide_)?res(net|next)\w+|inception_v3")
# torchvision enables `transform_input` for pretrained weights, and no state dict records it.
TRANSFORM_INPUT_BACKBONES = {
    f"{TORCHVISION}googlenet",
    f"{TORCHVISION}inception_v3",
    "inception_v3",
}
CHEXNET_KEY = "densenet121.classifier.0.weight"
CHEXNET_PREPROCESSING = Preprocessing(resize="crop", resize_size=(256, 256))
CHEXNET_LABELS = (
    *("Atelectasis", "Cardiomegaly", "Effusion", "Infiltration", "Mass", "Nodule", "Pneumonia"),
    *("Pneumothorax", "Consolidation", "Edema", "Emphysema", "Fibrosis", "Pleural_Thickening"),
    "Hernia",
)


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint's state dicts with timm's keys, and the key layouts that they had."""

    path: Path
    state_dicts: dict[str, Weights]
    key_layouts: set[str]
    labels: Sequence[str] | None


@dataclass(frozen=True)
class NetworkLayout:
    """How weights fit a backbone. `head` is None if `weights` include the backbone's own head."""

    weights: Weights
    channel_count: int = 3
    head: HeadLayout | None = None
    replaces: str | None = None


def create_checkpoint_card(
    backbone: str,
    stored_labels: Sequence[str] | None,
    options: ImportOptions,
    layout: NetworkLayout | None = None,
    preprocessing: Preprocessing = DEFAULT_PREPROCESSING,
) -> ModelCard:
    """Return a card whose preprocessing defaults to the published one of `layout` or `backbone`."""
    is_shared = SHARED_LAYOUT.fullmatch(backbone) and is_backbone(TORCHVISION + backbone)
    size, mean, std = get_default_preprocessing(TORCHVISION + backbone if is_shared else backbone)
    if layout and layout.head and not backbone.startswith("vit"):
        size = layout.head.size or size
        if layout.head.has_unit_range:
            mean, std = (0.0,) * 3, (1.0,) * 3
    if layout and layout.channel_count == 1:
        mean, std = (round(fmean(mean), 6),), (round(fmean(std), 6),)
    return create_imported_card(backbone, stored_labels, (size, mean, std), options, preprocessing)


def _list_normalizations(card: ModelCard, options: ImportOptions) -> dict[str, ModelCard]:
    """Return the candidates of `ImportedNetwork.cards`."""
    if card.backbone not in TRANSFORM_INPUT_BACKBONES:
        if options.transform_input:
            raise MlatError(
                f"`transform_input` applies to googlenet and inception_v3, not {card.backbone}."
            )
        return {"": card}
    mean, std = fold_transform_input(card.mean, card.std)
    cards = {True: replace(card, mean=mean, std=std), False: card}
    # timm's inception_v3 has no such step, so an explicit mean is probably the final one.
    is_final = bool(options.mean or options.std)
    if options.is_mean_stored:  # The input of `transform_input` has ImageNet's normalization.
        is_final = not np.allclose(card.mean, IMAGENET_DEFAULT_MEAN, atol=1e-3)
    default = card.backbone.startswith(TORCHVISION) or not is_final
    requested = options.transform_input
    return {
        f"transform_input is {'on' if is_enabled else 'off'}; "
        f"`transform_input={not is_enabled}` changes that. ": cards[is_enabled]
        for is_enabled in ([default, not default] if requested is None else [requested])
    }


def _count_input_channels(reference: nn.Module, weights: Weights) -> int:
    """Compare the first convolution with that of `reference`, which takes three channels."""
    for key, expected in reference.state_dict().items():
        if key.endswith("weight") and expected.ndim == 4:
            if key not in weights or weights[key].ndim != 4:
                break
            channel_count: int = 3 * weights[key].shape[1] // expected.shape[1]
            if channel_count not in (1, 3):
                raise WeightMismatchError(
                    f"{key} takes {channel_count} input channels, but an image has 1 or 3. Add the "
                    'other channels in a module, and use `model="package.module:function"`.'
                )
            return channel_count
    return 3


def _find_replaced_module(reference: nn.Module, backbone: str, weights: Weights) -> str | None:
    """Return the last linear layer's name, or its parent's if `weights` replace all of that."""
    names: list[str] = [
        name for name, layer in reference.named_modules() if isinstance(layer, nn.Linear)
    ]
    if not names:
        return None
    parent = names[-1].partition(".")[0]
    keeps_hidden_layers = all(
        key in weights and weights[key].shape == tensor.shape
        for key, tensor in reference.state_dict().items()
        if key.startswith(f"{parent}.") and not key.startswith(f"{names[-1]}.")
    )
    return parent if backbone.startswith(TORCHVISION) and not keeps_hidden_layers else names[-1]


def _match_layout(
    checkpoint: Checkpoint, backbone: str, arguments: dict[str, Any], options: ImportOptions
) -> NetworkLayout:
    size = options.size or get_default_preprocessing(backbone)[0]
    reference = create_network(backbone, size, 1, arguments=arguments)
    expected = drop_training_state(reference.state_dict())
    weights, outer_weights = select_network(checkpoint.state_dicts, expected)
    # The prefix distinguishes an outer `fc` from the backbone's.
    outer_weights = {
        f"outer.{key}" if key in weights else key: tensor
        for key, tensor in drop_training_state(outer_weights).items()
    }
    channel_count = _count_input_channels(reference, weights)
    replaces = _find_replaced_module(reference, backbone, weights)
    has_own_keys = drop_training_state(weights).keys() == expected.keys() and not outer_weights
    if replaces is None or (
        has_own_keys and not isinstance(reference.get_submodule(replaces), nn.Sequential)
    ):
        return NetworkLayout(weights | outer_weights, channel_count)
    body_keys = {key for key in expected if not key.startswith(f"{replaces}.")}
    if missing_keys := [key for key in expected if key in body_keys and key not in weights]:
        raise create_key_error(missing_keys, [])
    head_weights = {
        key: tensor for key, tensor in drop_training_state(weights).items() if key not in body_keys
    }
    head_weights |= outer_weights
    head = convert_published_head(head_weights, checkpoint.path, options)
    if head is None:
        width = None
        if NUMBERED_RESNET in checkpoint.key_layouts:  # Its pooling layer was replaced too.
            width = expected[f"{replaces}.weight"].shape[1]
        head = convert_mlp_head(head_weights, width, options)
    body_weights = {key: tensor for key, tensor in weights.items() if key in body_keys}
    return NetworkLayout(body_weights, channel_count, head, None if head.is_spatial else replaces)


def _create_card(
    checkpoint: Checkpoint, backbone: str, layout: NetworkLayout, options: ImportOptions
) -> tuple[ModelCard, list[str]]:
    """Return the card, and notes on the assumed settings."""
    notes = [layout.head.note] if layout.head else []
    labels, preprocessing = checkpoint.labels, DEFAULT_PREPROCESSING
    if INPLACE_ABN in checkpoint.key_layouts and options.size is None:
        if not backbone.startswith("tresnet_m"):
            options = replace(options, size=PUBLISHED_SIZE)
        notes.append("TResNets are published at 224 to 640 pixels, so check `size`.")
    keys = (key for weights in checkpoint.state_dicts.values() for key in weights)
    if OLD_DENSENET in checkpoint.key_layouts and any(key.endswith(CHEXNET_KEY) for key in keys):
        preprocessing = CHEXNET_PREPROCESSING
        notes.append("CheXNet: one centre crop replaces its average over ten crops.")
        has_label_count = layout.head and layout.head.output_count == len(CHEXNET_LABELS)
        is_other_data = options.data_labels and None in match_labels(
            CHEXNET_LABELS, options.data_labels
        )
        if has_label_count and not (labels or options.labels or is_other_data):
            labels = CHEXNET_LABELS
            notes.append("Its published label order is assumed.")
    if layout.channel_count == 1 and not (options.mean and options.std):
        notes.append("One input channel: `mean` and `std` default to the averages of the RGB ones.")
    return create_checkpoint_card(backbone, labels, options, layout, preprocessing), notes


def _attach_heads(
    card: ModelCard, layout: NetworkLayout, arguments: dict[str, Any], options: ImportOptions
) -> tuple[dict[str, ModelCard], dict[str, nn.Module]]:
    """Return the candidate cards, and their networks, which share one backbone."""
    head = layout.head
    assert head is not None
    if head.output_count != len(card.labels):
        raise WeightMismatchError(
            f"its head has {head.output_count} outputs. Name each one in `labels`."
        )
    if head.is_spatial and SHARED_LAYOUT.fullmatch(name := card.backbone.removeprefix(TORCHVISION)):
        card = replace(card, backbone=name)  # Only timm's networks return a feature map.
    if head.is_spatial and card.backbone.startswith(TORCHVISION):
        raise WeightMismatchError(
            "its head takes a feature map, which only a timm backbone or a ResNet provides. Use "
            '`model="package.module:function"`.'
        )
    description = {"kind": "custom-head", "arguments": arguments, "replaces": layout.replaces}
    body = create_headless_backbone(replace(card, network=description))
    is_wrapped = isinstance(body, SpatialFeatureExtractor)
    load_weights(body.get_submodule("network") if is_wrapped else body, layout.weights)
    features = probe_network(body, card.size, layout.channel_count)
    cards: dict[str, ModelCard] = {}
    networks: dict[str, nn.Module] = {}
    for variant, layers in head.variants.items():
        variant_card = replace(card, network=description | {"layers": layers})
        network = attach_head(body, layers).eval()
        load_weights(network.get_submodule("head"), head.weights)
        try:
            network.get_submodule("head")(features)
        except RuntimeError as error:
            raise WeightMismatchError(
                f"its head does not take the backbone's features, of shape {tuple(features.shape)}."
                ' Check `backbone`; for another pooling, use `model="package.module:function"`.'
            ) from error
        for note, candidate in _list_normalizations(variant_card, options).items():
            key = f"Head: {variant}. {note}" if variant else note
            cards[key], networks[key] = candidate, network
    return cards, networks


def _import_backbone(
    checkpoint: Checkpoint, backbone: str, options: ImportOptions
) -> ImportedNetwork:
    is_legacy_tresnet = INPLACE_ABN in checkpoint.key_layouts and backbone.startswith("tresnet")
    arguments = infer_tresnet_arguments(checkpoint.state_dicts) if is_legacy_tresnet else {}
    layout = _match_layout(checkpoint, backbone, arguments, options)
    card, notes = _create_card(checkpoint, backbone, layout, options)
    if layout.head:
        cards, variants = _attach_heads(card, layout, arguments, options)
        network = next(iter(variants.values()))
    else:
        if arguments:
            card = replace(card, network={"kind": "timm", "arguments": arguments})
        network = create_network(
            backbone,
            card.size,
            len(card.labels),
            channel_count=layout.channel_count,
            arguments=arguments,
        )
        load_weights(network, layout.weights)
        cards, variants = _list_normalizations(card, options), {}
    if notes:
        logger.info(" ".join(notes))
    return ImportedNetwork(
        network,
        cards,
        compute_file_digest(checkpoint.path),
        variants=variants,
        ambiguity_message=layout.head.ambiguity_message if layout.head else "",
        used_options={
            "prefix",
            "transform_input",
            *(layout.head.used_options if layout.head else ()),
        },
    )


def import_network(source: str, options: ImportOptions) -> ImportedNetwork:
    """Load the checkpoint file `source` into the network that `options.backbone` names."""
    path = Path(source)
    if (name := options.backbone) is None:
        raise MlatError(
            f'{path} does not name its architecture. Name it, as in `backbone="resnet18"`.'
        )
    state_dicts, metadata = read_checkpoint(path)
    stored_labels = None if options.labels else find_label_names(metadata)
    if stored_labels:
        logger.info(f"{path} stores {len(stored_labels)} label names, which name the outputs.")
    labels = options.labels or stored_labels or options.data_labels
    options = apply_stored_settings(options, metadata, labels)
    if options.prefix is not None:
        state_dicts = restrict_state_dicts(state_dicts, options.prefix)
    checkpoint = Checkpoint(path, *convert_legacy_keys(state_dicts), stored_labels)
    # timm and torchvision share names but not always layouts. The weight keys distinguish them.
    backbones = list(filter(is_backbone, (name, TORCHVISION + name)))
    errors = []
    for backbone in backbones or [name]:
        try:
            return _import_backbone(checkpoint, backbone, options)
        except WeightMismatchError as error:
            errors.append(error)
    # The error from the library whose keys were found names the real cause.
    cause = min(errors, key=lambda error: isinstance(error, BackboneNotFoundError))
    raise MlatError(f"{path} doesn't fit {name}: {cause}") from cause
