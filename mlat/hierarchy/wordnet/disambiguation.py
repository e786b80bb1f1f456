"""Choose the WordNet sense that each label most likely has, given the other labels."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from importlib.resources import files

from mlat.errors import MlatError, create_unknown_error, format_list
from mlat.hierarchy.wordnet.corpus import Synset, describe_synset, find_senses, find_synset
from mlat.hierarchy.wordnet.normalization import parse_label
from mlat.hierarchy.wordnet.scoring import Scores, add_context_scores, score_senses
from mlat.labels import match_labels, normalize_label

NO_SENSE = "none"
ALL_UNKNOWN = "*"
KIND_OF = "kind of "
_ALTERNATIVE_MARGIN = 2.0


@dataclass(frozen=True)
class Sense:
    """The selected sense of a label; `synset` is None for an unconnected label.

    If `partial`, the label is a hyponym of `synset`, as `stop sign` is of `sign`. `alternatives`
    are senses with nearly equal scores. `is_unknown`: there is neither a lemma nor an override.
    """

    label: str
    synset: Synset | None = None
    partial: bool = False
    alternatives: tuple[Synset, ...] = ()
    is_unknown: bool = False


def choose_senses(labels: Sequence[str], overrides: Mapping[str, str] | None = None) -> list[Sense]:
    """Return one sense per label.

    A value of `overrides` is a synset name or another word, optionally prefixed by `kind of`, or
    `none`. The shipped senses of a known dataset apply if `labels` match it, else act as priors.
    """
    shipped_overrides, prior_bonuses = _match_shipped_senses(labels)
    resolved = shipped_overrides | _resolve_overrides(labels, overrides or {})
    candidates = [_list_candidates(label, resolved.get(label), prior_bonuses) for label in labels]
    scores = add_context_scores([prior for _, prior in candidates])
    return [
        _select_sense(sense, label_scores)
        for (sense, _), label_scores in zip(candidates, scores, strict=True)
    ]


def _resolve_overrides(labels: Sequence[str], overrides: Mapping[str, str]) -> dict[str, str]:
    resolved = {}
    for name, index in zip(overrides, match_labels(list(overrides), labels), strict=True):
        if index is not None:
            resolved[labels[index]] = overrides[name]
        elif name != ALL_UNKNOWN:
            raise create_unknown_error("`senses` label", name, labels)
    if ALL_UNKNOWN in overrides:
        unknown_labels = [label for label in labels if not _list_candidates(label, None, {})[1]]
        resolved = dict.fromkeys(unknown_labels, overrides[ALL_UNKNOWN]) | resolved
    return resolved


def _parse_override(override: str) -> tuple[str, bool]:
    """Return the synset name or word of `override`, and whether it has the prefix `KIND_OF`."""
    text = " ".join(override.split())
    is_narrower = text.lower().startswith(KIND_OF)
    return (text[len(KIND_OF) :] if is_narrower else text), is_narrower


def _list_candidates(
    label: str, override: str | None, prior_bonuses: Scores
) -> tuple[Sense, Scores]:
    """List the candidate senses of `label` with their context-free scores."""
    text, is_narrower = (label, False) if override is None else _parse_override(override)
    if override is not None and text.lower() == NO_SENSE:
        return Sense(label), {}
    if synset := find_synset(text):
        return Sense(label, partial=is_narrower), {synset: 0.0}

    parsed = parse_label(text)
    if override is not None and (".n." in text.lower() or not parsed.words):
        raise _create_unknown_sense_error(label, override)
    scores = score_senses(parsed, prior_bonuses)
    return Sense(label, partial=is_narrower or parsed.partial, is_unknown=not scores), scores


def _create_unknown_sense_error(label: str, override: str) -> MlatError:
    text, _ = _parse_override(override)
    words = parse_label(text.partition(".")[0]).words or parse_label(label).words
    senses = [
        f"{sense.name()} ({describe_synset(sense)})"
        for word in words
        for sense in find_senses(word)
    ]
    fix = f"Choose from: {format_list(senses, 12)}" if senses else "Give a synset such as dog.n.01"
    return MlatError(
        f"`senses` {label}={override}: WordNet has no such noun sense.\n{fix}; or {NO_SENSE}."
    )


def _select_sense(sense: Sense, scores: Scores) -> Sense:
    if not scores:
        return sense
    best, *rest = sorted(scores, key=lambda synset: (-round(scores[synset], 6), synset.name()))
    alternatives = tuple(
        synset for synset in rest[:2] if scores[best] - scores[synset] < _ALTERNATIVE_MARGIN
    )
    return replace(sense, synset=best, alternatives=alternatives)


@cache
def load_shipped_senses() -> dict[str, dict[str, str]]:
    """Return the label-to-synset mapping of every known dataset, in label order."""
    return dict(json.loads((files("mlat.graphs") / "senses.json").read_bytes()))


def _match_shipped_senses(labels: Sequence[str]) -> tuple[dict[str, str], Scores]:
    """Return overrides from the known dataset that matches `labels`, if any, and prior bonuses.

    The bonus of a dataset's senses increases with the fraction of `labels` that it contains.
    """
    shipped_overrides: dict[str, str] = {}
    prior_bonuses: Scores = {}
    for table in load_shipped_senses().values():
        choices = {normalize_label(name): choice for name, choice in table.items()}
        shared = {
            label: choices[key] for label in labels if (key := normalize_label(label)) in choices
        }
        if len(shared) >= 0.75 * max(len(table), len(labels)):
            shipped_overrides = shared
        bonus = 1 + 3 * max(len(shared) - 1, 0) / max(len(labels) - 1, 1)
        for choice in table.values():
            synset = find_synset(choice.removeprefix(KIND_OF))
            prior_bonuses[synset] = max(bonus, prior_bonuses.get(synset, 0.0))
    return shipped_overrides, prior_bonuses
