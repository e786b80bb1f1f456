"""Validate a user's attack options, and resolve them into a config for each method and budget."""

import json
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, get_type_hints

from mlat.arguments import to_list, to_positive_int
from mlat.attacks.adaptive_options import AdaptiveOptions
from mlat.attacks.config import NORM_NAMES, AttackConfig
from mlat.attacks.registry import (
    METHOD_SETTINGS,
    AttackFunction,
    AttackSpec,
    get_attack,
    list_attacks,
)
from mlat.errors import MlatError, create_unknown_error, format_list, get_first_line

Method = str | AttackFunction | AttackSpec

FALLBACK_METHOD = "query"
GRADIENT_SETTINGS = ("diversity", "smoothing", "straight_through", "eot_draws", "query_fallback")
# The total length of the steps at a small budget, in units of eps, as in Madry et al. (2018).
SMALL_BUDGET_PATH_LENGTH = 2.5


@dataclass(frozen=True)
class AttackOptions:
    """The requested options. None selects the method's default; see `AttackConfig`.

    `eps` is one budget or several. `method_options` holds the method-specific options.
    """

    eps: float | Sequence[float] | None = None
    steps: int | None = None
    step_size: float | None = None
    norm: str | None = None
    early_stop: bool = False
    quantize: bool = False
    diversity: bool = False
    smoothing: float = 0.0
    queries: int | None = None
    straight_through: bool | None = None
    eot_draws: int | None = None
    query_fallback: bool | None = None
    method_options: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        object.__setattr__(self, "eps", to_list(self.eps))
        for name in ("steps", "queries"):
            if (count := getattr(self, name)) is not None:
                object.__setattr__(self, name, to_positive_int(name, count))
        _ = self.adaptive  # Validates them.
        for eps in self.budgets:
            if eps is not None and not 0 <= eps < math.inf:
                raise MlatError(f"`eps` must be zero or more, not {eps:g}. Try 0.03 or 8/255.")
        if self.step_size is not None and not 0 < self.step_size < math.inf:
            raise MlatError(f"`step_size` must be positive, not {self.step_size:g}.")
        if self.smoothing and not 0.1 <= self.smoothing <= 100:
            raise MlatError(f"`smoothing` takes 0.1 to 100 pixels, not {self.smoothing:g}. Try 1.")
        if self.norm is not None and self.norm not in NORM_NAMES:
            raise create_unknown_error("norm", self.norm, NORM_NAMES)

    @property
    def adaptive(self) -> AdaptiveOptions:
        return AdaptiveOptions(self.straight_through, self.eot_draws, self.query_fallback)

    @property
    def budgets(self) -> list[float | None]:
        values = to_list(self.eps)
        if any(isinstance(eps, str) for eps in values):
            raise MlatError(f"`eps` must be a number or a list of numbers, not {self.eps!r}.")
        distinct = dict.fromkeys(None if eps is None else float(eps) for eps in values)
        return list(distinct) or [None]


@dataclass(frozen=True)
class AttackPlan:
    """One method with one configuration: what a run executes.

    `is_fallback` marks a query attack that replaces the gradient method of its name.
    """

    spec: AttackSpec
    config: AttackConfig
    is_fallback: bool = False

    @property
    def has_default_steps(self) -> bool:
        """Whether the number of steps follows from the budget."""
        config = self.config
        annealed_steps = _get_default_annealed_steps(self.spec, config.norm, config.eps)
        if self.has_default_step_size and config.annealed_steps != annealed_steps:
            return False  # An explicit `steps` disables them, even at its default value.
        return config.steps == _get_default_steps(self.spec, config.norm, config.eps)

    @property
    def has_default_step_size(self) -> bool:
        """Whether the step size follows from the budget and the number of steps."""
        config = self.config
        default = _compute_default_step_size(self.spec, config.norm, config.eps, config.steps)
        return config.step_size == default


