"""Run one search per image, and evaluate their candidates together in batches.

A search is a generator that yields a perturbation and receives its margins. It has one image
only, so its result can't depend on the batch.
"""

import math
from collections.abc import Callable, Generator
from dataclasses import dataclass
from functools import partial
from itertools import compress

import numpy as np
import torch

from mlat.attacks.config import AttackConfig
from mlat.attacks.context import AttackContext
from mlat.typing import FloatArray

MAX_MARGIN = 1e30  # Replaces non-finite margins, so that losses can be compared and subtracted.

# Yields (C, H, W) for pixels in [0, 1], which the evaluator moves into the range and the budget.
Search = Generator[FloatArray, FloatArray, None]
Window = tuple[slice, slice, slice]  # An index into (C, H, W).


@dataclass(frozen=True)
class SearchProblem:
    """One image. Its margins are those that count for its goal, and are always finite.

    Attributes:
        image: The clean image, (C, H, W) in [0, 1].
        clean_margins: Its margins, (K,).
        norm: linf or l2.
        eps: The budget, which is positive.
        query_limit: How many candidates will be evaluated at most.
        random: The image's own generator.
        compute_prior_gradient: Maps a perturbation and a weight per margin to the surrogates'
            gradient of the weighted sum, (C, H, W). None if there is no surrogate.
    """

    image: FloatArray
    clean_margins: FloatArray
    norm: str
    eps: float
    query_limit: int
    random: np.random.Generator
    compute_prior_gradient: Callable[[FloatArray, FloatArray], FloatArray] | None = None

    @property
    def max_rms(self) -> float:
        """The largest root mean square of a perturbation within the budget."""
        return self.eps / (1 if self.norm == "linf" else math.sqrt(self.image.size))

    def sample_signs(self, *shape: int) -> FloatArray:
        """Return independent values of -1 and 1."""
        return np.where(self.random.random(shape) < 0.5, np.float32(-1), np.float32(1))


def compute_l2_norm(values: FloatArray) -> float:
    """Return the L2 norm of all `values`, with a lower bound that makes it a safe divisor."""
    return max(math.sqrt(np.einsum("i,i", values.ravel(), values.ravel())), 1e-20)


def run_searches(
    context: AttackContext, config: AttackConfig, search: Callable[[SearchProblem], Search]
) -> None:
    """Search on each image that has no success yet, and remove successes from `context`."""
    assert config.queries is not None and config.eps is not None
    if config.eps == 0:
        context.record_final(torch.zeros_like(context.images))
        return
    context.remove_finished(context.has_succeeded, None)
    unfinished_indices = list(range(len(context)))
    device = context.images.device
    images = context.unflatten(context.images).contiguous().cpu().numpy()
    clean_margins = context.compute_clean_margins().cpu().numpy()
    is_counted = clean_margins != np.inf

    def compute_prior_gradient(index: int, delta: FloatArray, weights: FloatArray) -> FloatArray:
        all_weights = np.zeros_like(clean_margins[index])
        all_weights[is_counted[index]] = weights
        gradient = context.compute_prior_gradient(
            context.flatten(torch.from_numpy(delta[None]).to(device)),
            torch.from_numpy(all_weights[None]).to(device),
            torch.tensor([unfinished_indices.index(index)], device=device),
        )
        return context.unflatten(gradient)[0].contiguous().cpu().numpy()

    searches = []
    delta = np.empty_like(images)  # The next candidate of each unfinished image.
    for index, generator in enumerate(context.get_generators()):
        problem = SearchProblem(
            images[index],
            clean_margins[index, is_counted[index]].astype(np.float64),
            config.norm,
            config.eps,
            config.queries,
            np.random.default_rng(int(torch.randint(2**62, (), generator=generator))),
            partial(compute_prior_gradient, index) if context.has_prior else None,
        )
        searches.append(search(problem))
        delta[index] = next(searches[index])
    for query_count in range(1, config.queries + 1):
        if not unfinished_indices:
            return
        candidates = torch.from_numpy(delta[: len(unfinished_indices)]).to(device)
        is_success, margins = context.query_unflattened(candidates)
        if any(successes := is_success.tolist()):
            margins = context.remove_finished(is_success, margins)
            unfinished_indices[:] = compress(
                unfinished_indices, [not success for success in successes]
            )
        if query_count < config.queries:
            rows = margins.double().nan_to_num(-MAX_MARGIN, MAX_MARGIN, -MAX_MARGIN).cpu().numpy()
            for row, index in enumerate(unfinished_indices):
                delta[row] = searches[index].send(rows[row][is_counted[index]])
