"""The registry of attack methods. Built-in ones are imported on first use, to keep help fast."""

import inspect
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, fields, is_dataclass, replace
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, TypeVar

from mlat.attacks.config import NORM_NAMES, AttackConfig, JsmaOptions
from mlat.errors import MlatError, create_unknown_error, format_list, get_first_line

if TYPE_CHECKING:
    from mlat.attacks.context import AttackContext

AttackFunction = Callable[["AttackContext", AttackConfig], None]
Function = TypeVar("Function", bound=AttackFunction)

DEFAULT_METHOD = "auto"
ALIASES = {"fgsm": "fgs", "fgm": "fg"}
METHOD_SETTINGS = ("steps", "step_size", "early_stop", "queries")
REQUIREMENTS = ("gradients", "jacobian", "smooth_relu", "target_vector", "prior", "adaptive")


@dataclass(frozen=True)
class AttackSpec:
    """An attack method, and what mlat needs to know to run it.

    Attributes:
        name: What `--method` and reports call it.
        run: The function, or its import string.
        default_eps: The default budget in each norm that it supports, or None for no limit. The
            first norm is the default.
        default_steps: The default number of iterations.
        small_budget_steps: If set, the default number of iterations below `default_eps`, where the
            default step size is also limited to 2.5 * eps / steps.
        annealed_steps: `AttackConfig.annealed_steps` where `small_budget_steps` applies and neither
            `steps` nor `step_size` is given.
        default_queries: The default limit on queries per image, if `settings` has queries.
        settings: Which of steps, step_size, early_stop and queries it reads.
        min_step_size: For each norm, a lower bound on the default step size, eps / steps.
        options: A dataclass of its own options, with a default for each.
        requires: "gradients" for `linearize`; "jacobian" for smaller batches, if it holds several
            gradients per image; "smooth_relu" for `relu_smoothing`; "target_vector" if it reads
            `context.criterion`'s masks; "prior" for `compute_prior_gradient`; "adaptive" for a
            straight-through gradient and a query attack, by default, where a model needs them.
        is_minimum_norm: It returns the smallest success that it finds. It then gets float32
            gradients by default, and a curve in the report.
        skips_unreachable: It is not run on goals that are proved unreachable.
        changes_values_once: The default step size is the whole budget.
        revision: Incremented when a built-in method's results change under the same settings, so
            that stored runs are not reused.
    """

    name: str
    run: AttackFunction | str
    default_eps: Mapping[str, float | None] = field(
        default_factory=lambda: {"linf": 0.03, "l2": 1.0}
    )
    default_steps: int = 30
    settings: Collection[str] = ("steps", "step_size")
    min_step_size: Mapping[str, float] = field(default_factory=dict)
    options: type | None = None
    requires: Collection[str] = ("gradients",)
    is_minimum_norm: bool = False
    skips_unreachable: bool = False
    changes_values_once: bool = False
    default_queries: int = 10_000
    small_budget_steps: int | None = None
    revision: int = 0
    annealed_steps: int = 0

    def __post_init__(self) -> None:
        for kind, names, known in (
            ("norm", self.default_eps or [""], NORM_NAMES),
            ("setting", self.settings, METHOD_SETTINGS),
            ("requirement", self.requires, REQUIREMENTS),
        ):
            for name in names:
                if name not in known:
                    raise create_unknown_error(kind, name, known)
        if self.options is not None and not is_dataclass(self.options):
            raise MlatError(f"The options of {self.name} must be a dataclass, not {self.options}.")
        if reserved := {item.name for item in fields(AttackConfig)} & set(self.option_names):
            raise MlatError(f"{self.name} redefines {format_list(reserved)}. Rename that option.")

    @property
    def is_query_attack(self) -> bool:
        """Whether it reads only the attacked model's outputs, and none of its gradients."""
        return "queries" in self.settings and "gradients" not in self.requires

    @property
    def uses_surrogates(self) -> bool:
        return "gradients" in self.requires or "prior" in self.requires

    @property
    def option_names(self) -> list[str]:
        return [item.name for item in fields(self.options)] if self.options else []

    def load_function(self) -> AttackFunction:
        function: AttackFunction = resolve_name(self.run) if isinstance(self.run, str) else self.run
        return function

    def compute_source_digest(self, *, includes_mutable: bool = True) -> str:
        """Hash an external method, so that an edit gives a new run. A built-in one has `revision`.

        Mutable values may hold settings, but also state that differs between processes.
        """
        if self.name in _BUILT_IN:
            return f"revision {self.revision}" if self.revision else ""

        from mlat.attacks.code_digest import compute_method_digest  # It imports torch.

        function = inspect.unwrap(self.load_function())
        return compute_method_digest(function, includes_mutable=includes_mutable)


def _get_import_string(module: str, function: str) -> str:
    return f"mlat.attacks.methods.{module}:{function}"


