"""The resolved settings that an attack method receives."""

from dataclasses import asdict, dataclass, field
from typing import Any

from mlat.attacks.adaptive_options import AdaptiveOptions

NORM_NAMES = ("linf", "l2", "l1")


@dataclass(frozen=True)
class JsmaOptions:
    """The options of `jsma`.

    Attributes:
        near_threshold: Whether the saliency map counts only the preserved outputs that are near
            their thresholds, instead of all of them as in equation 13.
    """

    near_threshold: bool = False


@dataclass(frozen=True)
class AttackConfig:
    """Sizes are for pixels in [0, 1].

    Attributes:
        norm: One of `NORM_NAMES`.
        eps: The budget, or None for no limit.
        steps: The number of iterations.
        step_size: The norm of one step; 0 for a method that selects its own.
        early_stop: Whether to keep each image's first success.
        quantize: Whether the evaluator rounds images to 8 bits.
        diversity: Whether gradients are taken on randomly scaled and shifted images.
        smoothing: The deviation in pixels of a Gaussian blur on each gradient.
        queries: The limit on queries per image, for a method that makes them.
        options: An instance of the method's own options class, if it has one.
        adaptive: What is forced or forbidden on a model that hides its gradient.
        annealed_steps: The further iterations that `pgd` spends on images that fail after `steps`.
    """

    norm: str
    eps: float | None
    steps: int
    step_size: float = 0.0
    early_stop: bool = False
    quantize: bool = False
    diversity: bool = False
    smoothing: float = 0.0
    options: Any = None
    queries: int | None = None
    adaptive: AdaptiveOptions = field(default_factory=AdaptiveOptions)
    annealed_steps: int = 0

    def to_json(self) -> dict[str, Any]:
        """Return the settings as a run stores them. The keys are part of the file format."""
        settings = {
            "norm": self.norm,
            "eps": self.eps,
            "steps": self.steps,
            "step_size": self.step_size,
            "early_stop": self.early_stop,
            "quantize": self.quantize,
            "diversity": self.diversity,
            "smoothing": self.smoothing,
        }
        if self.queries is not None:  # Otherwise omitted, which keeps the identities of older runs.
            settings["queries"] = self.queries
        if self.annealed_steps:
            settings["annealed_steps"] = self.annealed_steps
        settings |= self.adaptive.to_json()
        return settings if self.options is None else asdict(self.options) | settings
