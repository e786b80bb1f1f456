"""Load a model from the user's code: a torch module or a prediction function."""

import logging
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from pkgutil import resolve_name
from typing import cast

import torch
from torch import Tensor, nn

from mlat.artifacts.model_file import ModelCard, broadcast_values
from mlat.data.preprocessing_options import PreprocessingLike
from mlat.errors import MlatError, get_first_line
from mlat.hashing import compute_digest
from mlat.models.base import Model, ModelCapabilities
from mlat.models.black_box import BlackBoxModel
from mlat.models.copying import copy_module
from mlat.models.determinism import make_classifier_repeatable
from mlat.models.loaders.arguments import Size, to_float_list, to_image_size, to_label_list
from mlat.models.loaders.input_adapters import adapt_inputs, resolve_preprocessing
from mlat.models.loaders.output_adapters import LogOdds, adapt_to_logits, detect_probabilities
from mlat.models.loaders.prediction_function import (
    FunctionModule,
    PredictionFunction,
    requires_argument,
)
from mlat.models.loaders.registry import ModelSource
from mlat.models.loaders.source_files import SourceRecorder
from mlat.models.randomness import find_generators, seed_generators_temporarily
from mlat.models.stochastic_model import REFERENCE_SEEDS, StochasticModel
from mlat.models.torch_model import CodeHashes, TorchModel, create_probe_images
from mlat.runtime.precision import disable_reduced_precision

logger = logging.getLogger(__name__)

DEFAULT_SIZE = (224, 224)


@contextmanager
def use_eval_mode(module: nn.Module) -> Iterator[None]:
    """Put `module` in eval mode, and then restore the mode of each of its submodules."""
    # `train` is recursive, so a shared submodule is restored after each of its parents.
    modes = [(item, item.training) for _, item in module.named_modules(remove_duplicate=False)]
    module.eval()
    try:
        yield
    finally:
        for submodule, was_training in modes:
            if submodule.training != was_training:
                submodule.train(was_training)  # An override may do more, as unmerging LoRA weights.


def _create_frozen_copy(module: nn.Module, device: torch.device) -> nn.Module:
    try:
        return copy_module(module).to(device, torch.float32).eval().requires_grad_(False)
    except Exception as error:  # The user's code may raise any exception type.
        raise MlatError(
            f"Can't copy the model to {device}: {get_first_line(error)}. It must support "
            "copy.deepcopy and Module.to."
        ) from error


def _check_module_usable_in_place(module: nn.Module, device: torch.device) -> None:
    for parameter in module.parameters():
        if (parameter.dtype, parameter.device) != (torch.float32, device):
            raise MlatError(
                f"The module has {parameter.dtype} weights on {parameter.device}, but float32 on "
                f"{device} is needed. Convert it, or pass `freeze=True` to attack a copy."
            )


def _import_model(import_string: str) -> nn.Module | PredictionFunction:
    try:
        target = resolve_name(import_string)
        is_model = isinstance(target, nn.Module) or (
            not isinstance(target, type) and requires_argument(target)
        )
        model = target if is_model and callable(target) else target()
    except Exception as error:  # The user's code may raise any exception type.
        raise MlatError(
            f"Can't load {import_string}: {type(error).__name__}: {get_first_line(error)}."
        ) from error
    if not callable(model):
        raise MlatError(
            f"{import_string} returned a {type(model).__name__}; it must return a torch module or "
            "a prediction function."
        )
    return cast(nn.Module | PredictionFunction, model)


def _hash_code(
    module: nn.Module, module_names: set[str], probe_logits: Tensor, recorder: SourceRecorder
) -> CodeHashes:
    """Hash the user's code, so that no earlier run is reused for an edited model."""
    files = recorder.hash_files(module_names | {type(item).__module__ for item in module.modules()})
    structure = re.sub(r" at 0x[0-9a-f]+", "", repr(module))
    # The logits cover untracked inputs. Rounding makes them independent of the thread count.
    scale = probe_logits.nan_to_num(0, 0, 0).abs().max().item() or 1.0
    rounded_logits = (f"{scale:.2e}", (200 * probe_logits / scale).round().add(0.0).tolist())
    return CodeHashes(compute_digest(structure, rounded_logits, sorted(files.values())), files)


def _resolve_size(name: str, module: object, size: Size | None) -> tuple[int, int]:
    size = getattr(module, "input_size", None) if size is None else size
    if size is None:
        logger.warning(f"{name} states no input_size, so images are 224x224. `size` changes that.")
        return DEFAULT_SIZE
    return to_image_size(size)


def _resolve_labels(
    name: str, labels: Sequence[str], data_labels: Sequence[str], output_count: int
) -> tuple[str, ...]:
    if not labels and len(data_labels) == output_count:
        logger.warning(
            f"{name} states no labels, so its outputs are taken to be the data's, in order."
        )
        labels = data_labels
    if len(labels) != output_count:
        raise MlatError(
            f"{name} has {output_count} outputs and {len(labels)} names. Name them all with "
            "`labels`, or in the module's labels attribute."
        )
    return tuple(labels)


