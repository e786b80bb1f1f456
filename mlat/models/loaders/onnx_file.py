"""Import an ONNX file."""

from collections.abc import Sequence
from dataclasses import replace
from hashlib import sha256
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from mlat.artifacts.model_file import ModelCard
from mlat.data.preprocessing import DEFAULT_PREPROCESSING
from mlat.errors import MlatError, get_first_line
from mlat.models.classifier import Classifier
from mlat.models.determinism import make_classifier_repeatable
from mlat.models.loaders.hub_files import CONFIG_FILE, read_config
from mlat.models.loaders.importers import ImportedNetwork, ImportOptions, create_imported_card
from mlat.models.loaders.label_names import drop_placeholders, find_label_names, read_id2label
from mlat.models.loaders.output_adapters import SOFTMAX_MESSAGE, detect_probabilities, is_softmax
from mlat.models.loaders.output_selection import find_score_key
from mlat.models.loaders.tag_file import TAG_FILE_NAME, WD_PREPROCESSING, read_tag_names
from mlat.models.loaders.transformers_processor import has_processor, load_processor
from mlat.models.onnx_graph import find_messages, import_onnx, read_graph
from mlat.models.onnx_network import OnnxNetwork, OnnxSession
from mlat.models.torch_model import create_probe_images
from mlat.models.transformers_config import import_transformers

# A graph doesn't state its normalization. These are the common ones, as (mean, std) of RGB.
NORMALIZATIONS: dict[str, tuple[tuple[float, ...], tuple[float, ...]]] = {
    "ImageNet's normalization": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "A range of -1 to 1": ((0.5,) * 3, (0.5,) * 3),
    "A range of 0 to 255": ((0.0,) * 3, (1 / 255,) * 3),
}
MIN_MAP_GAIN = 0.02
VALUE_PRESERVING_OPERATORS = ("Cast", "Flatten", "Identity", "Reshape", "Squeeze")


def _find_export_directory(path: Path, model: Any) -> Path | None:
    """Return the directory of the transformers model that was exported as `path`, if any."""
    if [value.name for value in model.graph.input] != ["pixel_values"]:
        return None
    directories = [path.parent, *([path.parent.parent] if path.parent.name == "onnx" else [])]
    return next((item for item in directories if (item / CONFIG_FILE).is_file()), None)


def _create_card(path: Path, model: Any, session: OnnxSession, options: ImportOptions) -> ModelCard:
    channel_count, height, width = session.image_shape
    is_grey = channel_count == 1 or (
        channel_count is None and options.preprocessing.get("channels") == "grey"
    )
    channel_count = 1 if is_grey else 3
    mean: Sequence[float] = (0.0,) * channel_count
    std: Sequence[float] = (1.0,) * channel_count
    default_size, preprocessing = None, DEFAULT_PREPROCESSING
    labels = options.labels or find_label_names(
        {entry.key: entry.value for entry in model.metadata_props}
    )
    if directory := _find_export_directory(path.absolute(), model):
        labels = labels or drop_placeholders(read_id2label(read_config(str(directory))))
        if has_processor(directory) and not (options.mean and options.std):
            config = import_transformers().PreTrainedConfig()
            (default_size, mean, std), preprocessing = load_processor(
                directory, config, channel_count, options
            )
    size = (height, width) if height and width else options.size or default_size
    if size is None:
        raise MlatError(f"{path} takes images of any size. Give the one you deploy with `size`.")
    if options.size not in (None, size):
        raise MlatError(f"{path} takes images of {height}x{width} only. Remove `size`.")
    if session.input_type is np.uint8:
        preprocessing = replace(preprocessing, value_range=(0, 255))
    if (tag_file := path.with_name(TAG_FILE_NAME)).is_file():
        labels = labels or read_tag_names(tag_file)
        if session.is_nhwc:  # The WD family's exports normalize inside the graph.
            preprocessing = replace(WD_PREPROCESSING, value_range=(0, 255))
    defaults = (default_size or size, mean, std)
    return create_imported_card(
        "onnx", labels, defaults, replace(options, size=size), preprocessing
    )


