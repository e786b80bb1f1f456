"""Convert a checkpoint or a published model to a model file, and score it."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from mlat.artifacts.default_paths import DEFAULT_MODEL
from mlat.artifacts.filesystem import check_path_writable
from mlat.artifacts.model_file import write_model
from mlat.data.loading import open_sources
from mlat.data.preprocessing_options import (
    check_preprocessing_options,
    normalize_preprocessing_options,
)
from mlat.data.source import DataLike, to_data_sources
from mlat.errors import MlatError
from mlat.models.base import Model
from mlat.models.classifier import Classifier
from mlat.models.factory import extract_head, find_classifier_layer
from mlat.models.loaders.arguments import (
    Size,
    check_model_output,
    to_float_list,
    to_label_list,
    to_size,
)
from mlat.models.loaders.importers import (
    SOURCE_OPTIONS,
    ImportedNetwork,
    ImportOptions,
    find_importer,
    is_onnx_file,
)
from mlat.models.loaders.model_file import create_file_backed_model, hide_missing_gradients
from mlat.models.torch_model import TorchModel
from mlat.pipeline.import_selection import select_model
from mlat.pipeline.import_thresholds import fit_thresholds, limit_splits
from mlat.pipeline.inputs import serialize_sources
from mlat.progress import Watcher, forward_notes
from mlat.runtime.devices import choose_device
from mlat.typing import PathLike


def _create_candidates(
    imported: ImportedNetwork, data: list[dict[str, Any]], output: Path, device: torch.device
) -> dict[str, TorchModel]:
    """Return a model for each of `imported.cards`, with `data` as its default dataset."""
    first_card = next(iter(imported.cards.values()))
    layer_name = find_classifier_layer(imported.network, first_card.size, len(first_card.mean))
    networks = {note: imported.variants.get(note, imported.network) for note in imported.cards}
    heads = {network: extract_head(network, layer_name) for network in set(networks.values())}
    candidates = {}
    for note, card in imported.cards.items():
        card = replace(card, classifier_layer=layer_name, data=data)
        classifier = Classifier.from_card(networks[note], heads[networks[note]], card)
        candidates[note] = create_file_backed_model(output, card, classifier, device)
    return candidates


def import_model(
    source: PathLike,
    *,
    backbone: str | None = None,
    data: DataLike | None = None,
    labels: Sequence[str] | None = None,
    size: Size | None = None,
    mean: float | Sequence[float] | None = None,
    std: float | Sequence[float] | None = None,
    transform_input: bool | None = None,
    thresholds: float | Sequence[float] | None = None,
    prefix: str | None = None,
    word_vectors: PathLike | None = None,
    csra_lambda: float | None = None,
    head_activation: str | None = None,
    head_pooling: str | None = None,
    prompt: str | None = None,
    model_output: str | None = None,
    limit: int | None = None,
    device: str = "auto",
    output: PathLike = DEFAULT_MODEL,
    force: bool = False,
    watch: Watcher | None = None,
    **preprocessing: Any,
) -> Model:
    """Write a model file, and return the loaded model. `card.metrics` has its scores on `data`.

    Args:
        source: A checkpoint, an ONNX file, or a timm or transformers model: its saved directory
            or its name on the Hugging Face Hub.
        backbone: The timm or torchvision architecture of a checkpoint.
        data: The dataset to score on, which becomes the model's default dataset.
        labels: The output names, in order. By default, those in `source`, or else in `data`.
        size: The input size: one side, or (height, width). By default, the one in `source`, or
            else the backbone's.
        mean: Subtracted from [0, 1] pixels: one value, or three. The default is likewise.
        std: Divides the pixels after that. The default is likewise.
        transform_input: torchvision's option of GoogLeNet and Inception v3. By default, the
            setting that scores best on `data`.
        thresholds: The probability from which an output is positive: one, or one per output. By
            default, a checkpoint's own or 0.5; a zero-shot model's are fitted on `data`.
        prefix: The key prefix of the network, in a checkpoint that contains several.
        word_vectors: ML-GCN's word vectors: its .pkl file, or a .npy file.
        csra_lambda: CSRA's lambda. By default, the one in the file's name, as in `lam0.1`.
        head_activation: The activation of an MLP head, such as relu or gelu. By default, the one
            that scores clearly best on `data`.
        head_pooling: average or max, for a ResNet in an nn.Sequential. The default is likewise.
        prompt: A zero-shot model's text for each label, which replaces {}.
        model_output: What an ONNX graph returns: logits or probabilities. By default, detected.
        limit: The maximum number of images to score on, and to fit thresholds on. By default, the
            whole split is scored, and 1,000 images are used for fitting.
        device: auto, cpu, cuda or cuda:N.
        output: The model file to write.
        force: Overwrite `output` if it exists.
        watch: Receives notes and progress.
        **preprocessing: `crop_fraction` and the fields of `Preprocessing`, such as `resize` and
            `channels`. By default, those in `source`, or else a bilinear stretch.
    """
    options = ImportOptions(
        backbone=backbone,
        labels=to_label_list(labels),
        size=None if size is None else to_size(size),
        mean=None if mean is None else to_float_list("mean", mean),
        std=None if std is None else to_float_list("std", std),
        thresholds=None if thresholds is None else to_float_list("thresholds", thresholds),
        prompt=prompt,
        model_output=model_output,
        prefix=prefix,
        word_vectors=None if word_vectors is None else Path(word_vectors),
        csra_lambda=csra_lambda,
        head_activation=head_activation,
        head_pooling=head_pooling,
        transform_input=transform_input,
        preprocessing=normalize_preprocessing_options(preprocessing),
    )
    check_preprocessing_options(preprocessing)
    check_model_output(model_output)
    if model_output and not is_onnx_file(str(source)):
        raise MlatError(f"`model_output` is for an ONNX file, which {source} is not. Remove it.")
    if limit is not None and limit < 1:
        raise MlatError(f"`limit` must be at least 1, not {limit}.")
    output = Path(output)
    torch_device = choose_device(device)
    import_network = find_importer(str(source), options)
    if Path(source).is_file() and output.exists() and output.samefile(source):
        raise MlatError(f"{output} is the checkpoint itself. Give `output` another path.")
    check_path_writable(output, force=force)
    with forward_notes(watch) as watch:
        data_sources = to_data_sources(data)
        dataset = open_sources(data_sources) if data_sources else None
        if dataset and limit:
            dataset = limit_splits(dataset, limit)
        options = replace(options, data_labels=dataset.labels if dataset else ())
        imported = import_network(str(source), options)
        for name in SOURCE_OPTIONS:
            if getattr(options, name) is not None and name not in imported.used_options:
                raise MlatError(f"`{name}` does not apply to {source}. Remove it.")
        stored_sources = serialize_sources(data_sources, output) if data_sources else []
        candidates = _create_candidates(imported, stored_sources, output, torch_device)
        if imported.needs_thresholds and thresholds is None:
            candidates = {
                note: fit_thresholds(model, dataset, limit, watch)
                for note, model in candidates.items()
            }
        is_order_known = bool(options.labels) or imported.needs_thresholds
        model = select_model(candidates, imported, dataset, watch, is_order_known=is_order_known)
    check_path_writable(output, force=force)
    inputs = {"checkpoint": imported.source_digest}
    write_model(output, model.card, model.module.state_dict(), 0, inputs)
    return hide_missing_gradients(model)
