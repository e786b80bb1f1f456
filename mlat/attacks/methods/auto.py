"""The default method: a few linearized steps, then annealed runs on the images that remain."""

from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext
from mlat.attacks.methods.margin_ascent import AscentSettings, MarginAscent

LINEARIZED_STEP_COUNT = 8
SHORT_RUN_STEP_COUNT = 12
OVERSHOOT = 1.25  # Times the linear estimate of the step size.
TARGET_MARGIN_FRACTION = 0.2  # Of the clean violation.
# Annealed step sizes, as fractions of eps.
INITIAL_STEP_FRACTION = 0.5
FINAL_STEP_FRACTION = 0.01
STEP_DECAY_EXPONENT = 1.5
SHORT_RUN_SETTINGS = AscentSettings()
# The goals that reach the long run have conflicting margins, whose gradients nearly cancel. At a
# low temperature, each step follows the lowest margin and undoes the progress of the others.
LONG_RUN_SETTINGS = AscentSettings(
    momentum=0.7, initial_temperature=0.8, temperature_exponent=0.4, multiplier_decay=0.99
)


def _create_schedule(step_count: int) -> list[tuple[AscentSettings, float | None]]:
    """Return each step's settings and annealing factor, which is None for a linearized step."""
    linearized_count = min(step_count, LINEARIZED_STEP_COUNT)
    remaining_count = step_count - linearized_count
    runs = [(SHORT_RUN_SETTINGS, remaining_count)]
    if remaining_count >= 4 * SHORT_RUN_STEP_COUNT:
        runs = [
            (SHORT_RUN_SETTINGS, SHORT_RUN_STEP_COUNT),
            (LONG_RUN_SETTINGS, remaining_count - SHORT_RUN_STEP_COUNT),
        ]
    annealed_steps = [
        (settings, 1 - step / length) for settings, length in runs for step in range(length)
    ]
    return [*[(SHORT_RUN_SETTINGS, None)] * linearized_count, *annealed_steps]


def run_auto(context: AttackContext, config: AttackConfig) -> None:
    """mlat's own fixed-budget attack. Like Croce and Hein's AutoAttack (2020), it spends the
    longer runs only on the images that the shorter ones leave."""
    ascent = MarginAscent.from_context(context)
    eps = config.eps or 0.0
    step_count = max(1, config.steps // context.gradient_cost)
    for settings, scheduled_factor in _create_schedule(step_count):
        ascent.settings = settings
        annealing_factor = 1 if scheduled_factor is None else scheduled_factor
        margins, vjp = ascent.compute_margins(context, annealing_factor)
        is_success, _ = context.record_successes(ascent.delta, margins)
        if is_success.all():
            return
        ascent.compute_gradient(context, vjp, annealing_factor, is_success)
        if scheduled_factor is None:
            gap = TARGET_MARGIN_FRACTION * ascent.clean_violation - ascent.worst_margin
            step_size = OVERSHOOT * gap / ascent.dual_gradient_norm
            ascent.take_step(context, step_size.clamp_max(eps))
        else:
            decay = annealing_factor**STEP_DECAY_EXPONENT
            fraction = FINAL_STEP_FRACTION + INITIAL_STEP_FRACTION * decay
            ascent.take_step(context, eps * fraction)
        ascent = context.remove_finished(is_success, ascent)
    context.record_final(ascent.delta)