_FGS = AttackSpec("fgs", _get_import_string("pgd", "run_bim"), {"linf": 0.03}, 1, settings=())
_BIM = AttackSpec(
    "bim",
    _get_import_string("pgd", "run_bim"),
    settings=("steps", "step_size", "early_stop"),
    min_step_size={"linf": 0.001, "l2": 1 / 30},
    small_budget_steps=100,
)
_ML_DP = AttackSpec(
    "ml-dp",
    _get_import_string("linearized", "run_ml_dp"),
    default_eps={"l2": None},
    default_steps=20,
    settings=("steps",),
    requires=("gradients", "jacobian"),
)
_AUTO = AttackSpec(
    "auto",
    _get_import_string("auto", "run_auto"),
    default_eps={"linf": 0.03, "l2": 1.0, "l1": 300.0},
    default_steps=100,
    settings=("steps",),
    requires=("gradients", "smooth_relu", "adaptive"),
    skips_unreachable=True,
)
_SQUARE = AttackSpec(
    "square",
    _get_import_string("square", "run_square"),
    default_eps={"linf": 0.03, "l2": 5.0},
    default_steps=1,
    settings=("queries",),
    requires=(),
)
_BUILT_IN = {
    spec.name: spec
    for spec in (
        _FGS,
        replace(_FGS, name="fg", default_eps={"l2": 1.0}),
        _BIM,
        replace(_BIM, name="pgd", run=_get_import_string("pgd", "run_pgd"), annealed_steps=200),
        # Its momentum already damps the oscillation, and shorter steps weaken it.
        replace(
            _BIM, name="mim", run=_get_import_string("pgd", "run_mim"), small_budget_steps=None
        ),
        replace(_BIM, name="slide", default_eps={"l1": 300.0}, min_step_size={"l1": 30.0}),
        _ML_DP,
        replace(
            _ML_DP,
            name="mla-lp",
            run=_get_import_string("linearized", "run_mla_lp"),
            default_eps={"linf": None},
        ),
        AttackSpec(
            "jsma",
            _get_import_string("jsma", "run_jsma"),
            default_eps={"linf": None},
            default_steps=40,
            min_step_size={"linf": 0.015},
            options=JsmaOptions,
            requires=("gradients", "target_vector"),
            changes_values_once=True,
        ),
        AttackSpec(
            "apgd",
            _get_import_string("apgd", "run_apgd"),
            default_steps=100,
            settings=("steps", "early_stop"),
        ),
        AttackSpec(
            "ml-cw",
            _get_import_string("carlini_wagner", "run_ml_cw"),
            default_eps={"l2": None},
            default_steps=200,
            settings=("steps",),
            is_minimum_norm=True,
        ),
        replace(
            _AUTO,
            name="minimal",
            run=_get_import_string("minimal", "run_minimal"),
            default_eps=dict.fromkeys(NORM_NAMES),
            is_minimum_norm=True,
            revision=2,
        ),
        replace(_AUTO, revision=1),
        _SQUARE,
        replace(_SQUARE, name="nes", run=_get_import_string("nes", "run_nes")),
        replace(
            _SQUARE, name="query", run=_get_import_string("query", "run_query"), requires=("prior",)
        ),
    )
}
_REGISTERED: dict[str, AttackSpec] = {}


def register_attack(name: str, **properties: Any) -> Callable[[Function], Function]:
    """Return a decorator that registers a function as the method `name`.

    Args:
        name: Lower-case letters, digits, hyphens and underscores. Registering it again replaces
            the earlier function.
        **properties: Fields of `AttackSpec`, such as `default_eps`, `default_steps` and `options`.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[a-z0-9][a-z0-9_-]*", name):
        raise MlatError(f"A method's name must be a lower-case word such as 'nim', not {name!r}.")
    if name in _BUILT_IN or name in ALIASES:
        raise MlatError(f"{name} is a built-in method. Register yours under another name.")

    def register_function(function: Function) -> Function:
        _REGISTERED[name] = AttackSpec(name, function, **properties)
        return function

    return register_function


def list_attacks() -> list[str]:
    """Return the names of the built-in and the registered methods."""
    return [*_BUILT_IN, *_REGISTERED]


def _import_function(import_string: str) -> AttackFunction:
    try:
        function: AttackFunction = resolve_name(import_string)
    except Exception as error:  # Importing the user's module may raise any exception type.
        raise MlatError(
            f"Can't load the method {import_string}: "
            f"{type(error).__name__}: {get_first_line(error)}."
        ) from error
    return function


def get_attack(method: str | AttackFunction | AttackSpec) -> AttackSpec:
    """Return the spec of a name, a `package.module:function` string, or a function.

    A function that was not registered gets the defaults of `AttackSpec`. A spec is returned
    unchanged.
    """
    if isinstance(method, AttackSpec):
        return method
    if isinstance(method, str) and ":" not in method:
        name = ALIASES.get(method.lower(), method.lower())
        if spec := _BUILT_IN.get(name) or _REGISTERED.get(name):
            return spec
        raise create_unknown_error("method", name, list_attacks())
    function = _import_function(method) if isinstance(method, str) else method
    if not inspect.isfunction(function) or len(inspect.signature(function).parameters) < 2:
        raise MlatError(f"The method {method} must be a function of (context, config).")
    registered = [spec for spec in _REGISTERED.values() if spec.run is function]
    name = f"{function.__module__}:{function.__qualname__}"
    return registered[-1] if registered else AttackSpec(name, function)