def _has_small_budget_defaults(spec: AttackSpec, norm: str, eps: float | None) -> bool:
    return bool(spec.small_budget_steps) and 0 < (eps or 0) < (spec.default_eps[norm] or 0)


def _get_default_steps(spec: AttackSpec, norm: str, eps: float | None) -> int:
    if spec.small_budget_steps and _has_small_budget_defaults(spec, norm, eps):
        return spec.small_budget_steps
    return spec.default_steps


def _get_default_annealed_steps(spec: AttackSpec, norm: str, eps: float | None) -> int:
    return spec.annealed_steps if _has_small_budget_defaults(spec, norm, eps) else 0


def _compute_default_step_size(spec: AttackSpec, norm: str, eps: float | None, steps: int) -> float:
    if spec.changes_values_once and eps:
        return eps
    if steps > 1 and "step_size" not in spec.settings:
        return 0.0
    step_size = max(spec.min_step_size.get(norm, 0), (eps or 0) / steps)
    if eps and _has_small_budget_defaults(spec, norm, eps):
        # A step that is a large fraction of eps makes the iterate alternate between two points.
        return min(step_size, SMALL_BUDGET_PATH_LENGTH * eps / steps)
    return step_size


def _parse_option(name: str, value: Any, expected_type: Any) -> Any:
    """Values from the command line are text; those of other types are read as JSON."""
    if expected_type not in (bool, int, float):
        return value
    try:
        parsed = json.loads(value.lower()) if isinstance(value, str) else value
    except ValueError:
        parsed = value
    if type(parsed) is not expected_type and (type(parsed), expected_type) != (int, float):
        raise MlatError(f"The option {name} must be {expected_type.__name__}, not {value!r}.")
    return expected_type(parsed)


def _create_method_options(spec: AttackSpec, values: Mapping[str, Any]) -> Any:
    if spec.options is None:
        return None
    types = get_type_hints(spec.options)
    names = [name for name in spec.option_names if name in values]
    try:
        return spec.options(
            **{name: _parse_option(name, values[name], types[name]) for name in names}
        )
    except (TypeError, ValueError) as error:
        raise MlatError(f"Invalid options for {spec.name}: {get_first_line(error)}.") from error


def supports_queries(norm: str, eps: float | None) -> bool:
    """Return whether the query attack can take over from a gradient attack with this budget."""
    return eps is not None and norm in get_attack(FALLBACK_METHOD).default_eps


def plan_query_fallback(plan: AttackPlan, default_query_count: int | None = None) -> AttackPlan:
    """Return the query attack with the budget of `plan`, under the name of its method."""
    config, spec = plan.config, get_attack(FALLBACK_METHOD)
    query_count = config.queries or default_query_count
    options = AttackOptions(norm=config.norm, quantize=config.quantize, queries=query_count)
    config = _create_config(spec, options, config.eps)
    return AttackPlan(replace(spec, name=plan.spec.name), config, is_fallback=True)


def _list_settings(spec: AttackSpec, options: AttackOptions) -> list[str]:
    """Return which of `METHOD_SETTINGS` the method reads, itself or in its query fallback."""
    has_fallback = "gradients" in spec.requires and options.adaptive.allows_fallback(spec.requires)
    return [*spec.settings, *["queries"] * has_fallback]


