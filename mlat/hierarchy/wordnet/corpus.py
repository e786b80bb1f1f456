"""WordNet 3.0's nouns, which ship with mlat, read through nltk."""

import warnings
from functools import cache
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, TypeAlias

# nltk has no type hints.
Synset: TypeAlias = Any


@cache
def load_corpus() -> Any:
    """Load nltk's reader into memory, with branch `sizes` by offset and `irregular` plurals."""
    import nltk.data
    from nltk.corpus.reader.wordnet import WordNetCorpusReader

    class NounReader(WordNetCorpusReader):  # type: ignore[misc]
        def map_wn(self, version: str = "wordnet") -> None:
            """Skip the mapping to other languages, which needs nltk's own download."""

    # nltk reads only private files on its search path, and an installed package may be shared.
    with TemporaryDirectory() as directory, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The multilingual functions")
        archive = Path(directory) / "wordnet.zip"
        archive.touch(mode=0o600)
        archive.write_bytes((files("mlat.graphs") / "wordnet-nouns.zip").read_bytes())
        nltk.data.path.append(directory)
        try:
            reader = NounReader(nltk.data.ZipFilePathPointer(str(archive), "wordnet/"), None)
            # The first look-up reads the remaining files, while they still exist.
            reader.synset("entity.n.01").lemmas()[0].count()
            reader.sizes = {int(offset): int(size) for offset, size in _read_rows(reader, "sizes")}
            reader.irregular = {plural: forms for plural, *forms in _read_rows(reader, "noun.exc")}
        finally:
            nltk.data.path.remove(directory)
    return reader


def _read_rows(reader: Any, file: str) -> list[list[str]]:
    return [line.split() for line in reader.raw(file).splitlines()]


def find_synset(name: str) -> Synset | None:
    """Return the synset of a name such as `mouse.n.04`, or None."""
    word, _, number = name.strip().lower().rpartition(".n.")
    numbered = {f"{index:02}": sense for index, sense in enumerate(find_senses(word), 1)}
    return numbered.get(number.zfill(2))


def find_senses(word: str) -> list[Synset]:
    """Return the senses of exactly `word`, in WordNet's order."""
    lemmas = load_corpus().lemmas(word.replace(" ", "_"), "n")
    return list(dict.fromkeys(lemma.synset() for lemma in lemmas))


def count_occurrences(word: str, synset: Synset) -> int:
    """Count the occurrences of `word` with sense `synset` in WordNet's tagged corpus."""
    return sum(lemma.count() for lemma in synset.lemmas() if lemma.name().lower() == word)


def get_branch_size(synset: Synset) -> int:
    """Return the size of the subtree rooted at `synset`."""
    return int(load_corpus().sizes.get(synset.offset(), 1))


@cache
def find_hypernym(synset: Synset) -> Synset | None:
    """Return the parent of `synset` with the highest Wu-Palmer similarity."""
    parents = sorted(synset.hypernyms() + synset.instance_hypernyms())
    return max(parents, key=synset.wup_similarity, default=None)


@cache
def find_hypernym_path(synset: Synset) -> tuple[Synset, ...]:
    """Return the path from `synset` up to `entity`, inclusive."""
    parent = find_hypernym(synset)
    return (synset,) if parent is None else (synset, *find_hypernym_path(parent))


@cache
def find_ancestors(synset: Synset) -> frozenset[Synset]:
    """Return `synset` and all its transitive hypernyms."""
    parents = synset.hypernyms() + synset.instance_hypernyms()
    return frozenset([synset]).union(*map(find_ancestors, parents))


def describe_synset(synset: Synset) -> str:
    """Format the synonyms and hypernym of `synset`; the shipped corpus has no definitions."""
    words = ", ".join(synset.lemma_names()[:4])
    parent = find_hypernym(synset)
    kind = f"; a kind of {parent.lemma_names()[0]}" if parent else ""
    return (words + kind).replace("_", " ")
