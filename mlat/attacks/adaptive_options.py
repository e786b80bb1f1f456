"""The options that force or forbid each adaptive technique. It imports no torch."""

from collections.abc import Collection
from dataclasses import asdict, dataclass
from typing import Any

from mlat.arguments import to_positive_int
from mlat.errors import MlatError

DEFAULT_EOT_DRAW_COUNT = 4
# Per image, after a gradient attack has failed on it.
DEFAULT_FALLBACK_QUERY_COUNT = 1000


@dataclass(frozen=True)
class AdaptiveOptions:
    """None leaves a decision to mlat.

    Attributes:
        straight_through: Whether to use a straight-through gradient.
        eot_draws: The draws of a stochastic model that each gradient is averaged over.
        query_fallback: Whether failures of a gradient attack are attacked again with queries.
    """

    straight_through: bool | None = None
    eot_draws: int | None = None
    query_fallback: bool | None = None

    def __post_init__(self) -> None:
        if self.eot_draws is not None:
            object.__setattr__(self, "eot_draws", to_positive_int("eot_draws", self.eot_draws))
        for name in ("straight_through", "query_fallback"):
            if not isinstance(value := getattr(self, name), bool | None):
                raise MlatError(f"`{name}` must be True, False or None, not {value!r}.")

    def allows_fallback(self, requirements: Collection[str]) -> bool:
        """Return whether a method with `requirements` may fall back to a query attack."""
        return "adaptive" in requirements if self.query_fallback is None else self.query_fallback

    def to_json(self) -> dict[str, Any]:
        """Return the options that are set. The keys are part of the file format."""
        return {name: value for name, value in asdict(self).items() if value is not None}
