"""Finding and loading a model, and its forward pass over a prefix tree."""
