"""Data only: ready label graphs, word senses and the nouns of WordNet."""
