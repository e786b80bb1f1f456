"""Import a transformers classifier or zero-shot model, from a directory or the Hub."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mlat.errors import MlatError, format_list, get_first_line
from mlat.hashing import compute_digest
from mlat.models.loaders.hub_files import download_directory, read_config
from mlat.models.loaders.importers import ImportedNetwork, ImportOptions
from mlat.models.loaders.label_names import drop_placeholders, read_id2label
from mlat.models.loaders.transformers_processor import create_processor_card
from mlat.models.loaders.zero_shot import check_zero_shot_options, create_zero_shot_network
from mlat.models.transformers_config import (
    CLASS_PREFIXES,
    CLASSIFIERS,
    IMAGE_TOWERS,
    create_config,
    get_model_class,
    serialize_config,
    silence_transformers,
)
from mlat.models.transformers_networks import adapt_classifier

logger = logging.getLogger(__name__)

CODE_HINT = 'Load it in your own code, with `model="package.module:function"`.'


def _find_architecture(source: str, values: dict[str, Any]) -> str:
    model_type = str(values.get("model_type"))
    if model_type not in CLASS_PREFIXES:
        raise MlatError(
            f"{source} has the model_type {model_type!r}, which mlat doesn't build, and its own "
            f"code is never run. {CODE_HINT}"
        )
    if values.get("quantization_config"):
        raise MlatError(f"{source} has quantized weights. {CODE_HINT}")
    default = f"{CLASS_PREFIXES[model_type]}ForImageClassification"
    architecture = str((values.get("architectures") or [default])[0])
    if architecture not in (*CLASSIFIERS, *IMAGE_TOWERS):
        raise MlatError(
            f"{source} is a {architecture}, not a {default} or a zero-shot model. {CODE_HINT}"
        )
    return architecture


@silence_transformers()
def _load_pretrained_network(source: str, directory: Path, architecture: str, config: Any) -> Any:
    try:
        model, report = get_model_class(architecture).from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            local_files_only=True,
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # They are refused below, by name.
        )
    except Exception as error:  # transformers raises many types for invalid files.
        raise MlatError(f"Can't load the weights of {source}: {get_first_line(error)}.") from error
    # transformers gives a missing weight a random value, and ignores one that it doesn't use.
    for problem, names in (
        ("lacks", report["missing_keys"]),
        ("has another shape for", [item[0] for item in report["mismatched_keys"]]),
        ("has no layer for", report["unexpected_keys"]),
    ):
        if names:
            raise MlatError(
                f"As a {architecture}, {source} {problem} the weights "
                f"{format_list(sorted(names), 3)}. {CODE_HINT}"
            )
    return model


def import_network(source: str, options: ImportOptions) -> ImportedNetwork:
    """Import the transformers model `source`. See `IMPORTERS`."""
    values = read_config(source)
    architecture = _find_architecture(source, values)
    is_zero_shot = architecture in IMAGE_TOWERS
    if is_zero_shot:
        check_zero_shot_options(architecture, options)
    names = read_id2label(values)
    config = create_config(architecture, values, len(names))
    directory = download_directory(source)
    backbone = IMAGE_TOWERS.get(architecture, architecture)
    labels = None if is_zero_shot else drop_placeholders(names)
    card = create_processor_card(directory, config, backbone, labels, options)
    if not is_zero_shot and len(card.labels) != len(names):
        raise MlatError(
            f"{source} has {len(names)} outputs and {len(card.labels)} names. Name them all with "
            "`labels`."
        )
    model = _load_pretrained_network(source, directory, architecture, config)
    digest = compute_digest(source if directory != Path(source) else values)
    if is_zero_shot:
        network, description = create_zero_shot_network(model, directory, card.labels, options)
        cards = {"": replace(card, network=description)}
        return ImportedNetwork(
            network, cards, digest, needs_thresholds=True, used_options={"prompt"}
        )
    if values.get("problem_type") != "multi_label_classification" and len(names) > 1:
        logger.info(
            f"{source} is not declared multi-label. mlat thresholds the sigmoid of each logit, "
            "where its own pipeline takes a softmax."
        )
    card = replace(card, network={"kind": "transformers", "config": serialize_config(config)})
    return ImportedNetwork(adapt_classifier(model), {"": card}, digest)
