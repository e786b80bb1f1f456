"""The per-image scales that make the steps of `auto` and `minimal` invariant to units."""

from torch import Tensor

from mlat.attacks.norms import L1, L2, LINF, Norm

MIN_VIOLATION = 1e-6
MIN_GRADIENT_NORM = 1e-20
INITIAL_L1_DENSITY = 0.01  # The fraction of the values that a first L1 step is expected to change.


def compute_violation(margins: Tensor) -> Tensor:
    """Return how far the lowest of `margins`, (N, K), is below 0, as a positive (N, 1)."""
    return (-margins.amin(1, keepdim=True)).clamp_min(MIN_VIOLATION)


def compute_l2_ratio(norm: Norm, delta: Tensor) -> Tensor | float:
    """Return the L2 norm of a perturbation whose `norm` is one, which converts step sizes to L2.

    In L1 it depends on the sparsity of `delta`, (N, values), and has shape (N, 1).
    """
    value_count = delta.shape[1]
    if norm is not L1:
        return float(value_count**0.5) if norm is LINF else 1.0
    ratio = L2.compute(delta) / L1.compute(delta)
    return ratio.nan_to_num(max(1, INITIAL_L1_DENSITY * value_count) ** -0.5)


def compute_dual_norm(norm: Norm, gradient: Tensor, delta: Tensor) -> Tensor:
    """Return the linear gain of a step whose `norm` is one, (N, 1).

    In L1 the step is as sparse as `delta`: the exact dual norm assumes that one value changes.
    """
    if norm is LINF:
        return L1.compute(gradient).clamp_min(MIN_GRADIENT_NORM)
    return (L2.compute(gradient) * compute_l2_ratio(norm, delta)).clamp_min(MIN_GRADIENT_NORM)
