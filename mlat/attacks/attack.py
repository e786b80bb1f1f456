"""Attack tensors, with no files."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass, fields
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from mlat.attacks.context import Batch
from mlat.attacks.gradient_check import describe_masked_failures
from mlat.attacks.planning import AttackOptions, Method, check_surrogates_used, plan_attacks
from mlat.attacks.registry import DEFAULT_METHOD
from mlat.attacks.runner import AttackRunner
from mlat.errors import MlatError
from mlat.goals.batch import BatchGoalSelector
from mlat.models.base import Model, compute_finite_logits, is_model
from mlat.models.loaders.prediction_function import PredictionFunction
from mlat.models.loaders.torch_module import has_outdated_activation, use_eval_mode, wrap_module
from mlat.progress import Watcher, forward_notes
from mlat.runtime.batching import choose_batch_size
from mlat.runtime.devices import choose_device
from mlat.seeding import derive_image_seed
from mlat.typing import Rows

logger = logging.getLogger(__name__)

InMemoryModel: TypeAlias = nn.Module | PredictionFunction | Model

SHARED_OPTIONS = {field.name for field in fields(AttackOptions)} - {"method_options"}


@dataclass(frozen=True)
class AttackResult:
    """One row per input image, on the input's device.

    Attributes:
        images: The perturbed images in [0, 1], (N, C, H, W). An ineligible one is unchanged.
        eligible: Whether the attack type applies to the image, (N,).
        success: Whether `images` meets the whole goal, (N,).
        flipped: Whether all the attacked labels changed, (N,).
        logits: The model's logits on `images`, (N, labels).
        clean_logits: Its logits on the input, (N, labels).
        target: The prediction that the goal requires, bool (N, labels).
        attacked: The labels selected to flip, bool (N, labels).
        gradients: The backward passes used, (N,).
        queries: The evaluations that a query attack made, (N,).
        masked: Whether a failure comes from a useless gradient, and so shows no robustness, (N,).
        hold_rate: On a stochastic model, the fraction of fresh draws on which `images` meets the
            goal, (N,). NaN where `logits` do not meet it, and on any other model.
    """

    images: Tensor
    eligible: Tensor
    success: Tensor
    flipped: Tensor
    logits: Tensor
    clean_logits: Tensor
    target: Tensor
    attacked: Tensor
    gradients: Tensor
    masked: Tensor
    queries: Tensor
    hold_rate: Tensor


def convert_to_pixel_units(images: Tensor, *, quantize: bool = False) -> Tensor:
    """Validate (N, C, H, W) in [0, 1] or uint8, and return it as float32 in 0-255 units."""
    if images.ndim != 4 or not len(images):
        raise MlatError(f"images must be (N, channels, H, W), not {tuple(images.shape)}.")
    if images.dtype == torch.uint8:
        return images.float()
    minimum, maximum = images.detach().aminmax()
    if not 0 <= minimum <= maximum <= 1:
        raise MlatError(
            f"images run from {minimum:.3g} to {maximum:.3g}, but pixels must be in [0, 1]. "
            "Move any normalization into the model."
        )
    clean = images.detach().float() * 255
    if quantize and (clean - clean.round()).abs().max() > 1e-3:
        raise MlatError("`quantize` needs 8-bit images. Pass (255 * images).round().byte().")
    return clean.round() if quantize else clean


class Attack:
    """An attack that is prepared on its first call, and then called for each batch.

    Args:
        model: A module from pixels in [0, 1] to logits or probabilities, a prediction function, or
            a model from `load_model`. A module is used as it is, in eval mode, so the attack
            follows its training. Its mode and its parameters' `.grad` are left as they were.
        method: A method's name, a `package.module:function` string, or a function.
        surrogates: Models whose gradients are averaged with its own, or which suggest directions
            to `query`.
        labels: The names of a module's outputs.
        thresholds: A module's decision threshold as a probability, or one per label.
        model_output: What a module returns: logits or probabilities. By default, it is detected.
        freeze: Attack a frozen float32 copy of each module. That takes longer to prepare, but
            allows the fused backend, which is faster.
        precision: Of the gradients: fp32, bf16, int8, or auto for the fastest on the device.
        backend: fused, unfused, autograd, or auto for the fastest that applies.
        device: Where to compute. By default, a frozen copy goes to the images' device.
        batch_size: Images per forward pass. By default it depends on the device.
        seed: Seeds the goals and the random starts. Each call continues the sequence.
        watch: Receives the notes, which otherwise go to `logging`.
        **options: `eps`, `steps`, `step_size`, `norm`, `early_stop`, `quantize`, `diversity`,
            `smoothing`, `queries`, `straight_through`, `eot_draws` and `query_fallback`, as in
            `mlat attack`, and the method-specific options.
    """

    def __init__(
        self,
        model: InMemoryModel,
        method: Method = DEFAULT_METHOD,
        *,
        surrogates: Sequence[InMemoryModel] = (),
        labels: Sequence[str] | None = None,
        thresholds: float | Sequence[float] | None = None,
        model_output: str | None = None,
        freeze: bool = False,
        precision: str = "auto",
        backend: str = "auto",
        device: str | None = None,
        batch_size: int | None = None,
        seed: int = 0,
        watch: Watcher | None = None,
        **options: Any,
    ) -> None:
        shared = {name: options.pop(name) for name in SHARED_OPTIONS & set(options)}
        self._plan, *others = plan_attacks(method, AttackOptions(**shared, method_options=options))
        if others:
            raise MlatError("An Attack takes one `method` and one `eps`. Create one for each.")
        if is_model(model) and (labels or thresholds is not None or model_output):
            raise MlatError(
                "`labels`, `thresholds` and `model_output` describe a module; "
                f"{model.name} has its own."
            )
        check_surrogates_used([self._plan], len(surrogates))
        self._sources = [model, *surrogates]
        self._description = {
            "labels": labels,
            "thresholds": thresholds,
            "model_output": model_output,
        }
        self._freeze = freeze
        self._precision = precision
        self._backend = backend
        self._device = device
        self._batch_size = batch_size
        self._seed = seed
        self._watch = watch
        self._image_count = 0
        self._prepared: dict[torch.Size, tuple[AttackRunner, BatchGoalSelector]] = {}
        self._first_images: dict[torch.Size, Batch] = {}

    def _wrap_model(self, source: InMemoryModel, images: Tensor, **description: Any) -> Model:
        if is_model(source):
            return source
        assert callable(source)
        weight = None
        if isinstance(source, nn.Module) and not self._freeze:
            weight = next(source.parameters(), None)
        device = choose_device(self._device or str((images if weight is None else weight).device))
        _, channel_count, height, width = images.shape
        return wrap_module(
            source,
            device,
            size=(height, width),
            channel_count=channel_count,
            number_outputs=True,
            copy=self._freeze,
            **description,
        )

    def _wrap_surrogate(self, source: InMemoryModel, images: Tensor, model: Model) -> Model:
        labels = getattr(source, "labels", None)
        if labels is None and not is_model(source):
            labels = model.card.labels
            if self._plan.spec.is_query_attack:  # A backbone's outputs must match no label.
                output_count = len(self._wrap_model(source, images).card.labels)
                if output_count != len(labels):
                    labels = [f"feature {index}" for index in range(output_count)]
        return self._wrap_model(source, images, labels=labels)

    def _is_prepared(self, image_shape: torch.Size) -> bool:
        if image_shape not in self._prepared:
            return False
        runner, _ = self._prepared[image_shape]
        return not any(map(has_outdated_activation, (runner.model, *runner.surrogates)))

    def _prepare_runner(self, images: Tensor) -> tuple[AttackRunner, BatchGoalSelector]:
        source, *others = self._sources
        model = self._wrap_model(source, images, **self._description)
        if images.shape[2:] != model.card.size:
            raise MlatError(
                f"{model.name} takes images of size {model.card.size}, "
                f"not {tuple(images.shape[2:])}. Resize them first."
            )
        channel_count = model.card.preprocessing.channel_count
        # A bare module may take any number of channels, unless it is declared to be grey.
        is_declared = channel_count == 1 or not isinstance(source, nn.Module)
        if is_declared and images.shape[1] != channel_count:
            raise MlatError(
                f"{model.name} takes images with {channel_count} channel(s), "
                f"not {images.shape[1]}. Convert them first."
            )
        surrogates = [self._wrap_surrogate(item, images, model) for item in others]
        runner = AttackRunner(
            model,
            surrogates,
            precision=self._precision,
            backend=self._backend,
            batch_size=self._batch_size,
        )
        return runner, BatchGoalSelector(model)

    @torch.inference_mode(False)
    def __call__(
        self,
        images: Tensor,
        *,
        type: str | None = None,
        label: str | int | None = None,
        nodes: int | None = None,
        k: int | None = None,
        goal: str = "exact",
        target: Tensor | None = None,
    ) -> AttackResult:
        """Attack one batch.

        Args:
            images: (N, C, H, W), in [0, 1] or uint8.
            type: Which labels to flip, as `--type`. The default is hide-single.
            label: The name or index of the label, for reduction and augmentation.
            nodes: How many outputs to flip, for flip and hide-nodes.
            k: For top-k, the number of highest scores to remove the labels from.
            goal: What else must flip or hold, as `--goal`.
            target: Instead of `type`, the required predictions, (N, labels) of 0 and 1.
        """
        if target is not None and (type or label is not None or nodes or k):
            raise MlatError(
                "`target` already says what to flip. Omit `type`, `label`, `nodes` and `k`."
            )
        clean = convert_to_pixel_units(images, quantize=self._plan.config.quantize)
        with ExitStack() as stack:
            stack.enter_context(forward_notes(self._watch))
            for source in self._sources:
                if isinstance(source, nn.Module) and not self._freeze:
                    stack.enter_context(use_eval_mode(source))
            if not self._is_prepared(clean.shape[1:]):
                self._first_images.pop(clean.shape[1:], None)
                self._prepared[clean.shape[1:]] = self._prepare_runner(clean)
            runner, selector = self._prepared[clean.shape[1:]]
            model = runner.model
            parts = clean.split(choose_batch_size(self._batch_size, model.card.size, model.device))
            logits = torch.cat([compute_finite_logits(model, part / 255).cpu() for part in parts])
            ids = [str(self._image_count + row) for row in range(len(clean))]
            self._image_count += len(clean)
            if target is None:
                seeds = [derive_image_seed(self._seed, item, "labels") for item in ids]
                goals = selector.select_goals(logits, seeds, type, goal, label, nodes, k)
            else:
                goals = selector.convert_target(logits, target, goal)
            seeds = [derive_image_seed(self._seed, item, "attack") for item in ids]
            batch = Batch(clean, logits, goals.criterion, seeds)
            result = self._attack_batch(runner, batch, goals.target, goals.attacked)
        if images.is_floating_point():  # Scaling by 255 and back may change the last bit.
            is_ineligible = ~result.eligible
            result.images[is_ineligible] = images.detach()[is_ineligible].float()
        return result

    def _attack_batch(
        self, runner: AttackRunner, batch: Batch, target: Tensor, attacked: Tensor
    ) -> AttackResult:
        device = batch.clean.device
        is_eligible = attacked.any(1)
        eligible_rows = is_eligible.nonzero()[:, 0]

        def read_batch(indices: Rows) -> Batch:
            return batch.select_indices(eligible_rows[indices])

        images = batch.clean.clone()
        columns = {name: torch.zeros_like(is_eligible) for name in ("success", "flipped", "masked")}
        columns["logits"] = batch.clean_logits.clone()
        columns["hold_rate"] = torch.full((len(is_eligible),), torch.nan)
        for name in ("gradients", "queries"):
            columns[name] = torch.zeros_like(is_eligible, dtype=torch.int32)
        if row_count := len(eligible_rows):
            first_image = self._first_images.setdefault(images.shape[1:], read_batch(np.arange(1)))
            for indices, result in runner.iterate_results(
                self._plan, np.arange(row_count), row_count, read_batch, first_image=first_image
            ):
                rows = eligible_rows[indices]
                images[rows.to(device)] += result.delta.to(device)
                for name, column in columns.items():
                    column[rows] = getattr(result, name)
        else:
            logger.warning(
                f"None of the {len(images)} image(s) is eligible for this goal, so none was "
                "attacked, which is no sign of robustness."
            )
        if masked_count := int(columns["masked"].sum()):
            is_query_attack = self._plan.spec.is_query_attack
            failures = describe_masked_failures(masked_count, is_query_attack=is_query_attack)
            logger.warning(f"Of {row_count} images, {failures}.")
        columns |= {
            "eligible": is_eligible,
            "clean_logits": batch.clean_logits,
            "target": target,
            "attacked": attacked,
        }
        return AttackResult(
            images / 255, **{name: item.to(device) for name, item in columns.items()}
        )


def attack_images(
    model: InMemoryModel,
    images: Tensor,
    *,
    type: str | None = None,
    label: str | int | None = None,
    nodes: int | None = None,
    k: int | None = None,
    goal: str = "exact",
    target: Tensor | None = None,
    **options: Any,
) -> AttackResult:
    """Attack `images` once, on a frozen copy of `model`. The keywords are those of `Attack`."""
    attack = Attack(model, **{"freeze": True, **options})
    return attack(images, type=type, label=label, nodes=nodes, k=k, goal=goal, target=target)