def _create_config(spec: AttackSpec, options: AttackOptions, eps: float | None) -> AttackConfig:
    settings = _list_settings(spec, options)
    ignored: dict[str, Any] = {name: None for name in METHOD_SETTINGS if name not in settings}
    options = replace(options, **ignored)
    norm = options.norm or next(iter(spec.default_eps))
    if norm not in spec.default_eps:
        raise MlatError(
            f"{spec.name} has no {norm} form. It takes `norm` {format_list(spec.default_eps)}."
        )
    eps = spec.default_eps[norm] if eps is None else eps
    if options.quantize and eps and eps < 1 / 255:
        raise MlatError(
            f"`quantize` can change nothing within `eps` {eps:g}: one 8-bit level is 1/255. "
            "Raise `eps`."
        )
    if options.query_fallback and "gradients" in spec.requires and not supports_queries(norm, eps):
        raise MlatError("`query_fallback` needs a budget `eps` in the linf or l2 norm.")
    steps = options.steps or _get_default_steps(spec, norm, eps)
    has_explicit_schedule = options.steps or options.step_size
    uses_gradients = "gradients" in spec.requires
    return AttackConfig(
        norm=norm,
        eps=eps,
        steps=steps,
        step_size=float(options.step_size or _compute_default_step_size(spec, norm, eps, steps)),
        early_stop=bool(options.early_stop),
        quantize=bool(options.quantize),
        diversity=bool(options.diversity) and uses_gradients,
        smoothing=float(options.smoothing) if uses_gradients else 0.0,
        options=_create_method_options(spec, options.method_options),
        queries=options.queries or (spec.default_queries if "queries" in spec.settings else None),
        adaptive=options.adaptive if uses_gradients else AdaptiveOptions(),
        annealed_steps=0 if has_explicit_schedule else _get_default_annealed_steps(spec, norm, eps),
    )


def _check_options_used(specs: Sequence[AttackSpec], options: AttackOptions) -> None:
    method_names = format_list(spec.name for spec in specs)
    used = {name for spec in specs for name in _list_settings(spec, options)}
    if any("gradients" in spec.requires for spec in specs):
        used.update(GRADIENT_SETTINGS)
    for name in (*METHOD_SETTINGS, *GRADIENT_SETTINGS):
        if getattr(options, name) and name not in used:
            raise MlatError(f"`{name}` has no effect on {method_names}. Remove it.")
    known = [name for spec in specs for name in spec.option_names]
    for name in options.method_options:
        if name not in known:
            advice = f"It has: {format_list(known)}." if known else "Remove it."
            raise MlatError(f"{method_names} has no option {name!r}. {advice}")


def _check_sizes(plans: Sequence[AttackPlan], options: AttackOptions) -> None:
    methods_by_norm = {plan.config.norm: plan.spec.name for plan in plans}
    sizes = [("eps", eps) for eps in options.budgets] + [("step_size", options.step_size)]
    for name, size in sizes:
        if size is not None and len(methods_by_norm) > 1:
            norms = format_list(f"{method} is {norm}" for norm, method in methods_by_norm.items())
            raise MlatError(
                f"One `{name}` can't apply to different norms: {norms}. Run them separately."
            )
        if size is not None and size > 1 and "linf" in methods_by_norm:
            raise MlatError(f"`{name}` {size:g} exceeds the pixel range [0, 1]. Try {size:g}/255.")


def check_surrogates_used(plans: Sequence[AttackPlan], surrogate_count: int) -> None:
    """Raise if there are surrogates and none of `plans` uses them."""
    if surrogate_count and not any(plan.spec.uses_surrogates for plan in plans):
        names = format_list(dict.fromkeys(plan.spec.name for plan in plans))
        raise MlatError(f'`surrogates` has no effect on {names}. Use `method="query"`.')


def plan_attacks(methods: Method | Sequence[Method], options: AttackOptions) -> list[AttackPlan]:
    """Return a plan for each budget and method. An option that no method reads is an error."""
    specs_by_name: dict[str, AttackSpec] = {}
    for spec in map(get_attack, to_list(methods)):
        if specs_by_name.setdefault(spec.name, spec) != spec:
            raise MlatError(
                f"Two different methods are named {spec.name}. "
                "Give each its own name with `register_attack`."
            )
    specs = list(specs_by_name.values())
    if not specs:
        raise MlatError(f"`method` is empty. Choose from: {format_list(list_attacks(), 20)}.")
    _check_options_used(specs, options)
    plans = [
        AttackPlan(spec, _create_config(spec, options, eps))
        for eps in options.budgets
        for spec in specs
    ]
    _check_sizes(plans, options)
    return plans
