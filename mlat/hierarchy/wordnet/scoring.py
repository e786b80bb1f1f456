"""Score the WordNet senses of a label.

A sense's score, in log odds, increases with its frequency, with being a visual category, and
with the density of other labels in its branch of WordNet.
"""

import math
from collections import defaultdict
from collections.abc import Sequence

from mlat.hierarchy.wordnet.corpus import (
    Synset,
    count_occurrences,
    find_ancestors,
    find_senses,
    get_branch_size,
)
from mlat.hierarchy.wordnet.normalization import ParsedLabel

# Keyed by lexicographer file, or by synset for visual branches of abstract files. Default: 0.
_VISUAL_CATEGORY_BONUSES = {
    "noun.Tops": 4.0,
    "noun.animal": 3.2,
    "noun.food": 3.4,
    "noun.artifact": 3.0,
    "noun.plant": 2.6,
    "noun.object": 2.8,
    "noun.body": 2.2,
    "noun.phenomenon": 2.0,
    "noun.shape": 2.0,
    "noun.substance": 2.0,
    "noun.location": 1.8,
    "noun.person": 1.2,
    "noun.event": 1.0,
    "noun.act": 0.8,
    "sign.n.02": 3.0,
    "color.n.01": 2.6,
    "vegetation.n.01": 2.6,
    "ill_health.n.01": 2.2,
    "sport.n.01": 2.0,
}
_HINT_BONUS = 4.0
_ITERATION_COUNT = 6
_SYNSET_COUNT = 82_115

Scores = dict[Synset, float]


def score_senses(parsed: ParsedLabel, prior_bonuses: Scores) -> Scores:
    """Return the context-free score of each sense of `parsed`, with `prior_bonuses` added."""
    scores: Scores = {}
    for index, word in enumerate(parsed.words):
        for rank, synset in enumerate(find_senses(word)):
            score = (
                _compute_prior(word, synset, rank) - (index > 0) + prior_bonuses.get(synset, 0.0)
            )
            score += _HINT_BONUS * _is_hinted(synset, parsed.hints)
            scores[synset] = max(score, scores.get(synset, score))
    return scores


def _compute_prior(word: str, synset: Synset, rank: int) -> float:
    names: list[str] = synset.lemma_names()
    kinds = [synset.lexname(), *(ancestor.name() for ancestor in find_ancestors(synset))]
    score = max(_VISUAL_CATEGORY_BONUSES.get(kind, 0.0) for kind in kinds)
    count = count_occurrences(word, synset)
    # People rank low because so many of those senses are figurative (fox, tiger); `man` is not.
    score += 3.0 * (synset.lexname() == "noun.person" and rank == 0 and count >= 10)
    score += 0.35 * math.log1p(count) - 0.55 * math.log1p(rank)
    score += 0.5 * (names[0].lower() == word)
    # Slang, slurs and trade names carry a usage mark.
    score -= 1.5 * any(usage.name() != "plural.n.01" for usage in synset.usage_domains())
    score -= 1.5 * (word not in names)  # A capitalized lemma is a proper name.
    return score


def _is_hinted(synset: Synset, hints: frozenset[str]) -> bool:
    names = (name for ancestor in find_ancestors(synset) for name in ancestor.lemma_names())
    return bool(hints) and any(hints.intersection(name.lower().split("_")) for name in names)


def add_context_scores(priors: Sequence[Scores]) -> Sequence[Scores]:
    """Add context scores to `priors`, iteratively refining the senses of the other labels."""
    scores = priors
    for _ in range(_ITERATION_COUNT):
        probabilities_by_label = [
            _compute_branch_probabilities(label_scores) for label_scores in scores
        ]
        total_probabilities: defaultdict[Synset, float] = defaultdict(float)
        for probabilities in probabilities_by_label:
            for branch, probability in probabilities.items():
                total_probabilities[branch] += probability
        scores = [
            {
                sense: score
                + _compute_context_score(
                    sense, total_probabilities, label_probabilities, len(priors)
                )
                for sense, score in prior.items()
            }
            for prior, label_probabilities in zip(priors, probabilities_by_label, strict=True)
        ]
    return scores


def _compute_branch_probabilities(scores: Scores) -> Scores:
    """Return the probability that a label lies in each branch of WordNet."""
    total = sum(map(math.exp, scores.values()))
    probabilities: defaultdict[Synset, float] = defaultdict(float)
    for sense, score in scores.items():
        for branch in find_ancestors(sense):
            probabilities[branch] += math.exp(score) / total
    return probabilities


def _compute_context_score(
    sense: Synset, total_probabilities: Scores, label_probabilities: Scores, label_count: int
) -> float:
    """Score the maximum density of other labels in a branch of `sense`, relative to chance."""
    # Additive smoothing prevents two rare senses in a small branch from dominating.
    density = max(
        (total_probabilities[branch] - label_probabilities[branch])
        / (get_branch_size(branch) + 300)
        for branch in find_ancestors(sense)
    )
    return 1.1 * math.log1p(max(density, 0) * _SYNSET_COUNT / label_count)