def wrap_module(
    source: str | nn.Module | PredictionFunction,
    device: torch.device,
    *,
    labels: Sequence[str] | None = None,
    size: Size | None = None,
    thresholds: float | Sequence[float] | None = None,
    model_output: str | None = None,
    data_labels: Sequence[str] = (),
    preprocessing: PreprocessingLike | None = None,
    channel_count: int = 3,
    number_outputs: bool = False,
    copy: bool = True,
) -> Model:
    """Return user code as a `Model`. Its files and weights are hashed on first use of the hashes.

    Args:
        source: A module, a prediction function, or a `package.module:function` that returns one.
        device: Where the model runs.
        labels: The output names. By default, the module's `labels` attribute.
        size: One side, or (height, width). By default, its `input_size` attribute.
        thresholds: One probability, or one per output. By default, its `thresholds` attribute.
        model_output: logits or probabilities. By default, its attribute, or else detected.
        data_labels: Names for unnamed outputs, if the counts match.
        preprocessing: Options that override its `preprocessing` attribute.
        channel_count: The number of input channels, unless the preprocessing is grey.
        number_outputs: Name unnamed outputs by their indices.
        copy: Use a frozen float32 copy. If False, the model uses the module's current weights, and
            the caller must wrap this call and every use in `use_eval_mode`.
    """
    if isinstance(source, str):
        name = source
        recorder = SourceRecorder(source.partition(":")[0])
        with recorder.record_files():
            module = _import_model(source)
    else:
        name = getattr(source, "__name__", type(source).__name__)
        recorder = SourceRecorder()
        module = source
    size = _resolve_size(name, module, size)
    labels = to_label_list(labels) or to_label_list(getattr(module, "labels", None))
    body: nn.Module
    module_names = set()
    if not isinstance(module, nn.Module):
        body = FunctionModule(module, name)
        module_names.add(getattr(module, "func", module).__module__)  # `func` is a partial's.
    elif copy:
        body = _create_frozen_copy(module, device)
    else:
        _check_module_usable_in_place(module, device)
        body = module
    preprocessing = resolve_preprocessing(module, size, channel_count, preprocessing)
    channel_count = 1 if preprocessing.channels == "grey" else channel_count
    body = adapt_inputs(body, preprocessing)
    probe_images = create_probe_images(size, channel_count, device)
    generators = find_generators(body, device)
    with (
        torch.no_grad(),
        disable_reduced_precision(device),
        seed_generators_temporarily(generators, 0),
    ):
        classifier = adapt_to_logits(
            body,
            probe_images,
            recorder.record_files(),
            model_output=model_output or getattr(module, "model_output", None),
            label_count=len(labels or data_labels),
        )
        probe_logits = classifier(probe_images).clone()
        repeatable = make_classifier_repeatable(name, classifier, probe_images)
    if is_stochastic := repeatable is not classifier:
        logger.info(
            f"{name} is stochastic. Its prediction is the majority of {len(REFERENCE_SEEDS)} "
            "seeded draws."
        )
    output_count = probe_logits.shape[1]
    if not labels and number_outputs:
        labels = [str(index) for index in range(output_count)]
    if thresholds is None:
        thresholds = getattr(module, "thresholds", 0.5)
    card = ModelCard(
        arch="module",
        backbone=name,
        labels=_resolve_labels(name, labels, data_labels, output_count),
        size=size,
        mean=(0, 0, 0),
        std=(1, 1, 1),
        thresholds=broadcast_values(to_float_list("thresholds", thresholds), output_count),
        preprocessing=preprocessing,
    )
    if isinstance(classifier.head, LogOdds):
        classifier.head.thresholds = card.thresholds
    model = (StochasticModel if is_stochastic else TorchModel)(
        name,
        card,
        repeatable,
        ModelCapabilities(has_static_weights=copy),
        hash_code=cache(partial(_hash_code, body, module_names, probe_logits, recorder)),
        channel_count=channel_count,
    )
    return model if isinstance(module, nn.Module) else BlackBoxModel(model)


@torch.no_grad()
def has_outdated_activation(model: Model) -> bool:
    """Return whether a live module that was detected to return probabilities now returns logits.

    The logits of an untrained module can all lie in [0, 1].
    """
    if not isinstance(model, TorchModel) or model.capabilities.has_static_weights:
        return False
    head, body = model.module.head, model.module.body
    if not isinstance(head, LogOdds) or head.is_declared:
        return False
    images = create_probe_images(model.card.size, model.channel_count, model.device)
    with disable_reduced_precision(model.device):
        return not detect_probabilities(body, images, body(images.clone()))


def load_source(source: ModelSource, device: torch.device, data_labels: Sequence[str]) -> Model:
    """Wrap the module, function or import string in `source`. See `LOADERS`."""
    assert isinstance(source.source, str) or callable(source.source)
    model = wrap_module(
        source.source,
        device,
        labels=source.labels,
        size=source.size,
        thresholds=source.thresholds,
        model_output=source.model_output,
        data_labels=data_labels,
        preprocessing=source.preprocessing,
    )
    # Hashed now, since a later edit of the files would not change the loaded code.
    _ = model.source_files
    return model
