"""Label hierarchies: the graph, WordNet, consistency and expansion. No torch."""
