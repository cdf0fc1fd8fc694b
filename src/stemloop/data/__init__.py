"""Training data, from the shapes that people store it in."""
