"""Select the gradient that an attack plan uses on a model, and cache its backend."""

from collections.abc import Sequence
from functools import partial
from threading import RLock

from torch import Tensor

from mlat.attacks.adaptive_options import DEFAULT_EOT_DRAW_COUNT
from mlat.attacks.context import Batch
from mlat.attacks.gradient_check import GradientCheck
from mlat.attacks.gradient_repair import GradientSelector, GradientSource, create_no_gradient_error
from mlat.attacks.planning import AttackPlan, plan_query_fallback, supports_queries
from mlat.attacks.prior import SurrogatePrior
from mlat.gradients.autograd import AutogradBackend
from mlat.gradients.base import GradientBackend
from mlat.gradients.ensemble import EnsembleBackend, find_shared_outputs
from mlat.gradients.selection import select_backend
from mlat.models.base import Model, ModelCapabilities, is_differentiable
from mlat.models.input_conversion import convert_images
from mlat.models.stochastic_model import get_stochastic_model
from mlat.runtime.precision import choose_gradient_precision


class GradientProvider:
    """Builds each gradient backend on first use, and keeps it for later plans. It is thread-safe.

    A backend is verified on the `first_image` of the call that builds it.

    Args:
        model: The attacked model.
        surrogates: Models whose gradients are averaged with its own, or which are a prior.
        precision: fp32, bf16, int8 or auto.
        backend_name: One of `BACKEND_NAMES`.
    """

    def __init__(
        self, model: Model, surrogates: Sequence[Model], precision: str, backend_name: str
    ) -> None:
        self.model = model
        self.surrogates = surrogates
        self.precision = precision
        self.backend_name = backend_name
        self._models = [model, *surrogates]
        self._backends: dict[tuple[str, bool, GradientSource | None], GradientBackend] = {}
        self._prior_backends: dict[str, list[GradientBackend]] = {}
        self._selector: GradientSelector | None = None
        self._lock = RLock()

    def get_surrogates(self, plan: AttackPlan) -> Sequence[Model]:
        """Return the surrogates that `plan` uses, and raise if it can't use one of them."""
        if "gradients" in plan.spec.requires:
            for surrogate in self.surrogates:
                find_shared_outputs(self.model, surrogate)
        return self.surrogates if plan.spec.uses_surrogates else ()

    def get_requested_precision(self, plan: AttackPlan) -> str:
        """Return fp32, bf16 or int8. A backend that fails its verification uses fp32."""
        if plan.spec.is_query_attack and not self.get_surrogates(plan):
            return "fp32"
        # A minimum-norm method needs finer margins than bf16 has, and an unrounded gradient.
        if self.precision == "auto" and plan.spec.is_minimum_norm:
            return "fp32"
        return choose_gradient_precision(self.precision, self.model.device)

    def get_source(self, plan: AttackPlan, first_image: Batch) -> GradientSource | None:
        """Return the model's gradient that `plan` uses, or None if the model has none."""
        if not is_differentiable(self.model):
            return None
        straight_through = plan.config.adaptive.straight_through
        if "adaptive" not in plan.spec.requires:
            straight_through = bool(straight_through)
        with self._lock:
            if self._selector is None:
                self._selector = GradientSelector(self.model, first_image)
            return self._selector.select_source(straight_through)

    def get_draw_count(self, plan: AttackPlan) -> int:
        """Return how many draws each gradient of `plan` is averaged over."""
        is_averaged = get_stochastic_model(self.model) and "gradients" in plan.spec.requires
        return plan.config.adaptive.eot_draws or (DEFAULT_EOT_DRAW_COUNT if is_averaged else 1)

    def allows_fallback(self, plan: AttackPlan) -> bool:
        """Return whether `plan` may fall back to the query attack."""
        config = plan.config
        return config.adaptive.allows_fallback(plan.spec.requires) and supports_queries(
            config.norm, config.eps
        )

    def resolve_plan(self, plan: AttackPlan, first_image: Batch) -> AttackPlan:
        """Return `plan`, or the query attack that replaces it on a model with no gradient."""
        if self.allows_fallback(plan) and not self.get_source(plan, first_image):
            return plan_query_fallback(plan)
        return plan

    def describe_adaptations(self, plan: AttackPlan, first_image: Batch) -> list[str]:
        """Return a note for each adaptive technique that the resolved `plan` uses on all images."""
        notes = []
        if "gradients" not in plan.spec.requires:
            if plan.is_fallback:
                notes.append("Query attack, since the model has no gradient")
        elif (source := self.get_source(plan, first_image)) and source.repair:
            notes.append("Straight-through gradient")
        if (draw_count := self.get_draw_count(plan)) > 1:
            notes.append(f"Gradients averaged over {draw_count} random draws")
        return notes

    def _select_backends(
        self, models: Sequence[Model], plan: AttackPlan, first_image: Batch, *, smooth_relu: bool
    ) -> list[GradientBackend]:
        sample = first_image.clean.to(self.model.device).float() / 255
        select = partial(
            select_backend,
            precision=self.get_requested_precision(plan),
            name=self.backend_name,
            smooth_relu=smooth_relu,
        )
        backends: list[GradientBackend] = []
        for model in models:
            is_attacked = model is self.model and "gradients" in plan.spec.requires
            source = self.get_source(plan, first_image) if is_attacked else None
            if not is_differentiable(model) or (is_attacked and not source):
                raise create_no_gradient_error(plan.spec.name, model, is_attacked=is_attacked)
            resized = convert_images(sample, model.card)
            if source and source.repair:
                smooth = smooth_relu and not model.capabilities.is_thread_safe
                backends.append(AutogradBackend(source.repair, smooth_relu=smooth))
            elif get_stochastic_model(model):  # Tracing would freeze one draw.
                backends.append(select(model.module, ModelCapabilities(), resized))
            else:
                backends.append(select(model.module, model.capabilities, resized))
        return backends

    def get_prior(
        self, plan: AttackPlan, first_image: Batch, heads: Sequence[Tensor]
    ) -> SurrogatePrior:
        """Return the surrogates as a query attack's prior. `heads` has one head per surrogate."""
        precision = self.get_requested_precision(plan)
        with self._lock:
            if precision not in self._prior_backends:
                self._prior_backends[precision] = self._select_backends(
                    self.surrogates, plan, first_image, smooth_relu=True
                )
        return SurrogatePrior(self.surrogates, self._prior_backends[precision], heads)

    def get_backend(self, plan: AttackPlan, first_image: Batch) -> GradientBackend | None:
        """Return the backend of `plan`, or None if its method needs no gradients."""
        if "gradients" not in plan.spec.requires:
            return None
        precision = self.get_requested_precision(plan)
        smooth_relu = "smooth_relu" in plan.spec.requires
        key = precision, smooth_relu, self.get_source(plan, first_image)
        with self._lock:
            if key not in self._backends:
                members = self._select_backends(
                    self._models, plan, first_image, smooth_relu=smooth_relu
                )
                backend = EnsembleBackend(self._models, members) if self.surrogates else members[0]
                self._backends[key] = backend
        return self._backends[key]

    def get_check(self, plan: AttackPlan, first_image: Batch) -> GradientCheck:
        """Return the check for useless gradients. `plan` must use the model's gradient."""
        source = self.get_source(plan, first_image)
        backend = self.get_backend(plan, first_image)
        assert source and backend
        # The attack's own gradient takes less time and memory, but bf16 is too coarse to test.
        if self.surrogates or backend.name != "fused" or backend.precision == "bf16":
            return source.check
        return source.check.replace_backend(backend)
