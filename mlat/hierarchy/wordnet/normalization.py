"""Map a dataset's label to candidate WordNet lemmas."""

import re
import unicodedata
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache

from mlat.hierarchy.wordnet.corpus import count_occurrences, find_senses, load_corpus

_NEGATIONS = {"no", "non", "not", "without"}

_PREPOSITIONS = {"at", "for", "from", "in", "of", "on", "with"}


@dataclass(frozen=True)
class ParsedLabel:
    """`words` are candidate lemmas by descending likelihood, empty for an unknown label.

    If `partial`, they match the label's head word only, as `sign` does for `stop sign`.
    `hints` are the label's other words, such as `animal` in `bat (animal)`.
    """

    words: tuple[str, ...] = ()
    partial: bool = False
    hints: frozenset[str] = frozenset()


def parse_label(label: str) -> ParsedLabel:
    if lemmas := _find_lemmas(_split_words(label)):
        return ParsedLabel(lemmas)
    name, *qualifiers = re.split(r"[,(]", label)
    words = [word for word in _split_words(name) if not word.isdigit()]
    hints = frozenset(_split_words(" ".join(qualifiers)))
    if lemmas := _find_lemmas(words):
        return ParsedLabel(lemmas, hints=hints)
    if _NEGATIONS.intersection(words):
        return ParsedLabel()
    for phrase in [words] if len(words) != 1 else _split_compound_word(words[0]):
        if parsed := _parse_phrase(phrase, hints):
            return parsed
    return ParsedLabel()


def _parse_phrase(words: list[str], hints: frozenset[str]) -> ParsedLabel | None:
    if len(words) == 2:
        for stem in _list_stems(words[0]):
            if found := _find_lemmas([stem, words[1]]):
                return ParsedLabel(found, hints=hints)
    # The head of a noun phrase is its last word, or the last word before a preposition.
    end = next(
        (index for index, word in enumerate(words) if index and word in _PREPOSITIONS), len(words)
    )
    for start in range(end):
        head = words[start:end]
        if len("".join(head)) > 2 and (found := _find_lemmas(head)):
            return ParsedLabel(found, partial=True, hints=hints.union(words[:start]))
    return None


def _split_words(label: str) -> list[str]:
    """Split `label` into lowercase words without accents, also at CamelCase boundaries."""
    letters = unicodedata.normalize("NFKD", label)
    unaccented = "".join(
        char for char in letters if not unicodedata.combining(char) and char != "'"
    )
    return re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", unaccented).casefold())


def _find_lemmas(words: list[str]) -> tuple[str, ...]:
    """Find the lemmas that match `words`, ignoring separators: as written, then singular."""
    if not words:
        return ()
    *modifiers, last = words
    found: list[str] = []
    for form in [last, *_list_singular_forms(last)]:
        spellings = _build_spelling_index().get("".join([*modifiers, form]), [])
        exact = "_".join([*modifiers, form])
        found += [exact] if exact in spellings else spellings
    return tuple(dict.fromkeys(found))


def _list_singular_forms(word: str) -> list[str]:
    if word in load_corpus().irregular:
        return list(load_corpus().irregular[word])
    if len(word) < 4 or word.endswith("ss"):
        return []
    rules = load_corpus().MORPHOLOGICAL_SUBSTITUTIONS["n"]
    return [word.removesuffix(plural) + ending for plural, ending in rules if word.endswith(plural)]


def _list_stems(word: str) -> list[str]:
    """List the possible stems of a modifier: `potted` gives `pot`, `sports` gives `sport`."""
    stem = re.sub(r"(ed|ing|s)$", "", word)
    return [] if stem == word else [stem, f"{stem}e", re.sub(r"(.)\1$", r"\1", stem)]


def _split_compound_word(word: str) -> Iterator[list[str]]:
    """Yield the splits of `word` into two common nouns. Rare nouns match almost any name."""
    for index in range(3, min(len(word) - 2, 20)):
        modifier, head = word[:index], word[index:]
        if _is_common_noun(head) and any(map(_is_common_noun, [modifier, *_list_stems(modifier)])):
            yield [modifier, head]


def _is_common_noun(word: str) -> bool:
    return any(
        count_occurrences(found, sense)
        for found in _find_lemmas([word])
        for sense in find_senses(found)
    )


@cache
def _build_spelling_index() -> dict[str, list[str]]:
    spellings: dict[str, list[str]] = {}
    for word in load_corpus().all_lemma_names("n"):
        spellings.setdefault(re.sub(r"[\W_]", "", word), []).append(word)
    return spellings
