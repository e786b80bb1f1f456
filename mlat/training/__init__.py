"""The parts of training: recipes, batches and the optimisation loop."""