def _find_sigmoid_input(model: Any, name: str) -> str | None:
    """Return the input of the sigmoid that computes the value `name`, if one does."""
    producers = {output: node for node in model.graph.node for output in node.output}
    node = producers.get(name)
    while node is not None and node.op_type in VALUE_PRESERVING_OPERATORS:
        node = producers.get(node.input[0])
    return str(node.input[0]) if node is not None and node.op_type == "Sigmoid" else None


def _select_output(
    model: Any, session: OnnxSession, card: ModelCard, model_output: str | None
) -> tuple[str, bool]:
    """Return the name of the value that has the scores, and whether they are probabilities."""
    images = create_probe_images(card.size, card.image_shape[0], torch.device("cpu"))
    normalize = Classifier.from_card(nn.Identity(), nn.Identity(), card).normalize_pixels
    names = [value.name for value in model.graph.output if value.type.HasField("tensor_type")]
    try:
        outputs = {name: session.compute_output(normalize(images), name) for name in names}
    except RuntimeError as error:
        raise MlatError(
            f"The graph fails on images of {card.size[0]}x{card.size[1]}: "
            f"{get_first_line(error)}. Check `size`."
        ) from error
    name = find_score_key(outputs, len(images), len(card.labels))
    output = outputs[name]
    if output.shape[1] != len(card.labels):
        raise MlatError(
            f"The graph has {output.shape[1]} outputs and {len(card.labels)} names. Name them all "
            "with `labels`."
        )
    if model_output == "logits":
        return name, False
    # Removing the sigmoid is exact. Inverting it loses every logit that it rounded to 1.
    if logits_name := _find_sigmoid_input(model, name):
        return logits_name, False

    def compute_scores(pixels: Tensor) -> Tensor:
        return session.compute_output(normalize(pixels), name)

    is_probabilities = bool(model_output) or detect_probabilities(compute_scores, images, output)
    if not model_output and is_softmax(output if is_probabilities else output.exp()):
        raise MlatError(SOFTMAX_MESSAGE)
    return name, is_probabilities


def _list_candidate_cards(card: ModelCard, options: ImportOptions) -> dict[str, ModelCard]:
    is_stated = (
        any(card.mean) or options.mean or options.std or "value_range" in options.preprocessing
    )
    if is_stated or card.preprocessing.value_range != DEFAULT_PREPROCESSING.value_range:
        return {"": card}
    cards = {"The graph gets pixels in [0, 1]; `mean` and `std` change that. ": card}
    channels = slice(None, None, -1 if card.preprocessing.channels == "bgr" else 1)
    for description, values in NORMALIZATIONS.items():
        mean, std = (value[channels][: len(card.mean)] for value in values)
        cards[f"{description} scores best. "] = replace(card, mean=mean, std=std)
    return cards


def import_network(source: str, options: ImportOptions) -> ImportedNetwork:
    """Import the ONNX file `source`, keeping only the output with its scores. See `IMPORTERS`."""
    path = Path(source)
    model = read_graph(path)
    session = OnnxSession(model)
    card = _create_card(path, model, session, options)
    name, is_probabilities = _select_output(model, session, card, options.model_output)
    del model.graph.output[:]
    model.graph.output.append(import_onnx().helper.make_empty_tensor_value_info(name))
    for node in find_messages(model, import_onnx().NodeProto):
        # Exporters store stack traces here, with the paths of the user's machine.
        node.ClearField("doc_string")
        node.ClearField("metadata_props")
    content = model.SerializeToString()
    card = replace(card, network={"kind": "onnx", "is_probabilities": is_probabilities})
    network = OnnxNetwork(card)
    network.set_extra_state(torch.frombuffer(bytearray(content), dtype=torch.uint8))
    network.prepare_graph()
    images = create_probe_images(card.size, card.image_shape[0], torch.device("cpu"))
    classifier = Classifier.from_card(network, nn.Identity(), card)
    if make_classifier_repeatable(source, classifier, images) is not classifier:
        raise MlatError(f"{source} is stochastic. Export it without its random operators.")
    cards = _list_candidate_cards(card, options)
    return ImportedNetwork(network, cards, sha256(content).hexdigest(), min_map_gain=MIN_MAP_GAIN)
