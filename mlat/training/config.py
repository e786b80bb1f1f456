"""The training options, which `train`, `extend` and `harden` take as keywords."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from mlat.data.dataset import MultiLabelDataset
from mlat.data.preprocessing_options import OPTION_NAMES, check_preprocessing_options
from mlat.data.source import DataSource
from mlat.errors import MlatError, create_unknown_error, get_choice
from mlat.models.architectures import ARCHITECTURES
from mlat.training.adversarial.recipes import (
    ADVERSARIAL_RECIPES,
    AdversarialSettings,
    resolve_adversarial_settings,
)
from mlat.training.recipes import Recipe, choose_recipe
from mlat.typing import PathLike


@dataclass(frozen=True)
class TrainingConfig:
    """The options of `mlat train`. A value of None selects the recipe's value.

    Attributes:
        data: The datasets to train on. Empty selects the built-in shapes.
        graph: A graph file or a shipped graph's name. Its abstract nodes become outputs.
        arch: The name of the head and its loss.
        recipe: "default", "paper1" or "paper2". With `adversarial`: "default", "n-fgsm" or "pgd".
        backbone: The name of a timm model.
        size: The input size in pixels, as (height, width).
        epochs: The number of passes over the training split.
        batch_size: Images per step, summed over all processes.
        learning_rate: The peak learning rate of the head.
        pretrained: Whether to initialize the backbone with its published weights.
        frozen: Whether to train only the head, on cached features.
        augment: Whether to apply random crops and horizontal flips.
        glove: A GloVe text file with the label vectors of ML-GCN. None selects WordNet.
        tune_thresholds: Whether to fit the thresholds on the validation split.
        precision: "auto", "fp32" or "bf16".
        device: "auto", "cpu", "cuda" or "cuda:N".
        seed: Seeds the initial weights, the image order and the augmentation.
        preprocessing: Options such as `resize` and `channels`, which `from_keywords` takes as
            separate keywords. The default is a bilinear stretch.
        adversarial: The budget of adversarial training, for pixels in [0, 1]. None disables it.
        norm: The norm of `adversarial`, "linf" or "l2". None selects "linf".
        clean_weight: The weight of the clean images in adversarial training, from 0 to 1.
    """

    data: Sequence[DataSource] = ()
    graph: PathLike | None = None
    arch: str = "linear"
    recipe: str = "default"
    backbone: str | None = None
    size: tuple[int, int] | None = None
    epochs: int | None = None
    batch_size: int | None = None
    learning_rate: float | None = None
    pretrained: bool | None = None
    frozen: bool | None = None
    augment: bool | None = None
    glove: Path | None = None
    tune_thresholds: bool = False
    precision: str = "auto"
    device: str = "auto"
    seed: int = 0
    preprocessing: Mapping[str, Any] = field(default_factory=dict)
    adversarial: float | None = None
    norm: str | None = None
    clean_weight: float | None = None

    @classmethod
    def from_keywords(
        cls,
        *,
        data: PathLike | DataSource | Sequence[PathLike | DataSource] | None = None,
        size: int | Sequence[int] | None = None,
        glove: PathLike | None = None,
        **options: Any,
    ) -> "TrainingConfig":
        """Create a config. `data` may be one value or a list, and `size` one int or a pair."""
        names = [entry.name for entry in fields(cls) if entry.name != "preprocessing"]
        names += OPTION_NAMES
        for name in options:
            if name not in names:
                raise create_unknown_error("training option", name, names)
        given = {name: options.pop(name, None) for name in OPTION_NAMES}
        preprocessing = {name: value for name, value in given.items() if value is not None}
        check_preprocessing_options(preprocessing)
        sources = [data] if isinstance(data, str | os.PathLike | DataSource) else data or []
        if size is not None:
            options["size"] = tuple(size) if isinstance(size, Sequence) else (size, size)
        return cls(
            data=[
                source if isinstance(source, DataSource) else DataSource(os.fspath(source))
                for source in sources
            ],
            glove=Path(glove) if glove else None,
            preprocessing=preprocessing,
            **options,
        )

    def check_default_options(self, names: Sequence[str]) -> None:
        """Raise if the preprocessing or one of `names` is set, since a `source` model fixes it."""
        defaults = TrainingConfig()
        changed = [name for name in names if getattr(self, name) != getattr(defaults, name)]
        if changed := [*changed, *self.preprocessing]:
            raise MlatError(
                f"`{changed[0]}` has no effect with `source`, which fixes it. Remove it."
            )

    def resolve_adversarial_settings(self) -> AdversarialSettings | None:
        """Validate the options of adversarial training. Return None without `adversarial`."""
        if self.adversarial is not None:
            if self.frozen:
                raise MlatError(
                    "`adversarial` trains every layer, since a head alone can't make fragile "
                    "features robust. Remove `frozen`."
                )
            return resolve_adversarial_settings(
                self.adversarial, self.norm, self.recipe, self.clean_weight
            )
        names = [name for name in ("norm", "clean_weight") if getattr(self, name) is not None]
        if self.recipe != "default" and self.recipe in ADVERSARIAL_RECIPES:
            names.append(f'recipe="{self.recipe}"')
        if names:
            raise MlatError(f"`{names[0]}` needs a budget. Add `adversarial`, such as 2/255.")
        return None

    def resolve_recipe(self, data: MultiLabelDataset) -> Recipe:
        """Return the recipe for `data`, overridden by the options that are not None."""
        settings = self.resolve_adversarial_settings()
        image_count = len(data.splits.get("train", ()))
        recipe = choose_recipe(
            "default" if settings else self.recipe,
            self.arch,
            data.layout,
            image_count,
            frozen_arch=get_choice("arch", self.arch, ARCHITECTURES).frozen and not settings,
            backbone=self.backbone,
            size=self.size,
            batch_size=self.batch_size,
            pretrained=self.pretrained,
            frozen=self.frozen,
            augment=self.augment,
        )
        if settings:
            recipe = settings.recipe.override_schedule(recipe, image_count)
        schedule: dict[str, Any] = {"epochs": self.epochs, "learning_rate": self.learning_rate}
        return replace(
            recipe, **{name: value for name, value in schedule.items() if value is not None}
        )
