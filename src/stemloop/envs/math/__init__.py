"""The built-in `math` environment."""
