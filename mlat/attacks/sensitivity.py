"""Estimate which outputs are the easiest to move, for a goal that any of several can meet."""

from collections.abc import Callable
from dataclasses import replace

import torch

from mlat.attacks.context import AttackContext, Batch
from mlat.goals.criteria import DisjunctiveCriterion, TargetVector
from mlat.gradients.base import linearize_function

MAX_MEASURED_OUTPUT_COUNT = 20
# Incremented when results change under the same settings, so that stored runs are not reused.
SENSITIVITY_REVISION = 1


def create_context_with_sensitivities(
    batch: Batch, criterion: DisjunctiveCriterion, create_context: Callable[[Batch], AttackContext]
) -> AttackContext:
    """Return a context whose criterion has measured sensitivities, as in DeepFool.

    The alternatives with the highest margins cost one gradient each. The others use their median.
    """
    # The probe's margins are the logits, up to a constant.
    everything = torch.ones_like(criterion.attacked)
    masks = everything, everything, everything
    probe = create_context(
        replace(batch, criterion=TargetVector(*masks, criterion.threshold_logits))
    )
    logits, vjp = probe.linearize(torch.zeros_like(probe.images))
    margins, margin_vjp = linearize_function(
        criterion.compute_alternative_margins, logits + criterion.threshold_logits
    )
    is_alternative = margins != -torch.inf
    count = min(MAX_MEASURED_OUTPUT_COUNT, int(is_alternative.sum(1).max()))
    outputs = margins.argsort(descending=True, stable=True)[:, :count]
    columns = []
    for output in outputs.split(1, dim=1):
        weights = is_alternative * torch.zeros_like(margins).scatter(1, output, 1)
        gradient = vjp(margin_vjp(weights, retain_graph=True), retain_graph=True)
        columns.append((gradient * probe.norm.compute_steepest_direction(gradient)).sum(1))
    measured = torch.stack(columns, 1)
    medians = measured.median(1, keepdim=True).values
    # The floor keeps the order of the margins where all gradients are zero.
    sensitivities = medians.expand_as(margins).scatter(1, outputs, measured).clamp_min(1e-12)
    context = create_context(
        replace(batch, criterion=replace(criterion, sensitivities=sensitivities))
    )
    context.record.gradient_count.add_(probe.record.gradient_count)
    # The attack ignores an output with a zero gradient, which is no evidence that it is robust.
    context.record.stalled_count.add_(probe.record.stalled_count)
    return context
